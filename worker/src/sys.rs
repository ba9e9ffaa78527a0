//! The calls that have no safe wrapper in our dependencies.

// This module exists to hold the crate's `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::process::Pid;
use rustix::thread::UnshareFlags;

/// Takes standard input, and closes what the embedder leaked to us. Call it first, and once.
pub(crate) fn start_clean() -> io::Result<OwnedFd> {
    // SAFETY: nothing in this process owns a descriptor yet, and no pointer is passed.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) != 0 {
            return Err(io::Error::last_os_error());
        }
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // An ignored SIGCHLD is inherited from the embedder, and would break waiting for workers.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        // With one heap that only `brk` grows, a worker needs no `mmap`.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_MAX, 0);
        Ok(OwnedFd::from_raw_fd(libc::STDIN_FILENO))
    }
}

/// The child's ID in the parent, and `None` in the child. The process must have one thread.
pub(crate) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: only the launcher calls this, and it starts no thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Like [`fork`], but the child starts in the cgroup whose directory is given.
pub(crate) fn fork_into(cgroup: BorrowedFd<'_>) -> io::Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: the structure is plain numbers, and zero turns each of its options off.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = CLONE_INTO_CGROUP;
    arguments.exit_signal = libc::SIGCHLD as u64;
    arguments.cgroup = cgroup.as_raw_fd() as u64;
    // SAFETY: the child has a copy of the memory and of the one thread. glibc keeps the parent's
    // ID for that thread, and reads it only to signal the thread from another or to lock a mutex
    // that records its owner. A worker signals only the threads that it starts.
    match unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Ends the process without running any destructor, since a worker may close nothing.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: this call has no preconditions.
    unsafe { libc::_exit(code) }
}

pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table can invalidate what another thread holds.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// The CPU time of all the threads of a process, as the kernel counts it.
pub(crate) fn cpu_time(pid: Pid) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the pointers are valid.
    let is_known = unsafe {
        libc::clock_getcpuclockid(pid.as_raw_nonzero().get(), &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    is_known.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
