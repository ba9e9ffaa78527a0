//! Starting, signalling and reaping processes.

use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use libc::{c_int, pid_t};
use oncevm_protocol::{Ending, Exit};

use super::{check, lengthen_time_slice, own};

/// A descriptor that is readable after a child has ended. Call it before any thread is started.
pub(crate) fn child_signals() -> io::Result<File> {
    // SAFETY: `sigset_t` is plain data, and the pointers are valid.
    unsafe {
        let mut signals: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        check(libc::sigprocmask(libc::SIG_BLOCK, &signals, ptr::null_mut()))?;
        own(libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))
    }
}

pub(crate) fn raise_child_signal() {
    // SAFETY: no pointer is passed.
    unsafe { libc::raise(libc::SIGCHLD) };
}

pub(crate) struct Ended {
    pub(crate) pid: pid_t,
    pub(crate) was_killed: bool,
    /// The signal or the exit code.
    number: u8,
    peak_memory_bytes: u64,
}

impl Ended {
    /// `has_lacked_memory` is asked only after a SIGKILL.
    pub(crate) fn exit(
        &self,
        has_lacked_memory: impl FnOnce() -> io::Result<bool>,
    ) -> io::Result<Exit> {
        let is_sigkill = self.was_killed && c_int::from(self.number) == libc::SIGKILL;
        let ending = match (self.was_killed, is_sigkill && has_lacked_memory()?) {
            (_, true) => Ending::OutOfMemory,
            (true, _) => Ending::Signal(self.number),
            (false, _) => Ending::Code(self.number),
        };
        Ok(Exit { ending, peak_memory_bytes: self.peak_memory_bytes })
    }
}

/// A child that has ended. It is left for [`reap`], which is slow enough to come after the reply.
pub(crate) fn ended_child() -> Option<Ended> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: both structures are plain data, the pointers are valid, and the fields are SIGCHLD's.
    unsafe {
        let (mut child, mut usage): (libc::siginfo_t, libc::rusage) = mem::zeroed();
        libc::syscall(libc::SYS_waitid, libc::P_ALL, 0, &mut child, flags, &mut usage);
        (child.si_pid() > 0).then(|| Ended {
            pid: child.si_pid(),
            was_killed: child.si_code != libc::CLD_EXITED,
            number: child.si_status() as u8,
            peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
        })
    }
}

pub(crate) fn reap(pid: pid_t) {
    // SAFETY: the status is optional.
    unsafe { libc::waitpid(pid, ptr::null_mut(), 0) };
}

/// A negative ID is a process group, and -1 everything but us.
pub(crate) fn signal(pid: pid_t, signal: c_int) {
    // SAFETY: no pointer is passed.
    unsafe { libc::kill(pid, signal) };
}

pub(crate) fn signal_thread(thread: pid_t, signal: c_int) {
    // SAFETY: no pointer is passed.
    unsafe { libc::syscall(libc::SYS_tkill, thread, signal) };
}

/// Whether we have a child that has not been reaped. Every orphan is one.
pub(crate) fn has_children() -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: `siginfo_t` is plain data, and the pointer is valid.
    unsafe { libc::waitid(libc::P_ALL, 0, &mut mem::zeroed(), flags) == 0 }
}

/// The kernel's own limit shrinks with memory, and a child that is not root cannot raise it.
pub(crate) fn allow_processes(count: u32) -> io::Result<()> {
    let limit = libc::rlimit { rlim_cur: count.into(), rlim_max: count.into() };
    // SAFETY: the pointer is valid.
    check(unsafe { libc::setrlimit(libc::RLIMIT_NPROC, &limit) }).map(drop)
}

/// Has the child lead a session, under these limits, with `passed` as descriptors 3 and up.
pub(crate) fn configure_child(
    command: &mut Command,
    processes: u32,
    passed: Vec<RawFd>,
    has_terminal: bool,
) {
    const ABOVE_ALL_PASSED: c_int = 32;
    let limit = |soft: u64, hard: u64| libc::rlimit { rlim_cur: soft, rlim_max: hard };
    let in_child = move || {
        // SAFETY: the pointers are valid, and the child owns its copies of the descriptors.
        unsafe {
            check(libc::setsid())?;
            if has_terminal {
                check(libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0))?;
            }
            lengthen_time_slice()?;
            check(libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()))?;
            let processes = limit(processes.into(), processes.into());
            check(libc::setrlimit(libc::RLIMIT_NPROC, &processes))?;
            // In two steps, since a source may have the number of another's target.
            let mut copies = [0; 2];
            for (copy, fd) in copies.iter_mut().zip(&passed) {
                *copy = check(libc::fcntl(*fd, libc::F_DUPFD_CLOEXEC, ABOVE_ALL_PASSED))?;
            }
            for (target, copy) in (3..).zip(&copies[..passed.len()]) {
                check(libc::dup2(*copy, target))?;
            }
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, and does not allocate.
    unsafe { command.pre_exec(in_child) };
}
