//! Stops every other process across a snapshot, so that none draws a random number in a clone
//! before the kernel has been reseeded. Unlike SIGSTOP, a cgroup's freezer is not seen by parents.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use crate::sys::{self, Attempt};

/// Relative to our working directory, which is outside the root that programs see.
const ROOT: &str = "cgroup";
/// We are in it too unless it is frozen, so that starting a process takes no further call.
const GROUP: &str = "cgroup/programs";

pub(crate) fn set_up() -> io::Result<()> {
    fs::create_dir(ROOT)?;
    sys::mount("cgroup2", ROOT, "cgroup2", 0, "")?;
    fs::create_dir(GROUP)?;
    join(GROUP)
}

/// Returns when no other process can run.
pub(crate) fn freeze() -> io::Result<()> {
    join(ROOT)?;
    fs::write(format!("{GROUP}/cgroup.freeze"), "1").to("freeze the processes")?;
    let (events, mut text) = (File::open(format!("{GROUP}/cgroup.events"))?, [0; 64]);
    loop {
        let length = events.read_at(&mut text, 0)?;
        if text[..length].ends_with(b"frozen 1\n") {
            return Ok(());
        }
        sys::poll([(events.as_raw_fd(), libc::POLLPRI)].into_iter());
    }
}

pub(crate) fn thaw() -> io::Result<()> {
    fs::write(format!("{GROUP}/cgroup.freeze"), "0").to("thaw the processes")?;
    join(GROUP)
}

/// Tells frozen processes that they are copies. A process without a handler ignores SIGURG. Each
/// thread gets it, so that none runs on before a handler has.
pub(crate) fn announce_copy() -> io::Result<()> {
    let threads = fs::read_to_string(format!("{GROUP}/cgroup.threads"))?;
    for thread in threads.lines().filter_map(|line| line.parse().ok()) {
        sys::signal_thread(thread, libc::SIGURG);
    }
    Ok(())
}

/// Every process but ours.
pub(crate) fn processes() -> io::Result<Vec<i32>> {
    let all = fs::read_to_string(format!("{GROUP}/cgroup.procs"))?;
    Ok(all.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 1).collect())
}

fn join(group: &str) -> io::Result<()> {
    fs::write(format!("{group}/cgroup.procs"), "0").to("change cgroup")
}
