//! The system calls that neither the standard library nor `rustix` offers safely.

// This module exists to hold the agent's `unsafe`.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use libc::{c_int, c_ulong};
use oncevm_protocol::{Ending, Exit};
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags, mmap_anonymous, userfaultfd};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid, ioctl_tiocsctty, setrlimit, setsid};
use rustix::thread::{set_thread_gid, set_thread_uid};

pub(crate) const PAGE: usize = 4096;

fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

pub(crate) fn connect_to_host(port: u32) -> io::Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address) as _;
    // SAFETY: the pointer and the length describe `address`.
    check(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    Ok(socket)
}

pub(crate) fn bring_loopback_up() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: `ifreq` is plain data, and is what this ioctl reads.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as _));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)).map(drop)
    }
}

/// For the options that `rustix` lacks.
pub(crate) fn set_socket_option(
    socket: impl AsFd,
    (level, name): (c_int, c_int),
    value: c_int,
) -> io::Result<()> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as _);
    // SAFETY: the pointer and the length describe `value`.
    check(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), length) }).map(drop)
}

/// Both addresses of a datagram on an IPv6 socket with `IPV6_RECVPKTINFO`, so that its reply can come
/// from the address that it went to.
pub(crate) struct ReturnPath {
    sender: libc::sockaddr_in6,
    /// One `in6_pktinfo` with its header.
    control: [usize; 5],
}

impl ReturnPath {
    pub(crate) fn receive(socket: &File, into: &mut [u8]) -> io::Result<(usize, Self)> {
        let mut data = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        // SAFETY: `Self` is plain data, and the header describes it and `into`, which outlive the call.
        unsafe {
            let mut path: Self = mem::zeroed();
            let count = check(libc::recvmsg(socket.as_raw_fd(), &mut path.header(&mut data), 0))?;
            Ok((count as usize, path))
        }
    }

    pub(crate) fn reply(mut self, socket: &File, bytes: &[u8]) -> io::Result<()> {
        let mut data = libc::iovec { iov_base: bytes.as_ptr() as _, iov_len: bytes.len() };
        // SAFETY: the header describes `self` and `bytes`, which are only read.
        check(unsafe { libc::sendmsg(socket.as_raw_fd(), &self.header(&mut data), 0) }).map(drop)
    }

    fn header(&mut self, data: &mut libc::iovec) -> libc::msghdr {
        libc::msghdr {
            msg_name: (&raw mut self.sender).cast(),
            msg_namelen: size_of_val(&self.sender) as _,
            msg_iov: data,
            msg_iovlen: 1,
            msg_control: (&raw mut self.control).cast(),
            msg_controllen: size_of_val(&self.control),
            msg_flags: 0,
        }
    }
}

/// Writing to the device would only stir the pool, and leave the generator's key as it was.
pub(crate) fn reseed(random: &File, seed: &[[u8; 32]; 2]) -> io::Result<()> {
    /// From `short-runs.patch`.
    const RNDSETSEED: c_ulong = 0x4040_5280;
    // SAFETY: the ioctl reads 64 bytes.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDSETSEED, seed) }).map(drop)
}

/// Gives this thread that user's rights over files, and only over files.
pub(crate) fn set_file_system_ids([user, group]: [u32; 2]) {
    // SAFETY: no pointer is passed.
    unsafe {
        libc::setfsgid(group);
        libc::setfsuid(user);
    }
}

/// Lets a thread run as soon as it is woken, and until it sleeps.
pub(crate) fn run_first(thread: Pid) -> io::Result<()> {
    let lowest = libc::sched_param { sched_priority: 1 };
    // SAFETY: the pointer is valid.
    check(unsafe { libc::sched_setscheduler(thread.as_raw_pid(), libc::SCHED_FIFO, &lowest) })
        .map(drop)
}

/// Gives this thread the largest share of the CPU, but lets the program go on when it wakes us, so
/// that many small writes become one frame. Children get the default scheduling.
pub(crate) fn run_in_batches() -> io::Result<()> {
    let policy = libc::SCHED_BATCH | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the pointer is valid.
    check(unsafe {
        libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 })
    })?;
    Ok(rustix::process::setpriority_process(None, -20)?)
}

/// Lets this thread run for 100 ms before it yields to the agent. Its children do not inherit it.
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

/// A descriptor that is readable after a child has ended. Call it before any thread is started.
pub(crate) fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: `sigset_t` is plain data, the pointers are valid, and the descriptor is new.
    unsafe {
        let mut signals: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        check(libc::sigprocmask(libc::SIG_BLOCK, &signals, ptr::null_mut()))?;
        let fd = check(libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// A child that has ended, without reaping it. `rustix` has no `waitid` that gives the usage.
///
/// It fails if there are no children at all.
pub(crate) fn ended_child(waits: bool) -> io::Result<Option<(Pid, Exit)>> {
    let flags = libc::WEXITED | libc::WNOWAIT | if waits { 0 } else { libc::WNOHANG };
    // SAFETY: both structures are plain data, the pointers are valid, and the fields are SIGCHLD's.
    let (pid, code, status, peak_kib) = unsafe {
        let (mut child, mut usage): (libc::siginfo_t, libc::rusage) = mem::zeroed();
        check(libc::syscall(libc::SYS_waitid, libc::P_ALL, 0, &mut child, flags, &mut usage))?;
        (child.si_pid(), child.si_code, child.si_status() as u8, usage.ru_maxrss as u64)
    };
    let ending =
        if code == libc::CLD_EXITED { Ending::Code(status) } else { Ending::Signal(status) };
    Ok(Pid::from_raw(pid).map(|pid| (pid, Exit::new(ending, peak_kib * 1024))))
}

/// Unlike `rustix`, it takes real-time signals too.
pub(crate) fn signal_group(leader: Pid, signal: u8) {
    // SAFETY: no pointer is passed.
    unsafe { libc::kill(-leader.as_raw_pid(), signal.into()) };
}

pub(crate) fn signal_thread(thread: Pid, signal: c_int) {
    // SAFETY: no pointer is passed.
    unsafe { libc::syscall(libc::SYS_tkill, thread.as_raw_pid(), signal) };
}

/// Has the child lead a session, as this user and group, with these limits, and with `passed` as
/// descriptors 3 and 4. `Command::uid` would drop its supplementary groups.
pub(crate) fn configure_child(
    command: &mut Command,
    [user, group]: [u32; 2],
    open_files: Rlimit,
    passed: Option<[RawFd; 2]>,
    has_terminal: bool,
) {
    let in_child = move || {
        set_thread_gid(Gid::from_raw(group))?;
        set_thread_uid(Uid::from_raw(user))?;
        setsid()?;
        if has_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        lengthen_time_slice()?;
        // SAFETY: the pointers are valid, and the child owns its copies of the descriptors. The
        // agent has 3 and 4 open, so no source has the number of a target.
        unsafe {
            check(libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut()))?;
            for (target, fd) in (3..).zip(passed.into_iter().flatten()) {
                check(libc::dup2(fd, target))?;
            }
        }
        Ok(setrlimit(Resource::Nofile, open_files)?)
    };
    // SAFETY: the closure only makes system calls, and does not allocate.
    unsafe { command.pre_exec(in_child) };
}

/// Keeps freed memory in the heap, since getting it back would take page faults.
pub(crate) fn keep_heap(bytes: c_int) {
    // SAFETY: no pointer is passed.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, bytes);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * bytes);
    }
}

/// Reads the byte at each address of another process, and writes it back if `write` is set.
/// It stops at the first that is not there, such as a mapped page past the end of its file.
pub(crate) fn touch(pid: Pid, addresses: &[usize], write: bool) {
    let remote: Vec<_> =
        addresses.iter().map(|at| libc::iovec { iov_base: *at as _, iov_len: 1 }).collect();
    let (pid, mut bytes) = (pid.as_raw_pid(), vec![0u8; remote.len()]);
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

/// Starts a thread that copies a byte of another process into a page whose fault nobody handles. The
/// copy lasts until the returned descriptor is closed.
pub(crate) fn start_endless_read(pid: Pid, address: usize) -> io::Result<OwnedFd> {
    const UFFD_API: u64 = 0xaa;
    const UFFDIO_API: c_ulong = 0xc018_aa3f;
    const UFFDIO_REGISTER: c_ulong = 0xc020_aa00;
    const MODE_MISSING: u64 = 1;
    // SAFETY: the arrays have the shapes of `uffdio_api` and `uffdio_register`, and the new page
    // is used for nothing else.
    let (faults, page) = unsafe {
        let faults = userfaultfd(UserfaultfdFlags::CLOEXEC)?;
        check(libc::ioctl(faults.as_raw_fd(), UFFDIO_API, &mut [UFFD_API, 0, 0]))?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let page = mmap_anonymous(ptr::null_mut(), PAGE, access, MapFlags::PRIVATE)? as usize;
        let mut range = [page as u64, PAGE as u64, MODE_MISSING, 0];
        check(libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER, &mut range))?;
        (faults, page)
    };
    std::thread::Builder::new().stack_size(64 << 10).spawn(move || {
        let [local, remote] =
            [page, address].map(|at| libc::iovec { iov_base: at as _, iov_len: 1 });
        // SAFETY: this thread uses no descriptor, `local` is in that page, and the kernel checks the
        // other process's address.
        unsafe {
            // Each of the agent's system calls costs less while no other thread shares its descriptors.
            libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE);
            libc::process_vm_readv(pid.as_raw_pid(), &local, 1, &remote, 1, 0);
        }
    })?;
    Ok(faults)
}
