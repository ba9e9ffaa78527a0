//! KVM's statistics, and the CPU time of vCPU threads.

// Our dependencies wrap neither KVM_GET_STATS_FD nor the clock of another thread.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::ops::Deref;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_bindings::KVMIO;
use kvm_ioctls::VcpuFd;

vmm_sys_util::ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);

/// The fixed part of `struct kvm_stats_desc`, which its name follows.
const DESCRIPTOR_SIZE: usize = 16;

/// KVM's event counts for a VM's vCPUs, such as `exits`, `pf_taken` and `insn_emulation`.
///
/// The kernel keeps the VM's structures until this is dropped.
#[derive(Debug)]
pub struct Counters {
    files: Vec<File>,
    offsets: Vec<(String, u64)>,
}

impl Counters {
    pub(crate) fn open(vcpus: impl Iterator<Item: Deref<Target = VcpuFd>>) -> io::Result<Self> {
        let files: Vec<File> = vcpus.map(|vcpu| open_file(&vcpu)).collect::<Result<_, _>>()?;
        let mut bytes = Vec::with_capacity(8 << 10);
        (&files[0]).read_to_end(&mut bytes)?;
        let offsets = parse_offsets(&bytes).ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { files, offsets })
    }

    /// The count so far, summed over the vCPUs. `None` if this KVM has no such counter.
    pub fn get(&self, name: &str) -> Option<u64> {
        let (_, offset) = self.offsets.iter().find(|(known, _)| known == name)?;
        let read = |file: &File| {
            let mut value = [0; 8];
            file.read_exact_at(&mut value, *offset).ok().map(|()| u64::from_ne_bytes(value))
        };
        self.files.iter().map(read).sum()
    }
}

/// Zero once the thread has ended.
pub(crate) fn cpu_time(thread: &JoinHandle<()>) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: a thread that has a `JoinHandle` has a valid id, and the pointers are valid.
    unsafe {
        if libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock) == 0 {
            libc::clock_gettime(clock, &mut time);
        }
    }
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn open_file(vcpu: &VcpuFd) -> io::Result<File> {
    // SAFETY: this ioctl takes no argument.
    let fd = unsafe { vmm_sys_util::ioctl::ioctl(vcpu, KVM_GET_STATS_FD()) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// Reads `struct kvm_stats_header` and the descriptors that it points at.
fn parse_offsets(bytes: &[u8]) -> Option<Vec<(String, u64)>> {
    let field = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let (name_size, count, descriptors, data) = (field(4)?, field(8)?, field(16)?, field(20)?);
    let describe = |index: usize| {
        let at = descriptors + index * (DESCRIPTOR_SIZE + name_size);
        let name = std::ffi::CStr::from_bytes_until_nul(bytes.get(at + DESCRIPTOR_SIZE..)?).ok()?;
        Some((name.to_string_lossy().into_owned(), (data + field(at + 8)?) as u64))
    };
    (0..count).map(describe).collect()
}
