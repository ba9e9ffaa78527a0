//! The executor's side. It trusts the launcher, and nothing that a worker says.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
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

use crate::error::{Attempt, Error};
use crate::wire::{Answer, Command, Request, STREAM_PACKET, Socket, Started, VERSION};
use crate::{Layer, Program, Setup, sys};

/// For a process that no guest has touched yet, on a host that may be very busy.
const PATIENCE: Duration = Duration::from_secs(60);
/// For a worker whose guest has run.
const SHORT_PATIENCE: Duration = Duration::from_secs(5);

type DeathHook = Box<dyn FnOnce(&str) + Send>;

/// What a boot needs that has no path.
#[derive(Debug)]
pub struct BootFiles {
    /// A cpio archive.
    pub initramfs: Vec<u8>,
    /// What the scratch disk begins with, if the guest has one.
    pub scratch_base: Option<File>,
}

/// A running launcher. It ends with the last of its workers' handles and its own.
pub struct Launcher {
    socket: Mutex<Socket>,
    process: Mutex<Child>,
    on_death: Mutex<Option<DeathHook>>,
}

impl Launcher {
    /// Starts a launcher, which opens KVM and the snapshot, or with `files` the kernel to boot.
    ///
    /// If it is later found to have ended, `on_death` hears how, as in "was killed by signal 9".
    pub fn start(
        program: &Program,
        setup: &Setup,
        files: Option<BootFiles>,
        on_death: impl FnOnce(&str) + Send + 'static,
    ) -> Result<Arc<Self>, Error> {
        let files = files.map(BootFiles::into_descriptors).transpose().to("hold the initramfs")?;
        let (socket, theirs) = patient_pair()?;
        let mut command = std::process::Command::new(&program.path);
        // Its own group keeps a terminal's signals from it: the embedder decides what they mean.
        command.arg0("oncevm-worker").env_clear().process_group(0);
        command.stdin(theirs.0).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn().map_err(|cause| program.cannot_start(cause))?;
        drop(command);
        let ready = socket.send(&VERSION).and_then(|()| {
            // One that refuses the version has answered and gone.
            let _ = socket.send(setup);
            if let Some(files) = &files {
                socket.send_with(&0_u8, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
            }
            socket.receive::<Answer<()>>()
        });
        let (socket, process) = (Mutex::new(socket), Mutex::new(process));
        let mut launcher = Self { socket, process, on_death: Mutex::default() };
        let ready = ready.inspect_err(|_| _ = launcher.kill());
        ready.to("start the workers' launcher")?.map_err(Error)?;
        launcher.on_death = Mutex::new(Some(Box::new(on_death)));
        Ok(Arc::new(launcher))
    }

    /// Whether it can still fork workers. One that was killed a moment ago may yet seem so.
    pub fn is_alive(&self) -> bool {
        let socket = self.socket.lock().unwrap_or_else(PoisonError::into_inner);
        let has_ended = is_readable(&*socket, Duration::ZERO);
        if has_ended {
            self.give_up(&ErrorKind::UnexpectedEof.into());
        }
        !has_ended
    }

    /// Returns when the new worker is confined and its guest runs, with `channel` as its vsock.
    pub fn fork(
        self: &Arc<Self>,
        channel: UnixStream,
        scratch: Option<File>,
    ) -> Result<Worker, Error> {
        let (control, theirs) = patient_pair()?;
        let given = [theirs.0, channel.into()].into_iter().chain(scratch.map(Into::into));
        let (pid, mut fds) = self.ask(&Request::Fork, given.collect())?;
        let (Some(pid), Some(pidfd)) = (Pid::from_raw(pid), fds.pop()) else {
            // This ends that worker, and spares the others.
            self.ask::<Option<i32>>(&Request::Reap(pid), Vec::new())?;
            return Err(Error("cannot hold a worker: this process is out of descriptors".into()));
        };
        let (launcher, layers, reaped) = (self.clone(), Vec::new(), OnceLock::new());
        let mut worker = Worker { launcher, control, pid, pidfd, layers, reaped };
        worker.layers = worker.control.receive::<Started>().to("start a worker")?.map_err(Error)?;
        Ok(worker)
    }

    fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
        fds: Vec<OwnedFd>,
    ) -> Result<(T, Vec<OwnedFd>), Error> {
        let socket = self.socket.lock().unwrap_or_else(PoisonError::into_inner);
        let sent = socket.send_with(request, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        if let Err(error) = &sent
            && is_readable(&*socket, Duration::ZERO)
        {
            self.give_up(error);
        }
        sent.to("reach the workers' launcher")?;
        drop(fds);
        // A late answer would be taken for that of the next request.
        let received = socket.receive_with::<Answer<T>>().inspect_err(|error| self.give_up(error));
        let (answer, fds) = received.to("hear from the workers' launcher")?;
        Ok((answer.map_err(Error)?, fds))
    }

    /// Makes sure that it has ended, and says how.
    fn give_up(&self, cause: &io::Error) {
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
        is_readable(socket, PATIENCE);
        self.kill();
    }
}

/// A worker and its VM. Dropping it kills the process and waits until its memory is free.
#[derive(Debug)]
pub struct Worker {
    launcher: Arc<Launcher>,
    control: Socket,
    /// It cannot pass to another process, since the launcher reaps only when we ask.
    pid: Pid,
    pidfd: OwnedFd,
    layers: Vec<Layer>,
    reaped: OnceLock<Option<i32>>,
}

impl Worker {
    /// How it is confined, as it said before its guest ran.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// Asks its launcher, with which it dies. One that was killed before the call cannot answer.
    pub fn check_launcher(&self) -> Result<(), Error> {
        self.launcher.ask::<()>(&Request::Ping, Vec::new()).map(drop)
    }

    /// Returns when the guest no longer runs, and whether it had become idle within `timeout`.
    pub fn pause(&self, timeout: Duration) -> Result<bool, Error> {
        let answer =
            self.control.send(&Command::Pause(timeout)).and_then(|()| self.control.receive());
        answer.and_then(|it: Answer<bool>| it.map_err(io::Error::other)).to("pause a worker")
    }

    /// Returns when the guest or the worker has stopped, or after `timeout`.
    pub fn wait_for_stop(&self, timeout: Duration) {
        let sent = self.control.send(&Command::WaitForStop(timeout));
        let _ = sent.and_then(|()| self.control.receive::<bool>());
    }

    /// What it says is the end of a booted guest's console. Empty if it does not answer.
    pub fn console(&self) -> String {
        let answer = self.control.send(&Command::Console).and_then(|()| self.control.receive());
        answer.map(|it: Vec<u8>| String::from_utf8_lossy(&it).into_owned()).unwrap_or_default()
    }

    /// The first [`crate::MAX_PAGES`] pages that it says the guest has written.
    pub fn written_pages(&self) -> Result<Vec<u32>, Error> {
        let answer =
            self.control.send(&Command::WrittenPages).and_then(|()| self.control.receive());
        answer.to("ask a worker for its pages")
    }

    /// Has it copy at most [`crate::MAX_PAGES`] of the guest's, before it obeys the next command.
    pub fn prefault(&self, pages: &[u32]) -> Result<(), Error> {
        self.control.send(&Command::Prefault(pages.into())).to("reach a worker")
    }

    /// Lets the guest go on, without waiting for that.
    pub fn resume(&self) -> Result<(), Error> {
        self.control.send(&Command::Resume).to("resume a worker")
    }

    /// Pauses the guest, and gives its snapshot. Read that to its end before any other command.
    pub fn save(&self) -> Result<impl Read, Error> {
        self.control.send(&Command::Save).to("reach a worker")?;
        Ok(BufReader::with_capacity(STREAM_PACKET, &self.control))
    }

    /// The kernel's count for the whole process. `None` once it has been reaped.
    pub fn cpu_time(&self) -> Option<Duration> {
        self.reaped.get().is_none().then(|| sys::cpu_time(self.pid)).flatten()
    }

    /// Sends SIGKILL, and does not wait.
    pub fn kill(&self) {
        // It fails only if the process is gone.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Why the channel ended, if the worker or its guest has. The text may be the worker's own.
    pub fn cause_of_death(&self) -> Option<String> {
        let is_answered = self.control.send(&Command::Explain).is_ok()
            && is_readable(&self.control, SHORT_PATIENCE);
        if is_answered && let Ok(reason) = self.control.receive::<Option<String>>() {
            return reason.map(|reason| format!("the guest stopped: {reason}"));
        }
        if !is_readable(&self.pidfd, SHORT_PATIENCE) {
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
            self.launcher.ask(&request, Vec::new()).ok().and_then(|(signal, _)| signal)
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
        // Waiting here keeps the launcher free to fork.
        if is_readable(&self.pidfd, PATIENCE) {
            self.reap();
        }
    }
}

fn patient_pair() -> Result<(Socket, Socket), Error> {
    let (ours, theirs) = Socket::pair().to("make a socket pair")?;
    set_socket_timeout(&ours, Timeout::Recv, Some(PATIENCE)).to("set a socket's timeout")?;
    Ok((ours, theirs))
}

fn is_readable(file: &impl AsFd, patience: Duration) -> bool {
    let patience = Timespec::try_from(patience).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(file, PollFlags::IN)], patience.as_ref())) == Ok(1)
}
