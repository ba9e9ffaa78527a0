//! Mapping and holding memory, ours and a runner's.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};
use std::{io, ptr};

use libc::{c_int, c_ulong, pid_t};

use super::{PAGE, check, own};

/// Maps every page of this process, writably where it may be written.
pub(crate) fn populate_own_memory() -> io::Result<()> {
    // SAFETY: no pointer is passed.
    check(unsafe { libc::mlockall(libc::MCL_CURRENT) }).map(drop)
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
