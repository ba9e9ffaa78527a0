//! The executor's side. It trusts the launcher, and nothing that a worker says.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Pid, Signal, pidfd_send_signal};
use serde::de::DeserializeOwned;

use crate::error::{Context, Error};
use crate::wire::{Command, Reply, Request, STREAM_PACKET, Socket, Started, VERSION};
use crate::{Layer, Program, Setup, sys};

/// The timeout for a process whose guest has not run yet. The host may be very busy.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The timeout for a worker whose guest has run.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);

type DeathHook = Box<dyn FnOnce(&str) + Send>;

/// The inputs of a boot that are passed as descriptors.
#[derive(Debug)]
pub struct BootFiles {
    /// A cpio archive.
    pub initramfs: Vec<u8>,
    /// The scratch disk's initial contents, if the guest has one.
    pub scratch_base: Option<File>,
}

/// A running launcher. It exits once this handle and all of its workers are dropped.
pub struct Launcher {
    socket: Mutex<Socket>,
    process: Mutex<Child>,
    on_death: Mutex<Option<DeathHook>>,
}

impl Launcher {
    /// Starts a launcher, which opens KVM and the snapshot, or with `files` the kernel to boot.
    ///
    /// If it later dies, `on_death` is called with a description such as "was killed by signal 9".
    pub fn start(
        program: &Program,
        setup: &Setup,
        files: Option<BootFiles>,
        on_death: impl FnOnce(&str) + Send + 'static,
    ) -> Result<Arc<Self>, Error> {
        let files = files
            .map(BootFiles::into_descriptors)
            .transpose()
            .context("store the initramfs in memory")?;
        let (socket, theirs) = socket_pair_with_timeout()?;
        let mut command = std::process::Command::new(&program.path);
        // A separate process group shields it from terminal signals, which are the embedder's to
        // handle.
        command.arg0("oncevm-worker").env_clear().process_group(0);
        command.stdin(theirs.0).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn().map_err(|cause| program.cannot_start(cause))?;
        drop(command);
        let ready = socket.send(&VERSION).and_then(|()| {
            // This fails if the launcher has already rejected the version and exited.
            let _ = socket.send(setup);
            if let Some(files) = &files {
                socket.send_with(&0_u8, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            }
            socket.receive::<Reply<()>>()
        });
        let (socket, process) = (Mutex::new(socket), Mutex::new(process));
        let mut launcher = Self { socket, process, on_death: Mutex::default() };
        if ready.is_err() {
            launcher.kill();
        }
        ready.context("start the workers' launcher")?.map_err(Error::new)?;
        launcher.on_death = Mutex::new(Some(Box::new(on_death)));
        Ok(Arc::new(launcher))
    }

    /// Whether it can still fork workers. A very recent kill may not show yet.
    pub fn is_alive(&self) -> bool {
        let socket = self.socket.lock().unwrap_or_else(PoisonError::into_inner);
        let has_ended = is_readable(&*socket, Duration::ZERO);
        if has_ended {
            self.kill_and_report(&ErrorKind::UnexpectedEof.into());
        }
        !has_ended
    }

    /// Returns when the new worker is confined and has its VM, which it starts at once. `channel` is the
    /// guest's vsock.
    pub fn fork(
        self: &Arc<Self>,
        channel: UnixStream,
        scratch: Option<File>,
    ) -> Result<Worker, Error> {
        let (control, theirs) = socket_pair_with_timeout()?;
        let given = [theirs.0, channel.into()].into_iter().chain(scratch.map(Into::into));
        let (pid, mut fds) = self.call(&Request::Fork, given.collect())?;
        let (Some(pid), Some(pidfd)) = (Pid::from_raw(pid), fds.pop()) else {
            // Kill only that worker. The launcher's other workers are unaffected.
            self.call::<Option<i32>>(&Request::Reap(pid), Vec::new())?;
            return Err(Error::new(
                "cannot get a worker's pidfd: this process is out of descriptors".into(),
            ));
        };
        let (launcher, layers, reaped) = (self.clone(), Vec::new(), OnceLock::new());
        let mut worker = Worker { launcher, control, pid, pidfd, layers, reaped };
        worker.layers =
            worker.control.receive::<Started>().context("start a worker")?.map_err(Error::new)?;
        Ok(worker)
    }

    fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
        fds: Vec<OwnedFd>,
    ) -> Result<(T, Vec<OwnedFd>), Error> {
        let socket = self.socket.lock().unwrap_or_else(PoisonError::into_inner);
        let sent = socket.send_with(request, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        if let Err(error) = &sent
            && is_readable(&*socket, Duration::ZERO)
        {
            self.kill_and_report(error);
        }
        sent.context("reach the workers' launcher")?;
        drop(fds);
        // A late answer would be taken for that of the next request.
        let received = socket.receive_with::<Reply<T>>();
        if let Err(error) = &received {
            self.kill_and_report(error);
        }
        let (reply, fds) = received.context("read the reply of the workers' launcher")?;
        Ok((reply.map_err(Error::new)?, fds))
    }

    /// Kills the launcher, and reports how it died to `on_death`.
    fn kill_and_report(&self, cause: &io::Error) {
        let how = match self.kill().and_then(|status| status.signal()) {
            _ if cause.kind() == ErrorKind::TimedOut => "stopped answering, and was killed".into(),
            Some(signal) => format!("was killed by signal {signal}"),
            None => "has ended".to_owned(),
        };
        let hook = self.on_death.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(hook) = hook {
            hook(&how);
        }
    }

    fn kill(&self) -> Option<ExitStatus> {
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        process.kill().and_then(|()| process.wait()).ok()
    }
}

impl fmt::Debug for Launcher {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Launcher").field("process", &self.process).finish_non_exhaustive()
    }
}

impl BootFiles {
    fn into_descriptors(self) -> io::Result<Vec<File>> {
        let mut initramfs = File::from(memfd_create("oncevm-initramfs", MemfdFlags::CLOEXEC)?);
        initramfs.write_all(&self.initramfs)?;
        Ok([initramfs].into_iter().chain(self.scratch_base).collect())
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let socket = self.socket.get_mut().unwrap_or_else(PoisonError::into_inner);
        let _ = shutdown(&*socket, Shutdown::Write);
        is_readable(socket, TIMEOUT);
        self.kill();
    }
}

/// A worker and its VM. Dropping it kills the process and waits until its memory is free.
#[derive(Debug)]
pub struct Worker {
    launcher: Arc<Launcher>,
    control: Socket,
    /// The PID cannot be reused, since the launcher reaps only on request.
    pid: Pid,
    pidfd: OwnedFd,
    layers: Vec<Layer>,
    reaped: OnceLock<Option<i32>>,
}

impl Worker {
    /// The confinement layers that it reported before its guest ran.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// Pings the worker's launcher. A worker dies with its launcher.
    pub fn check_launcher(&self) -> Result<(), Error> {
        self.launcher.call::<()>(&Request::Ping, Vec::new()).map(drop)
    }

    /// Returns when the guest no longer runs, and whether it had become idle within `timeout`.
    pub fn pause(&self, timeout: Duration) -> Result<bool, Error> {
        let reply =
            self.control.send(&Command::Pause(timeout)).and_then(|()| self.control.receive());
        reply.and_then(|it: Reply<bool>| it.map_err(io::Error::other)).context("pause a worker")
    }

    /// Returns when the guest or the worker has stopped, or after `timeout`.
    pub fn wait_for_stop(&self, timeout: Duration) {
        let sent = self.control.send(&Command::WaitForStop(timeout));
        let _ = sent.and_then(|()| self.control.receive::<bool>());
    }

    /// The end of a booted guest's console, as the worker reports it. Empty if it does not reply.
    pub fn console(&self) -> String {
        let reply = self.control.send(&Command::Console).and_then(|()| self.control.receive());
        reply.map(|it: Vec<u8>| String::from_utf8_lossy(&it).into_owned()).unwrap_or_default()
    }

    /// The first [`crate::MAX_PAGES`] pages that the guest has written, as the worker reports them.
    pub fn written_pages(&self) -> Result<Vec<u32>, Error> {
        let reply = self.control.send(&Command::WrittenPages).and_then(|()| self.control.receive());
        reply.context("ask a worker for its pages")
    }

    /// The ranges of pages that the guest has read or written, as the worker reports them.
    pub fn mapped_pages(&self) -> Result<Vec<Range<u32>>, Error> {
        let reply = self.control.send(&Command::MappedPages).and_then(|()| self.control.receive());
        reply.context("ask a worker for its pages")
    }

    /// Resumes the guest, without waiting.
    pub fn resume(&self) -> Result<(), Error> {
        self.control.send(&Command::Resume).context("resume a worker")
    }

    /// Pauses the guest, and gives its snapshot. Read that to its end before any other command.
    pub fn save(&self) -> Result<impl Read, Error> {
        self.control.send(&Command::Save).context("reach a worker")?;
        Ok(BufReader::with_capacity(STREAM_PACKET, &self.control))
    }

    /// The CPU time of the whole process, or `None` once it has been reaped.
    pub fn cpu_time(&self) -> Option<Duration> {
        self.reaped.get().is_none().then(|| sys::cpu_time(self.pid)).flatten()
    }

    /// The memory that the process shares with no file, which is mostly what its guest has written.
    /// `None` once it has ended.
    pub fn private_bytes(&self) -> Option<u64> {
        let counts = std::fs::read_to_string(format!("/proc/{}/statm", self.pid)).ok()?;
        let mut pages = counts.split(' ').skip(1).map(|count| count.parse::<u64>().ok());
        let (resident, of_files) = (pages.next()??, pages.next()??);
        let is_alive = resident > 0 && self.reaped.get().is_none();
        is_alive.then_some(resident.saturating_sub(of_files) << 12)
    }

    /// Sends SIGKILL, and does not wait.
    pub fn kill(&self) {
        // It fails only if the process is gone.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Why the worker or its guest has stopped, if either has. The text may be untrusted.
    pub fn cause_of_death(&self) -> Option<String> {
        let has_replied = self.control.send(&Command::Explain).is_ok()
            && is_readable(&self.control, SHORT_TIMEOUT);
        if has_replied && let Ok(reason) = self.control.receive::<Option<String>>() {
            return reason.map(|reason| format!("the guest stopped: {reason}"));
        }
        if !is_readable(&self.pidfd, SHORT_TIMEOUT) {
            return Some("the VM's worker stopped answering".into());
        }
        Some(match self.reap() {
            Some(libc::SIGSYS) => "the VM's worker made a forbidden system call".into(),
            Some(signal) => format!("the VM's worker was killed by signal {signal}"),
            None if !self.launcher.is_alive() => "the VM's worker ended with its launcher".into(),
            None => "the VM's worker ended".into(),
        })
    }

    fn reap(&self) -> Option<i32> {
        *self.reaped.get_or_init(|| {
            let request = Request::Reap(self.pid.as_raw_nonzero().get());
            self.launcher.call(&request, Vec::new()).ok().and_then(|(signal, _)| signal)
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
        // Waiting here keeps the launcher free to fork.
        if is_readable(&self.pidfd, TIMEOUT) {
            self.reap();
        }
    }
}

fn socket_pair_with_timeout() -> Result<(Socket, Socket), Error> {
    let (ours, theirs) = Socket::pair().context("make a socket pair")?;
    set_socket_timeout(&ours, Timeout::Recv, Some(TIMEOUT)).context("set a socket's timeout")?;
    Ok((ours, theirs))
}

fn is_readable(file: &impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(file, PollFlags::IN)], timeout.as_ref())) == Ok(1)
}
