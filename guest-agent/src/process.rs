//! Starts a program and holds our ends of its pipes or its terminal.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{O_NOATIME, O_NONBLOCK};
use oncevm_protocol::{Ending, Exit, Program, Settings, paths};

use crate::sys;

/// A user can grow a pipe to this. What comes after it is from a process that goes on writing.
pub(crate) const LARGEST_PIPE: usize = 1 << 20;

pub(crate) struct Process {
    pub(crate) pid: libc::pid_t,
    pub(crate) stdin: Option<File>,
    /// Standard output and standard error, or the one terminal.
    pub(crate) outputs: Vec<File>,
    /// The other end of a runner's descriptor 3, from which it reads its job.
    pub(crate) job: Option<File>,
    /// The other end of a runner's descriptor 4, to which it writes a byte when it is warm, and
    /// perhaps later its ending.
    pub(crate) ready: Option<File>,
    /// Whether its latest cell was given input, some of which may be left in the pipe.
    pub(crate) has_cell_input: bool,
    /// While these are open nothing hangs up or breaks, so the exit is the only ending to handle.
    far_ends: [File; 3],
}

impl Process {
    pub(crate) fn start(
        program: &Program,
        is_runner: bool,
        terminal: Option<[u16; 2]>,
        settings: &Settings,
    ) -> io::Result<Self> {
        let mut command = users_command(program, settings)?;
        let pipe = || users_pipe(settings.user);
        let (stdin, outputs, far_ends) = match terminal {
            Some(size) => {
                let (ours, theirs) = sys::terminal::open(size)?;
                (ours.try_clone()?, vec![ours], [theirs.try_clone()?, theirs.try_clone()?, theirs])
            }
            None => {
                let ((input, stdin), (stdout, output), (stderr, errors)) =
                    (pipe()?, pipe()?, pipe()?);
                sys::set_flags(&stdin, O_NONBLOCK)?;
                sys::set_flags(&stdout, O_NONBLOCK | O_NOATIME)?;
                sys::set_flags(&stderr, O_NONBLOCK | O_NOATIME)?;
                (stdin, vec![stdout, stderr], [input, output, errors])
            }
        };

        let [input, output, errors] = &far_ends;
        command.stdin(input.try_clone()?).stdout(output.try_clone()?).stderr(errors.try_clone()?);

        let pipes = if is_runner { Some((pipe()?, pipe()?)) } else { None };
        pipes.iter().try_for_each(|(job, _)| sys::set_flags(&job.0, O_NOATIME))?;
        let passed = pipes.iter().flat_map(|(job, ready)| [job.0.as_raw_fd(), ready.1.as_raw_fd()]);
        sys::configure_child(
            &mut command,
            settings.processes,
            passed.collect(),
            terminal.is_some(),
        );
        let pid = command.spawn()?.id() as libc::pid_t;
        let (job, ready) = pipes.map(|(job, ready)| (job.1, ready.0)).unzip();
        Ok(Self { pid, stdin: Some(stdin), outputs, job, ready, has_cell_input: false, far_ends })
    }

    /// A runner that has died shows as an exit, so this cannot fail.
    pub(crate) fn tell_runner(&mut self, line: &str) {
        if let Some(job) = &mut self.job {
            let _ = job.write_all(line.as_bytes());
        }
    }

    /// A runner that has run a cell takes no other kind of job.
    pub(crate) fn between_cells(self) -> Self {
        Self { stdin: None, job: None, ..self }
    }

    /// Gives a runner that has had its end-of-file an input again, without what it had left unread.
    pub(crate) fn renew_input(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        let path = format!("/proc/self/fd/{}", self.far_ends[0].as_raw_fd());
        let mut pipe =
            File::options().read(true).write(true).custom_flags(O_NONBLOCK).open(path)?;
        for _ in 0..LARGEST_PIPE / buffer.len() {
            if pipe.read(buffer).is_err() {
                break;
            }
        }
        self.stdin = Some(pipe);
        Ok(())
    }

    /// Its largest resident set so far, or zero. The process itself can learn that far sooner.
    pub(crate) fn peak_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid));
        let kib = |line: &str| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok();
        status.ok().and_then(|text| text.lines().find_map(kib)).unwrap_or(0)
    }

    /// Reads a runner's line of exit code and peak KiB. A process with many threads and descriptors
    /// takes longer to exit than a short job to run.
    pub(crate) fn announced_ending(&mut self) -> Option<Exit> {
        let mut line = [0; 32];
        let count = self.ready.as_mut()?.read(&mut line).ok()?;
        let line = str::from_utf8(&line[..count]).ok()?.strip_suffix('\n')?;
        let (code, peak_kib) = line.split_once(' ')?;
        let peak_memory_bytes = peak_kib.parse::<u64>().ok()?.checked_mul(1024)?;
        Some(Exit { ending: Ending::Code(code.parse().ok()?), peak_memory_bytes })
    }
}

fn users_command(program: &Program, settings: &Settings) -> io::Result<Command> {
    let (name, arguments) = program.arguments.split_first().ok_or(ErrorKind::NotFound)?;
    let mut command = Command::new(name);
    command.args(arguments).env_clear().envs(program.environment.iter().cloned());
    command.current_dir(paths::WORKSPACE).uid(settings.user[0]).gid(settings.user[1]);
    Ok(command)
}

/// Its output goes to a file, since what it leaves running may write on.
pub(crate) fn run_to_its_end(program: &Program, settings: &Settings) -> io::Result<()> {
    let (mut command, log) = (users_command(program, settings)?, File::create(paths::START_LOG)?);
    command.stdin(File::open("/dev/null")?).stdout(log.try_clone()?).stderr(log);
    sys::configure_child(&mut command, settings.processes, Vec::new(), false);
    let status = command.status()?;
    if status.success() {
        return Ok(());
    }
    let log = std::fs::read(paths::START_LOG)?;
    let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(1500)..]);
    Err(io::Error::other(format!("{status}: {tail}")))
}

/// What a shell says of a command that cannot be run, and how it ends.
pub(crate) fn refusal(program: &Program, error: &io::Error) -> (String, Exit) {
    let name: String = program.arguments.iter().take(1).flat_map(|n| n.chars()).take(255).collect();
    let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    let exit = Exit { ending: Ending::Code(code), peak_memory_bytes: 0 };
    (format!("oncevm: cannot run {name}: {error}\n"), exit)
}

/// How many processes the kernel has killed for want of memory.
pub(crate) fn out_of_memory_kills() -> io::Result<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat")?;
    let count = counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
    count.ok_or_else(|| ErrorKind::InvalidData.into())
}

/// Opening `/dev/stdout` opens the pipe anew, which only its owner may do.
fn users_pipe([user, group]: [u32; 2]) -> io::Result<(File, File)> {
    let (mut reader, mut writer) = io::pipe()?;
    fchown(&reader, Some(user), Some(group))?;
    // A pipe keeps the page of its first write for the next.
    writer.write_all(&[0])?;
    reader.read_exact(&mut [0])?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}
