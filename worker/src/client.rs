//! The executor's side. It trusts the launcher, and nothing that a worker says.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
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

/// A running launcher. It ends with the last of its workers' handles and its own.
#[derive(Debug)]
pub struct Launcher {
    socket: Mutex<Socket>,
    process: Mutex<Child>,
}

impl Launcher {
    /// Starts a launcher, which opens KVM and the snapshot.
    pub fn start(program: &Program, setup: &Setup) -> Result<Arc<Self>, Error> {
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
            socket.receive::<Answer<()>>()
        });
        let launcher = Self { socket: Mutex::new(socket), process: Mutex::new(process) };
        ready.inspect_err(|_| launcher.kill()).to("start the workers' launcher")?.map_err(Error)?;
        Ok(Arc::new(launcher))
    }

    /// Whether it can still fork workers.
    pub fn is_alive(&self) -> bool {
        !is_readable(&*self.socket.lock().unwrap_or_else(PoisonError::into_inner), Duration::ZERO)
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
            self.kill();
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
        socket
            .send_with(request, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
            .to("reach the workers' launcher")?;
        drop(fds);
        // A late answer would be taken for that of the next request.
        let (answer, fds) = (socket.receive_with::<Answer<T>>().inspect_err(|_| self.kill()))
            .to("hear from the workers' launcher")?;
        Ok((answer.map_err(Error)?, fds))
    }

    fn kill(&self) {
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = process.kill().and_then(|()| process.wait());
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

    /// Returns when the guest no longer runs. It has `patience` to become idle first.
    pub fn pause(&self, patience: Duration) -> Result<(), Error> {
        let answer =
            self.control.send(&Command::Pause(patience)).and_then(|()| self.control.receive());
        answer.and_then(|it: Answer<()>| it.map_err(io::Error::other)).to("pause a worker")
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
