//! The system calls that the standard library lacks, each behind a safe function.

// This module exists to hold the agent's `unsafe`.
#![allow(unsafe_code)]

pub(crate) mod files;
pub(crate) mod terminal;

use std::ffi::CString;
use std::fmt::Display;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{io, mem, ptr};

use libc::{c_int, c_ulong, pid_t};

pub(crate) const PAGE: usize = 4096;

/// Names the operation that an error came from.
pub(crate) trait Attempt<T> {
    fn to(self, operation: impl Display) -> io::Result<T>;
}

impl<T> Attempt<T> for io::Result<T> {
    fn to(self, operation: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::new(error.kind(), format!("cannot {operation}: {error}")))
    }
}

fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Takes the result of a call that makes a descriptor.
fn own(result: c_int) -> io::Result<File> {
    // SAFETY: the descriptor was just made, so nothing else owns it.
    check(result).map(|fd| unsafe { File::from_raw_fd(fd) })
}

pub(crate) fn mount(
    source: &str,
    target: &str,
    kind: &str,
    flags: c_ulong,
    options: &str,
) -> io::Result<()> {
    let [from, to, kind, options] = [source, target, kind, options].map(CString::new);
    let (from, to, kind, options) = (from?, to?, kind?, options?);
    // SAFETY: all four are C strings that outlive the call.
    let result = unsafe {
        libc::mount(from.as_ptr(), to.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast())
    };
    check(result).map(drop).to(format_args!("mount {source} on {target}"))
}

pub(crate) fn connect_to_host(port: u32) -> io::Result<File> {
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    // SAFETY: the pointer and the length describe `address`.
    unsafe {
        let socket = own(libc::socket(libc::AF_VSOCK, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0))?;
        let length = size_of_val(&address) as _;
        check(libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length))?;
        Ok(socket)
    }
}

/// Reads without waiting, and leaves the bytes in the socket.
pub(crate) fn peek(socket: &File, into: &mut [u8]) -> io::Result<usize> {
    let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
    // SAFETY: the pointer and the length describe `into`.
    let count =
        unsafe { libc::recv(socket.as_raw_fd(), into.as_mut_ptr().cast(), into.len(), flags) };
    check(count).map(|count| count as usize)
}

pub(crate) fn bring_loopback_up() -> io::Result<()> {
    // SAFETY: `ifreq` is plain data, and is what this ioctl reads.
    unsafe {
        let socket = own(libc::socket(libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0))?;
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as _));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)).map(drop)
    }
}

/// Writing to the device would only stir the pool, and leave the generator's key as it was.
pub(crate) fn reseed(random: &File, entropy: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: c_ulong = 0x4008_5203;
    const RNDRESEEDCRNG: c_ulong = 0x5207;
    #[repr(C)]
    struct Addition {
        bits: c_int,
        length: c_int,
        entropy: [u8; 32],
    }
    let addition = Addition { bits: 256, length: 32, entropy };
    // SAFETY: the first ioctl reads a `rand_pool_info` of this shape, and the second nothing.
    unsafe {
        check(libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &addition))?;
        check(libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG)).map(drop)
    }
}

pub(crate) fn set_time(nanoseconds: u64) -> io::Result<()> {
    const SECOND: u64 = 1_000_000_000;
    let time = libc::timespec {
        tv_sec: (nanoseconds / SECOND) as _,
        tv_nsec: (nanoseconds % SECOND) as _,
    };
    // SAFETY: the pointer is valid.
    check(unsafe { libc::clock_settime(libc::CLOCK_REALTIME, &time) }).map(drop)
}

pub(crate) fn reserve_first_page(file: &File) -> io::Result<()> {
    // SAFETY: no pointer is passed.
    check(unsafe { libc::fallocate(file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE, 0, 1) }).map(drop)
}

/// Passes on the pages of `source` without copying them.
pub(crate) fn send_file(source: &File, target: &File) -> io::Result<()> {
    let (from, to) = (source.as_raw_fd(), target.as_raw_fd());
    // SAFETY: the offset is optional.
    while check(unsafe { libc::sendfile(to, from, ptr::null_mut(), 1 << 30) })? > 0 {}
    Ok(())
}

pub(crate) fn set_flags(file: &impl AsRawFd, flags: c_int) -> io::Result<()> {
    // SAFETY: no pointer is passed.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, flags) }).map(drop)
}

/// Lets a thread run as soon as it is woken, and until it sleeps.
pub(crate) fn run_first(pid: pid_t) -> io::Result<()> {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the pointer is valid.
    check(unsafe { libc::sched_setscheduler(pid, libc::SCHED_FIFO, &lowest) }).map(drop)
}

/// Gives this thread the largest share of the CPU, but lets the program go on when it wakes us, so
/// that many small writes become one frame. Children get the usual scheduling.
pub(crate) fn run_in_batches() -> io::Result<()> {
    let policy = libc::SCHED_BATCH | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the pointer is valid.
    unsafe {
        check(libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 }))?;
        check(libc::setpriority(libc::PRIO_PROCESS, 0, -20)).map(drop)
    }
}

/// Lets this thread run for 100 ms before it makes way for the agent. Its children do not inherit it.
fn lengthen_time_slice() -> io::Result<()> {
    // SAFETY: `sched_attr` is plain data, and the pointer is valid.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        attributes.size = size_of_val(&attributes) as u32;
        attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
        attributes.sched_runtime = 100_000_000;
        check(libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0)).map(drop)
    }
}

/// Maps every page of this process, writably where it may be written.
pub(crate) fn populate_own_memory() -> io::Result<()> {
    // SAFETY: no pointer is passed.
    check(unsafe { libc::mlockall(libc::MCL_CURRENT) }).map(drop)
}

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
    pub(crate) number: u8,
    pub(crate) peak_memory_bytes: u64,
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

/// Whether we have a child that has not been reaped. Every orphan is one.
pub(crate) fn has_children() -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: `siginfo_t` is plain data, and the pointer is valid.
    unsafe { libc::waitid(libc::P_ALL, 0, &mut mem::zeroed(), flags) == 0 }
}

/// Waits until any of the descriptors has any of its events, and says which have.
pub(crate) fn poll(interests: impl Iterator<Item = (RawFd, i16)>) -> Vec<bool> {
    let mut files: Vec<_> =
        interests.map(|(fd, events)| libc::pollfd { fd, events, revents: 0 }).collect();
    // SAFETY: the pointer and the length describe `files`. After an interruption none is ready.
    unsafe { libc::poll(files.as_mut_ptr(), files.len() as _, -1) };
    files.iter().map(|file| file.revents != 0).collect()
}

pub(crate) fn enter_folder(folder: &File) -> io::Result<()> {
    // SAFETY: no pointer is passed.
    check(unsafe { libc::fchdir(folder.as_raw_fd()) }).map(drop)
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

pub(crate) struct Epoll(File);

impl Epoll {
    pub(crate) fn new() -> io::Result<Self> {
        // SAFETY: no pointer is passed.
        own(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) }).map(Self)
    }

    /// `operation` is `EPOLL_CTL_ADD` or `EPOLL_CTL_MOD`, and `mark` a bit for [`Self::wait`].
    pub(crate) fn control(
        &self,
        operation: c_int,
        file: &impl AsRawFd,
        events: c_int,
        mark: u64,
    ) -> io::Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: mark };
        // SAFETY: the pointer is valid.
        let result =
            unsafe { libc::epoll_ctl(self.0.as_raw_fd(), operation, file.as_raw_fd(), &mut event) };
        check(result).map(drop)
    }

    /// Returns the marks of what is ready, or-ed together.
    pub(crate) fn wait(&self) -> io::Result<u64> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 8];
        // SAFETY: the pointer and the length describe `events`.
        let count = unsafe { libc::epoll_wait(self.0.as_raw_fd(), events.as_mut_ptr(), 8, -1) };
        match check(count) {
            Ok(count) => Ok(events[..count as usize].iter().fold(0, |all, event| all | event.u64)),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
            Err(error) => Err(error),
        }
    }
}

/// Reads the byte at each address of another process, and writes it back if `write` is set.
/// It stops at the first that is not there, such as a mapped page past the end of its file.
pub(crate) fn touch(pid: pid_t, addresses: &[usize], write: bool) {
    let remote: Vec<_> =
        addresses.iter().map(|at| libc::iovec { iov_base: *at as _, iov_len: 1 }).collect();
    let mut bytes = vec![0u8; remote.len()];
    let mut local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: `local` describes `bytes`, and the kernel checks the other process's addresses.
    unsafe {
        let read = libc::process_vm_readv(pid, &local, 1, remote.as_ptr(), remote.len() as _, 0);
        if write && read > 0 {
            local.iov_len = read as usize;
            libc::process_vm_writev(pid, &local, 1, remote.as_ptr(), read as _, 0);
        }
    }
}

/// Copies a byte of another process into a page whose fault nobody answers, so it never returns.
pub(crate) fn read_for_ever(pid: pid_t, address: usize) -> io::Result<()> {
    const UFFD_API: u64 = 0xaa;
    const UFFDIO_API: c_ulong = 0xc018_aa3f;
    const UFFDIO_REGISTER: c_ulong = 0xc020_aa00;
    const MODE_MISSING: u64 = 1;
    // SAFETY: the arrays have the shapes of `uffdio_api` and `uffdio_register`, and the new page
    // is used for nothing else.
    unsafe {
        let faults = own(libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC) as c_int)?;
        check(libc::ioctl(faults.as_raw_fd(), UFFDIO_API, &mut [UFFD_API, 0, 0]))?;
        let (access, private) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let page = libc::mmap(ptr::null_mut(), PAGE, access, private, -1, 0);
        let mut range = [page as u64, PAGE as u64, MODE_MISSING, 0];
        check(libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER, &mut range))?;
        *UNANSWERED_FAULTS.lock().unwrap_or_else(PoisonError::into_inner) = Some(faults);
        let local = libc::iovec { iov_base: page, iov_len: 1 };
        let remote = libc::iovec { iov_base: address as _, iov_len: 1 };
        check(libc::process_vm_readv(pid, &local, 1, &remote, 1, 0)).map(drop)
    }
}

static UNANSWERED_FAULTS: Mutex<Option<File>> = Mutex::new(None);

/// Lets [`read_for_ever`] return after all, and so frees the memory that it holds.
pub(crate) fn end_reading() {
    *UNANSWERED_FAULTS.lock().unwrap_or_else(PoisonError::into_inner) = None;
}
