//! The launcher: opens the snapshot or the kernel once, and forks a worker for each VM.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};

use crate::confine::{Cgroup, Cgroups, Confinement};
use crate::error::{Context, Error};
use crate::source::Source;
use crate::sys;
use crate::wire::{Reply, Request, Setup, Socket, VERSION};
use crate::worker::{self, Attachments};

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
        Ok(launcher) => launcher.serve(socket),
        Err(error) => drop(socket.send(&Reply::<()>::Err(error.to_string()))),
    }
    0
}

struct Launcher {
    executor: OwnedFd,
    source: Option<Source>,
    /// `/proc`, if workers count their pages. Each closes it before its guest runs.
    proc_dir: Option<File>,
    confinement: Confinement,
    cgroups: Option<Cgroups>,
    workers: HashMap<Pid, Option<Cgroup>>,
}

enum Forked {
    Parent(Pid),
    Child(Option<Cgroup>),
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
        let Setup { guest, boot, cgroup, counts_pages } =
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
            // The socket alone would stay open in a child that the embedder forked.
            executor: process::pidfd_open(parent, PidfdFlags::empty())
                .context("watch the executor")?,
            source: guest.as_ref().map(|guest| Source::open(guest, boot, files)).transpose()?,
            cgroups: cgroup.map(|dir| Cgroups::open(&dir, guest.as_ref())).transpose()?,
            proc_dir: counts_pages
                .then(|| File::open("/proc"))
                .transpose()
                .context("open /proc")?,
            // Last, since no path can be opened after it.
            confinement: Confinement::prepare(guest.as_ref()),
            workers: HashMap::new(),
        })
    }

    fn serve(mut self, socket: Socket) {
        let mut sent = socket.send(&Reply::Ok(()));
        while sent.is_ok()
            && let Some((request, mut fds)) = self.next_request(&socket)
        {
            let scratch = (fds.len() > 2).then(|| fds.remove(2));
            sent = match (request, <[OwnedFd; 2]>::try_from(fds)) {
                (Request::Fork, Ok([control, channel])) => match self.fork() {
                    Ok(Forked::Child(cgroup)) => {
                        drop((socket, self.executor));
                        let cgroup = self.cgroups.zip(cgroup);
                        let joined = cgroup.map(|(all, own)| all.join(&own));
                        let page_map = self.proc_dir.and_then(own_page_map);
                        let (control, given) =
                            (Socket(control), Attachments { channel, scratch, page_map });
                        worker::run(self.confinement, joined, self.source, control, given)
                    }
                    Ok(Forked::Parent(pid)) => {
                        match process::pidfd_open(pid, PidfdFlags::empty()) {
                            Ok(pidfd) => {
                                let reply = Reply::Ok(pid.as_raw_nonzero().get());
                                socket.send_with(&reply, &[pidfd.as_fd()])
                            }
                            Err(error) => {
                                self.destroy(pid);
                                socket.send(&Reply::<i32>::Err(format!(
                                    "cannot get a worker's pidfd: {error}"
                                )))
                            }
                        }
                    }
                    Err(error) => socket.send(&Reply::<i32>::Err(error.to_string())),
                },
                (Request::Fork, Err(_)) => {
                    socket.send(&Reply::<i32>::Err("the launcher is out of descriptors".into()))
                }
                (Request::Ping, _) => socket.send(&Reply::Ok(())),
                (Request::Reap(pid), _) => {
                    socket.send(&Reply::Ok(Pid::from_raw(pid).and_then(|pid| self.destroy(pid))))
                }
            };
        }
        let remaining: Vec<Pid> = self.workers.keys().copied().collect();
        for pid in &remaining {
            let _ = process::kill_process(*pid, Signal::KILL);
        }
        for pid in remaining {
            self.destroy(pid);
        }
    }

    /// `None` once the executor has gone.
    fn next_request(&self, socket: &Socket) -> Option<(Request, Vec<OwnedFd>)> {
        let mut files = [socket.as_fd(), self.executor.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut files, None)).ok()?;
        files[1].revents().is_empty().then(|| socket.receive_with().ok()).flatten()
    }

    fn fork(&mut self) -> Result<Forked, Error> {
        let cgroup = self.cgroups.as_mut().map(Cgroups::create).transpose()?;
        match sys::fork().context("fork a worker") {
            Ok(None) => Ok(Forked::Child(cgroup)),
            Ok(Some(pid)) => {
                self.workers.insert(pid, cgroup);
                Ok(Forked::Parent(pid))
            }
            Err(error) => {
                self.remove(cgroup);
                Err(error)
            }
        }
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

fn own_page_map(proc_dir: File) -> Option<File> {
    openat(proc_dir, "self/pagemap", OFlags::RDONLY, Mode::empty()).ok().map(File::from)
}
