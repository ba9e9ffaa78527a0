//! The system calls that the standard library lacks, each behind a safe function.

// This module exists to hold the agent's `unsafe`.
#![allow(unsafe_code)]

mod children;
mod events;
pub(crate) mod files;
mod memory;
pub(crate) mod terminal;

use std::ffi::CString;
use std::fmt::Display;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::{io, mem, ptr};

use libc::{c_int, c_ulong, pid_t};

pub(crate) use self::children::*;
pub(crate) use self::events::*;
pub(crate) use self::memory::*;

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

pub(crate) fn enter_folder(folder: &File) -> io::Result<()> {
    // SAFETY: no pointer is passed.
    check(unsafe { libc::fchdir(folder.as_raw_fd()) }).map(drop)
}
