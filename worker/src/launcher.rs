//! The launcher: opens the snapshot or the kernel once, and forks a worker for each VM.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsFd, OwnedFd};
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::confine::{Cgroup, Cgroups, Confinement};
use crate::error::{Context, Error};
use crate::source::Source;
use crate::sys;
use crate::wire::{Reply, Request, Setup, Socket, VERSION};
use crate::worker;

/// Making a spare would slow a short job down, so it waits until a worker ends, or for this long.
const SPARE_DELAY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// The whole of the `oncevm-worker` program. Its standard input is a socket to the executor.
pub fn main() -> i32 {
    let socket = match sys::start_clean() {
        Ok(stdin) => Socket(stdin),
        Err(error) => {
            eprintln!("oncevm-worker needs Linux 5.10 or later: {error}");
            return 1;
        }
    };
    let Ok(version) = socket.receive::<String>() else {
        eprintln!("oncevm-worker {VERSION} is started by oncevm's executor, not by hand");
        return 2;
    };
    match Launcher::prepare(&socket, &version) {
        Ok(mut launcher) => {
            if let Break(child) = launcher.serve(&socket) {
                drop(socket);
                worker::run(launcher.into_worker(child))
            }
        }
        Err(error) => drop(socket.send(&Reply::<()>::Err(error.to_string()))),
    }
    0
}

struct Launcher {
    executor: OwnedFd,
    source: Option<Source>,
    /// `/proc`, for each worker's page map. It closes this before its guest runs.
    proc_dir: File,
    confinement: Confinement,
    cgroups: Option<Cgroups>,
    workers: HashMap<Pid, Option<Cgroup>>,
    keeps_spare: bool,
    /// The next worker, which creates its empty VM ahead of demand.
    spare: Option<Waiting>,
}

/// A worker that waits for its files.
struct Waiting {
    pid: Pid,
    socket: Socket,
}

/// A new worker returns this through the launcher's calls, which closes the files that they hold.
struct Child {
    launcher: Socket,
    joined: Option<Result<(), Error>>,
    is_spare: bool,
}

impl Launcher {
    fn prepare(socket: &Socket, version: &str) -> Result<Self, Error> {
        // Always read the setup: closing a socket with unread data would discard our reply.
        let setup = socket.receive::<Setup>();
        if version != VERSION {
            return Err(Error::new(format!(
                "the worker is version {VERSION}, the executor {version}"
            )));
        }
        let Setup { guest, hints, keeps_spare, boot, cgroup } =
            setup.context("read the launcher's setup")?;
        let files = match boot {
            Some(_) => socket.receive_with::<u8>().context("receive the files of a boot")?.1,
            None => Vec::new(),
        };
        let _ = rustix::thread::set_name(c"oncevm-launcher");
        // If the host runs out of memory, the OOM killer should pick a VM and not the executor.
        let _ = fs::write("/proc/self/oom_score_adj", "1000");
        let parent =
            process::getppid().ok_or("it has none").context("find the launcher's parent")?;
        Ok(Self {
            keeps_spare,
            spare: None,
            // The socket alone would stay open in a child that the embedder forked.
            executor: process::pidfd_open(parent, PidfdFlags::empty())
                .context("watch the executor")?,
            source: guest
                .as_ref()
                .map(|guest| Source::open(guest, hints, boot, files))
                .transpose()?,
            cgroups: cgroup.map(|dir| Cgroups::open(&dir, guest.as_ref())).transpose()?,
            proc_dir: File::open("/proc").context("open /proc")?,
            // Last, since no path can be opened after it.
            confinement: Confinement::prepare(guest.as_ref()),
            workers: HashMap::new(),
        })
    }

    /// Returns when the executor has gone, and in each new worker.
    fn serve(&mut self, socket: &Socket) -> ControlFlow<Child> {
        let (mut sent, mut has_forked, mut wants_spare) =
            (socket.send(&Reply::Ok(())), false, false);
        while sent.is_ok() {
            if wants_spare && matches!(self.wait(socket, Some(&SPARE_DELAY)), Ok([false, false])) {
                wants_spare = false;
                self.make_spare()?;
            }
            let Some((request, files)) = self.next_request(socket) else { break };
            match request {
                Request::Fork => {
                    let started = self.start_worker(files)?;
                    sent = self.report(socket, started);
                    // A command that runs one job has no use for a spare.
                    wants_spare = mem::replace(&mut has_forked, true)
                        && self.keeps_spare
                        && self.spare.is_none();
                }
                Request::Ping => sent = socket.send(&Reply::Ok(())),
                Request::Reap(pid) => {
                    let signal = Pid::from_raw(pid).and_then(|pid| self.destroy(pid));
                    sent = socket.send(&Reply::Ok(signal));
                    if mem::take(&mut wants_spare) {
                        self.make_spare()?;
                    }
                }
            }
        }
        let remaining: Vec<Pid> = self.workers.keys().copied().collect();
        for pid in &remaining {
            let _ = process::kill_process(*pid, Signal::KILL);
        }
        for pid in remaining {
            self.destroy(pid);
        }
        Continue(())
    }

    /// After a failure, the next worker does all its work itself.
    fn make_spare(&mut self) -> ControlFlow<Child> {
        if let Some(Source::Snapshot(template)) = &self.source {
            let _ = template.premap();
        }
        self.spare = self.fork(true)?.ok();
        Continue(())
    }

    /// `None` once the executor has gone.
    fn next_request(&self, socket: &Socket) -> Option<(Request, Vec<OwnedFd>)> {
        let [_, is_gone] = self.wait(socket, None).ok()?;
        if is_gone { None } else { socket.receive_with().ok() }
    }

    /// Says whether a request has come, and whether the executor has gone.
    fn wait(&self, socket: &Socket, timeout: Option<&Timespec>) -> io::Result<[bool; 2]> {
        let mut files = [socket.as_fd(), self.executor.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut files, timeout))?;
        Ok(files.map(|file| !file.revents().is_empty()))
    }

    fn start_worker(&mut self, files: Vec<OwnedFd>) -> ControlFlow<Child, Result<Pid, Error>> {
        if files.len() < 2 {
            return Continue(Err(Error::new("the launcher is out of descriptors".into())));
        }
        // A spare may have been killed while it waited.
        if let Some(spare) = self.spare.take()
            && let Ok(pid) = self.hand_over(spare, &files)
        {
            return Continue(Ok(pid));
        }
        Continue(self.fork(false)?.and_then(|worker| self.hand_over(worker, &files)))
    }

    fn hand_over(&mut self, worker: Waiting, files: &[OwnedFd]) -> Result<Pid, Error> {
        let sent = worker.socket.send_with(&0_u8, &Vec::from_iter(files.iter().map(AsFd::as_fd)));
        if sent.is_err() {
            self.destroy(worker.pid);
        }
        sent.map(|()| worker.pid).context("give a worker its files")
    }

    fn report(&mut self, socket: &Socket, started: Result<Pid, Error>) -> io::Result<()> {
        let opened = started.and_then(|pid| {
            let pidfd = process::pidfd_open(pid, PidfdFlags::empty());
            if pidfd.is_err() {
                self.destroy(pid);
            }
            Ok((pid, pidfd.context("get a worker's pidfd")?))
        });
        match opened {
            Ok((pid, pidfd)) => {
                socket.send_with(&Reply::Ok(pid.as_raw_nonzero().get()), &[pidfd.as_fd()])
            }
            Err(error) => socket.send(&Reply::<i32>::Err(error.to_string())),
        }
    }

    fn fork(&mut self, is_spare: bool) -> ControlFlow<Child, Result<Waiting, Error>> {
        let prepared = Socket::pair().context("make a socket pair").and_then(|sockets| {
            Ok((sockets, self.cgroups.as_mut().map(Cgroups::create).transpose()?))
        });
        let ((socket, launcher), cgroup) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return Continue(Err(error)),
        };
        let mut joined = None;
        let forked = match self.cgroups.as_ref().zip(cgroup.as_ref()) {
            Some((all, own)) => all.fork_into(own, &mut joined),
            None => sys::fork(),
        };
        match forked.context("fork a worker") {
            Ok(None) => Break(Child { launcher, joined, is_spare }),
            Ok(Some(pid)) => {
                self.workers.insert(pid, cgroup);
                Continue(Ok(Waiting { pid, socket }))
            }
            Err(error) => {
                self.remove(cgroup);
                Continue(Err(error))
            }
        }
    }

    /// Closes the rest, such as the cgroups' directory, which would lead out of the empty root.
    fn into_worker(self, Child { launcher, joined, is_spare }: Child) -> worker::Forked {
        let Self { confinement, source, proc_dir, .. } = self;
        let page_map = own_page_map(proc_dir);
        worker::Forked { confinement, joined, source, page_map, launcher, is_spare }
    }

    /// Returns the signal that ended the worker.
    fn destroy(&mut self, pid: Pid) -> Option<i32> {
        let cgroup = self.workers.remove(&pid)?;
        let _ = process::kill_process(pid, Signal::KILL);
        let ended = retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        self.remove(cgroup);
        ended.ok()??.1.terminating_signal()
    }

    fn remove(&self, cgroup: Option<Cgroup>) {
        if let (Some(cgroups), Some(cgroup)) = (&self.cgroups, cgroup) {
            cgroups.remove(&cgroup);
        }
    }
}

/// It says which pages the guest has written. Opened with `CAP_SYS_ADMIN`, it would also say where
/// they are in the host's memory.
fn own_page_map(proc_dir: File) -> Result<File, Error> {
    let mut sets = capabilities(None).context("read a worker's capabilities")?;
    sets.effective.remove(CapabilitySet::SYS_ADMIN);
    set_capabilities(None, sets).context("drop a worker's capabilities")?;
    let opened = openat(proc_dir, "self/pagemap", OFlags::RDONLY, Mode::empty());
    opened.map(File::from).context("open a worker's page map")
}
