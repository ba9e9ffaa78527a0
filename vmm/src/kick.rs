//! Gets a vCPU thread out of `KVM_RUN`, with no signal handler.
//!
//! The thread blocks every signal, and KVM unblocks one for the length of `KVM_RUN`. That signal
//! ends the call, or the next one, but is never delivered: the thread collects it afterwards.

// Signal masks and one ioctl have no safe wrappers in our dependencies.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::{io, mem, ptr};

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;

use crate::control::lock;

/// Ignored by default, so a stray one does no harm.
const SIGNAL: libc::c_int = libc::SIGURG;

vmm_sys_util::ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, kvm_signal_mask);

/// Lets the signal, and only it, interrupt this vCPU.
pub(crate) fn arm(vcpu: &VcpuFd) -> io::Result<()> {
    #[repr(C)]
    struct Mask {
        length: u32,
        blocked: [u8; 8],
    }
    let mask = Mask { length: 8, blocked: (!(1u64 << (SIGNAL - 1))).to_le_bytes() };
    // SAFETY: the kernel reads a length and then that many bytes, which is what `Mask` holds.
    match unsafe { ioctl_with_ref(vcpu, KVM_SET_SIGNAL_MASK(), &mask) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Blocks all signals in the calling thread, including the embedder's.
pub(crate) fn block_signals() {
    // SAFETY: `sigset_t` is plain data, and both calls get a valid pointer to one.
    unsafe {
        let mut all: libc::sigset_t = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
    }
}

/// Makes the kernel kick the calling thread when `socket` becomes readable, writable or closed.
pub(crate) fn when_ready(socket: &impl AsRawFd) -> io::Result<()> {
    const F_SETSIG: libc::c_int = 10;
    const F_SETOWN_EX: libc::c_int = 15;
    const F_OWNER_TID: libc::c_int = 0;
    let fd = socket.as_raw_fd();
    // SAFETY: the array has the shape of `f_owner_ex`, and the other calls take no pointer.
    let is_set = unsafe {
        libc::fcntl(fd, F_SETSIG, SIGNAL) == 0
            && libc::fcntl(fd, F_SETOWN_EX, &[F_OWNER_TID, libc::gettid()]) == 0
            && libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK) == 0
    };
    if is_set { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A VM's live vCPU threads, which its owner and any of its threads can kick.
#[derive(Default)]
pub(crate) struct Targets(Mutex<Vec<libc::pthread_t>>);

impl Targets {
    /// Registers the calling thread while `work` runs.
    pub(crate) fn with_registered(&self, work: impl FnOnce()) {
        struct Registration<'a>(&'a Targets, libc::pthread_t);
        impl Drop for Registration<'_> {
            fn drop(&mut self) {
                lock(&self.0.0).retain(|thread| *thread != self.1);
            }
        }
        // SAFETY: this call has no preconditions.
        let registration = Registration(self, unsafe { libc::pthread_self() });
        lock(&self.0).push(registration.1);
        work();
    }

    /// Skips the calling thread, which is not in `KVM_RUN`, to save a system call.
    pub(crate) fn kick_others(&self) {
        // SAFETY: this call has no preconditions.
        let own = unsafe { libc::pthread_self() };
        for thread in lock(&self.0).iter().filter(|thread| **thread != own) {
            // SAFETY: a registered thread cannot end without the lock that we hold, so its id is
            // valid.
            unsafe { libc::pthread_kill(*thread, SIGNAL) };
        }
    }
}

/// Takes the signal if it is pending, so that the next `KVM_RUN` is not ended by it.
pub(crate) fn collect() {
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `sigset_t` is plain data, the pointers are valid, and the information is optional.
    unsafe {
        let mut only: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&mut only, SIGNAL);
        libc::sigtimedwait(&only, ptr::null_mut(), &at_once);
    }
}
