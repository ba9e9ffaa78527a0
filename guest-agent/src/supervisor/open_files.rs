//! The files that processes are in the middle of writing.

use std::fs;
use std::path::{Path, PathBuf};

use oncevm_protocol::paths;
use rustix::process::Pid;

/// Only those in the workspace.
pub(super) fn being_written(processes: impl Iterator<Item = Pid>) -> Vec<PathBuf> {
    let mut names = Vec::new();
    for process in processes.map(|pid| PathBuf::from(format!("/proc/{pid}"))) {
        for descriptor in fs::read_dir(process.join("fd")).into_iter().flatten().flatten() {
            if let Ok(file) = fs::read_link(descriptor.path())
                && file.starts_with(paths::WORKSPACE)
                && is_rewriting(&process.join("fdinfo").join(descriptor.file_name()))
            {
                names.push(file);
            }
        }
    }
    names
}

/// A log is opened to append, and a database to read too. Both can be cut off at any time.
fn is_rewriting(info: &Path) -> bool {
    let info = fs::read_to_string(info).unwrap_or_default();
    let flags = info.lines().find_map(|line| line.strip_prefix("flags:"));
    let flags = flags.and_then(|it| i32::from_str_radix(it.trim(), 8).ok());
    flags.is_some_and(|it| it & (libc::O_ACCMODE | libc::O_APPEND) == libc::O_WRONLY)
}
