//! Finds and kills processes that descend from the test's own.

use std::fs;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// A line of `/proc/PID/status`. `None` if the process is gone.
pub fn status(pid: u32, field: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(value.trim().into())
}

/// Includes zombies.
pub fn children(parent: u32) -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap();
    let pids = all.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|pid| status(*pid, "PPid") == Some(parent.to_string())).collect()
}

/// The workers of the executors in `host`, which are the children of their launchers.
pub fn workers(host: u32) -> Vec<u32> {
    let is_spare = |pid: &u32| status(*pid, "Name").is_some_and(|name| name != "oncevm-worker");
    children(host).into_iter().flat_map(children).filter(|pid| !is_spare(pid)).collect()
}

/// Kills `pid` only if it is still the child of `parent`.
pub fn kill_child(parent: u32, pid: u32) -> bool {
    pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).is_ok_and(|pidfd| {
        status(pid, "PPid") == Some(parent.to_string())
            && pidfd_send_signal(pidfd, Signal::KILL).is_ok()
    })
}
