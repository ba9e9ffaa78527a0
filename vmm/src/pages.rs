//! Finds the pages that a clone has written, and prefaults such pages.

// `madvise` and KVM_PRE_FAULT_MEMORY have no safe wrappers in our dependencies.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

vmm_sys_util::ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

const PAGE: usize = 4096;
/// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const FROM_FILE: u64 = 1 << 61;

/// The address and the number of pages of the guest's one region.
fn mapping(memory: &GuestMemoryMmap) -> (*mut u8, usize) {
    let region = memory.iter().next();
    region.map_or((std::ptr::null_mut(), 0), |it| (it.as_ptr(), it.len() as usize / PAGE))
}

pub(crate) fn written(memory: &GuestMemoryMmap, page_map: &File) -> io::Result<Vec<u32>> {
    let (start, count) = mapping(memory);
    let mut entries = vec![[0; 8]; count];
    let offset = (start.addr() / PAGE * 8) as u64;
    page_map.read_exact_at(entries.as_flattened_mut(), offset)?;
    let is_own = |entry: [u8; 8]| u64::from_ne_bytes(entry) & (PRESENT | FROM_FILE) == PRESENT;
    Ok((0..).zip(entries).filter(|(_, entry)| is_own(*entry)).map(|(page, _)| page).collect())
}

/// The offset and length of each run of pages that lies within the guest's memory.
fn ranges(memory: &GuestMemoryMmap, pages: &[u32]) -> impl Iterator<Item = (usize, usize)> {
    let count = mapping(memory).1;
    let runs = pages.chunk_by(|page, next| page.checked_add(1) == Some(*next));
    let runs = runs.filter(move |run| run[0] as usize + run.len() <= count);
    runs.map(|run| (run[0] as usize * PAGE, run.len() * PAGE))
}

pub(crate) fn copy(memory: &GuestMemoryMmap, pages: &[u32]) {
    for (offset, length) in ranges(memory, pages) {
        let address = mapping(memory).0.wrapping_add(offset).cast();
        // SAFETY: the range is inside the mapping, and this advice changes no byte of it.
        // Linux before 5.14 refuses it, and the guest then takes its faults as usual.
        unsafe { libc::madvise(address, length, libc::MADV_POPULATE_WRITE) };
    }
}

/// Enters the pages in KVM's tables. Those that have been copied become writable there.
pub(crate) fn map(memory: &GuestMemoryMmap, vcpu: &VcpuFd, pages: &[u32]) {
    for (offset, length) in ranges(memory, pages) {
        let (gpa, size) = (offset as u64, length as u64);
        let mut range = kvm_pre_fault_memory { gpa, size, ..Default::default() };
        // SAFETY: the kernel reads and updates only this structure. For a page that it leaves out,
        // the guest takes its fault as usual.
        unsafe { ioctl_with_mut_ref(vcpu, KVM_PRE_FAULT_MEMORY(), &mut range) };
    }
}
