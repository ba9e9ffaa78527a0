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

pub(crate) fn set_up() -> io::Result<()> {
    fs::create_dir(GROUP)?;
    join(GROUP)
}

/// Returns when no other process can run.
pub(crate) fn freeze() -> io::Result<()> {
    join(CGROUPS)?;
    fs::write(format!("{GROUP}/cgroup.freeze"), "1").context("freeze the processes")?;
    let (events, mut text) = (File::open(format!("{GROUP}/cgroup.events"))?, [0; 64]);
    loop {
        let length = events.read_at(&mut text, 0)?;
        if text[..length].ends_with(b"frozen 1\n") {
            return Ok(());
        }
        let _ = poll(&mut [PollFd::new(&events, PollFlags::PRI)], None);
    }
}

pub(crate) fn thaw() -> io::Result<()> {
    fs::write(format!("{GROUP}/cgroup.freeze"), "0").context("thaw the processes")?;
    join(GROUP)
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

fn join(group: &str) -> io::Result<()> {
    fs::write(format!("{group}/cgroup.procs"), "0").context("change cgroup")
}
