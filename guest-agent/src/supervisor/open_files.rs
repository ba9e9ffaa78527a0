//! The files that processes are in the middle of writing.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use oncevm_protocol::{MAX_CHUNK, paths};
use rustix::process::Pid;

/// Those in the workspace, each followed by a NUL, as far as they fit in a reply.
pub(super) fn being_written(processes: impl Iterator<Item = Pid>) -> Vec<u8> {
    let mut names = Vec::new();
    for process in processes.map(|pid| PathBuf::from(format!("/proc/{pid}"))) {
        for descriptor in fs::read_dir(process.join("fd")).into_iter().flatten().flatten() {
            if let Ok(file) = fs::read_link(descriptor.path())
                && file.starts_with(paths::WORKSPACE)
                && is_rewriting(&process.join("fdinfo").join(descriptor.file_name()))
                && names.len() + file.as_os_str().len() < MAX_CHUNK
            {
                names.extend(file.as_os_str().as_bytes());
                names.push(0);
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
