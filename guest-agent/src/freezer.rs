//! Stops every other process across a snapshot, so that none draws a random number in a clone
//! before the kernel has been reseeded. Unlike SIGSTOP, a cgroup's freezer is not seen by parents.

use std::fs::{self, File};
use std::io::{self, BufRead};
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;

use crate::error::Context;
use crate::sys;
use crate::system::CGROUPS;

/// We are in it too unless it is frozen, so that starting a process takes no further call.
const GROUP: &str = "cgroup/programs";

/// It keeps its files open, since opening one costs more than the write.
pub(crate) struct Freezer {
    /// `cgroup.procs` of the root and of the group.
    outside: File,
    inside: File,
    state: File,
    events: File,
}

impl Freezer {
    pub(crate) fn new() -> io::Result<Self> {
        fs::create_dir(GROUP)?;
        let open = |group, name| File::options().write(true).open(format!("{group}/cgroup.{name}"));
        let freezer = Self {
            outside: open(CGROUPS, "procs")?,
            inside: open(GROUP, "procs")?,
            state: open(GROUP, "freeze")?,
            events: File::open(format!("{GROUP}/cgroup.events"))?,
        };
        join(&freezer.inside).map(|()| freezer)
    }

    /// Returns when no other process can run.
    pub(crate) fn freeze(&self) -> io::Result<()> {
        join(&self.outside)?;
        self.state.write_all_at(b"1", 0).context("freeze the processes")?;
        let mut text = [0; 64];
        loop {
            let length = self.events.read_at(&mut text, 0)?;
            if text[..length].ends_with(b"frozen 1\n") {
                return Ok(());
            }
            let _ = poll(&mut [PollFd::new(&self.events, PollFlags::PRI)], None);
        }
    }

    pub(crate) fn thaw(&self) -> io::Result<()> {
        self.state.write_all_at(b"0", 0).context("thaw the processes")?;
        join(&self.inside)
    }
}

/// Tells frozen processes that they are copies. A process without a handler ignores SIGURG. Each
/// thread gets it, so that none runs on before a handler has.
pub(crate) fn announce_copy() -> io::Result<()> {
    for thread in Members::open("threads")?.list()? {
        sys::signal_thread(thread, libc::SIGURG);
    }
    Ok(())
}

/// The user's `procs` or `threads` that are alive.
pub(crate) struct Members(File);

impl Members {
    pub(crate) fn open(kind: &str) -> io::Result<Self> {
        let members = Self(File::open(format!("{GROUP}/cgroup.{kind}"))?);
        // The first read makes the kernel set up a buffer.
        members.list().map(|_| members)
    }

    pub(crate) fn list(&self) -> io::Result<Vec<Pid>> {
        let (mut text, mut page) = (Vec::new(), [0; 4096]);
        loop {
            let count = self.0.read_at(&mut page, text.len() as u64)?;
            text.extend(&page[..count]);
            // The kernel fills a read but for the last line.
            if count < page.len() / 2 {
                break;
            }
        }
        let all = text.lines().filter_map(|line| Pid::from_raw(line.ok()?.parse().ok()?));
        Ok(all.filter(|pid| !pid.is_init()).collect())
    }
}

fn join(procs: &File) -> io::Result<()> {
    procs.write_all_at(b"0", 0).context("change cgroup")
}
