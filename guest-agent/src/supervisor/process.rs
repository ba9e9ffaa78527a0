//! Starts a program, and holds our ends of its pipes or its terminal.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use oncevm_protocol::{Ending, Exit, Program, paths};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, fcntl_setfl, open};
use rustix::io::ioctl_fionread;
use rustix::process::{Pid, Rlimit};

use super::terminal;
use crate::accounts::Account;
use crate::events::{self, Watched};
use crate::files::access;
use crate::sys;

/// A user can grow a pipe to this. What comes after it is from a process that goes on writing.
const MAX_PIPE: usize = 1 << 20;
/// A writer that fills a pipe wakes nobody.
const FULL_PIPE_CHECK: Duration = Duration::from_millis(100);
/// The kernel's default, which is less than the agent allows itself.
const OPEN_FILES: Rlimit = Rlimit { current: Some(1024), maximum: Some(4096) };

pub(super) struct Process {
    pub(super) pid: Pid,
    pub(super) stdin: Option<Watched>,
    /// Standard output and standard error, or the one terminal.
    pub(super) outputs: Vec<Watched>,
    /// The other end of a runner's descriptor 3, from which it reads its job. `None` after a cell.
    pub(super) job: Option<File>,
    /// The other end of a runner's descriptor 4, to which it writes a byte when it is warm.
    pub(super) ready: Option<File>,
    /// The same, if a warm runner has kept it open to announce its exit.
    pub(super) announcements: Option<Watched>,
    /// Whether its latest cell was given input, some of which may be left in the pipe.
    pub(super) had_cell_input: bool,
    /// What each output can hold.
    pub(super) max_pipe: usize,
    /// [`Exit::base_memory_bytes`]
    pub(super) base_memory_bytes: Option<u64>,
    /// While these are open nothing hangs up or breaks, so the exit is the only ending to handle.
    far_ends: [OwnedFd; 3],
}

/// What a program's standard streams are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Streams {
    Pipes,
    /// With these columns and rows.
    Terminal([u16; 2]),
    /// Its input is [`paths::STDIN`], and its outputs are pipes.
    Case,
    /// The same with `/dev/null`.
    NoInput,
}

impl Process {
    pub(super) fn start(
        program: &Program,
        is_runner: bool,
        streams: Streams,
        account: &Rc<Account>,
    ) -> io::Result<Self> {
        let mut command = command(program, account)?;
        let (stdin, outputs, far_ends) = match streams {
            Streams::Terminal(size) => {
                let (ours, theirs) = terminal::open(size)?;
                let (stdin, mut output) = (Watched::new(ours.try_clone()?), Watched::input(ours)?);
                output.is_terminal = true;
                (Some(stdin), vec![output], [theirs.try_clone()?, theirs.try_clone()?, theirs])
            }
            Streams::Pipes | Streams::Case | Streams::NoInput => {
                let (input, stdin) = match streams {
                    Streams::Case => (File::open(paths::STDIN)?.into(), None),
                    Streams::NoInput => (File::open("/dev/null")?.into(), None),
                    _ => pipe().map(|(input, stdin)| (input, Some(stdin)))?,
                };
                let ((stdout, output), (stderr, errors)) = (pipe()?, pipe()?);
                for ours in stdin.iter().chain([&stdout, &stderr]) {
                    fcntl_setfl(ours, OFlags::NONBLOCK | OFlags::NOATIME)?;
                }
                let outputs = vec![Watched::input(stdout)?, Watched::input(stderr)?];
                (stdin.map(Watched::new), outputs, [input, output, errors])
            }
        };
        let [input, output, errors] = &far_ends;
        command.stdin(input.try_clone()?).stdout(output.try_clone()?).stderr(errors.try_clone()?);

        let pipes = if is_runner { Some((pipe()?, pipe()?)) } else { None };
        if let Some((job, _)) = &pipes {
            fcntl_setfl(&job.0, OFlags::NOATIME)?;
        }
        let passed = pipes.as_ref().map(|(job, ready)| [job.0.as_raw_fd(), ready.1.as_raw_fd()]);
        let has_terminal = matches!(streams, Streams::Terminal(_));
        sys::configure_child(&mut command, account.ids, OPEN_FILES, passed, has_terminal);
        let pid = Pid::from_child(&command.spawn()?);
        let (job, ready) = pipes.map(|(job, ready)| (job.1.into(), ready.0.into())).unzip();
        Ok(Self {
            pid,
            stdin,
            outputs,
            job,
            ready,
            announcements: None,
            had_cell_input: false,
            max_pipe: MAX_PIPE,
            base_memory_bytes: None,
            far_ends,
        })
    }

    /// Waits until a runner is warm, and returns the pipe on which it said so. `None` if it exited.
    pub(super) fn await_ready(&mut self) -> Option<File> {
        let (mut pipe, mut message) = (self.ready.take()?, [0; 32]);
        let count = pipe.read(&mut message).ok().filter(|count| *count > 0)?;
        // A runner that keeps spare memory says how many KiB it had without that.
        let kib = str::from_utf8(&message[..count]).ok().and_then(|it| it.parse::<u64>().ok());
        let bytes = kib.map(|kib| kib.saturating_mul(1024));
        self.base_memory_bytes = Some(bytes.unwrap_or_else(|| resident_bytes(self.pid)));
        Some(pipe)
    }

    /// A runner that has died shows as an exit, so this cannot fail.
    pub(super) fn tell_runner(&mut self, line: &str) {
        if let Some(job) = &mut self.job {
            let _ = job.write_all(line.as_bytes());
        }
    }

    /// Reads each output once, if it has anything, and passes on its index and the bytes.
    pub(super) fn read_outputs(&mut self, buffer: &mut [u8], mut take: impl FnMut(usize, &[u8])) {
        for (index, output) in self.outputs.iter_mut().enumerate() {
            if let Ok(count @ 1..) = output.read(buffer) {
                take(index, &buffer[..count]);
            }
        }
    }

    /// The same for all that it has written. If it wrote nothing after the event loop last waited,
    /// pass `trusts_readiness` to skip the outputs that were not readable then.
    pub(super) fn drain_outputs(
        &mut self,
        trusts_readiness: bool,
        buffer: &mut [u8],
        mut take: impl FnMut(usize, &[u8]),
    ) {
        for (index, output) in self.outputs.iter_mut().enumerate() {
            if !trusts_readiness {
                output.assume_readable();
            }
            let mut total = 0;
            while total < self.max_pipe
                && let Ok(count @ 1..) = output.read(buffer)
            {
                take(index, &buffer[..count]);
                total += count;
            }
        }
    }

    /// Whether the outputs can stay in their pipes: each has room, and fewer bytes than `limit`.
    pub(super) fn can_hold_output(&self, limit: u64) -> bool {
        if !self.outputs.iter().any(Watched::is_readable) {
            return true;
        }
        events::run_within(FULL_PIPE_CHECK);
        let mut far_ends = [1, 2].map(|index| PollFd::new(&self.far_ends[index], PollFlags::OUT));
        let fits = |pipe: &Watched| ioctl_fionread(&pipe.file).is_ok_and(|count| count < limit);
        poll(&mut far_ends, Some(&Timespec::default())) == Ok(2) && self.outputs.iter().all(fits)
    }

    /// Gives a runner that has had its EOF an input again, without what it had left unread.
    pub(super) fn renew_input(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let path = format!("/proc/self/fd/{}", self.far_ends[0].as_raw_fd());
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut pipe = File::from(open(path, flags, Mode::empty())?);
        for _ in 0..MAX_PIPE / buffer.len() {
            if pipe.read(buffer).is_err() {
                break;
            }
        }
        self.stdin = Some(Watched::new(pipe));
        Ok(())
    }

    /// Its largest resident set so far, or zero. The process itself can learn that far sooner.
    pub(super) fn peak_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid));
        let kib = |line: &str| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok();
        status.ok().and_then(|text| text.lines().find_map(kib)).unwrap_or(0)
    }

    /// Reads a runner's line of exit code and peak KiB. A process with many threads and descriptors
    /// takes longer to exit than a short job to run.
    pub(super) fn announced_exit(&mut self) -> Option<Exit> {
        let mut line = [0; 32];
        let count = self.announcements.as_mut()?.read(&mut line).ok()?;
        let line = str::from_utf8(&line[..count]).ok()?.strip_suffix('\n')?;
        let (code, peak_kib) = line.split_once(' ')?;
        let peak_memory_bytes = peak_kib.parse::<u64>().ok()?.checked_mul(1024)?;
        Some(Exit::new(Ending::Code(code.parse().ok()?), peak_memory_bytes))
    }
}

/// Zero if the process is gone.
pub(super) fn resident_bytes(pid: Pid) -> u64 {
    let counts = std::fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
    counts.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0) * sys::PAGE as u64
}

/// It leaves the agent with the account's rights, so that the child inherits its groups.
fn command(program: &Program, account: &Rc<Account>) -> io::Result<Command> {
    let (name, arguments) = program.arguments.split_first().ok_or(ErrorKind::NotFound)?;
    let mut command = Command::new(name);
    command.args(arguments).env_clear();
    if program.user.is_some() {
        command.envs(account.variables());
    }
    command.envs(program.environment.iter().cloned());
    command.current_dir(program.directory.as_deref().unwrap_or(paths::WORKSPACE));
    access::as_account(Some(account))?;
    Ok(command)
}

/// Its output goes to a file, since what it leaves running may keep writing.
pub(super) fn run_to_end(program: &Program, account: &Rc<Account>) -> io::Result<()> {
    let log = File::create(paths::START_LOG)?;
    fchown(&log, Some(0), Some(0))?;
    let mut command = command(program, account)?;
    command.stdin(File::open("/dev/null")?).stdout(log.try_clone()?).stderr(log);
    sys::configure_child(&mut command, account.ids, OPEN_FILES, None, false);
    let status = command.status()?;
    if status.success() {
        return Ok(());
    }
    let log = std::fs::read(paths::START_LOG)?;
    let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(1500)..]);
    Err(io::Error::other(format!("{status}: {tail}")))
}

/// What a shell says of a command that cannot be run, and its exit.
pub(super) fn start_failure(program: &Program, error: &io::Error) -> (String, Exit) {
    let name: String = program.arguments.iter().take(1).flat_map(|n| n.chars()).take(255).collect();
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    (format!("oncevm: cannot run {name}: {error}\n"), Exit::new(Ending::Code(code), 0))
}

/// It belongs to the program's user, who can therefore open `/dev/stdout`.
fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (mut reader, mut writer) = io::pipe()?;
    // A pipe keeps the page of its first write for the next.
    writer.write_all(&[0])?;
    reader.read_exact(&mut [0])?;
    Ok((reader.into(), writer.into()))
}
