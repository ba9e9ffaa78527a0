//! Gives a clone the pages that it will probably use, which costs less than a fault for each.
//!
//! Nothing here changes a byte that a guest can read, and a call that fails only leaves it a fault.

// `madvise`, replacing a part of a mapping and this ioctl have no safe wrappers in our dependencies.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};

use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

use crate::pages::PAGE;

vmm_sys_util::ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// A process may have 65,530 mappings.
const MAX_TRACED: usize = 40_000;

/// Numbers of a guest's 4 KiB pages. `copied` and `mapped` are in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PageHints {
    /// Each clone takes private copies of these before its guest runs.
    pub copied: Vec<u32>,
    /// These are mapped before the guest runs, by KVM too if it [can](crate::Host::can_prefault).
    pub mapped: Vec<u32>,
    /// The first page of each aligned 2 MiB that [`crate::Template::premap`] puts into a huge page.
    pub huge: Vec<u32>,
    /// These are mapped only as they are used, so that [`crate::Vm::mapped_pages`] is exact.
    pub traced: Vec<Range<u32>>,
}

impl PageHints {
    /// How many pages a huge page holds.
    pub const HUGE: u32 = 512;

    pub(crate) fn prefault(&self, memory: &GuestMemoryMmap, vcpu: &VcpuFd) {
        // Linux before 5.14 refuses this advice.
        advise(memory, &self.copied, libc::MADV_POPULATE_WRITE);
        for (gpa, _, length) in runs(memory, &self.mapped) {
            let mut range = kvm_pre_fault_memory { gpa, size: length as u64, ..Default::default() };
            // SAFETY: the kernel reads and updates only this structure.
            let result = unsafe { ioctl_with_mut_ref(vcpu, KVM_PRE_FAULT_MEMORY(), &mut range) };
            // Before Linux 6.11, and without EPT or NPT, every call would fail.
            if result < 0 {
                break;
            }
        }
    }

    /// A read fault maps a page's neighbours too, as far as they are in the same mapping. This gives
    /// each traced page a mapping of its own, by setting a flag on every other one.
    pub(crate) fn separate_traced(&self, memory: &GuestMemoryMmap) {
        let pages = self.traced.iter().cloned().flatten().take(MAX_TRACED);
        advise(memory, &Vec::from_iter(pages.filter(|page| page % 2 == 0)), libc::MADV_DONTDUMP);
    }

    /// Fills the page tables of a new mapping with just the pages that clones read, for forked
    /// processes to inherit. Otherwise each clone's faults would map, and its exit unmap, their
    /// neighbours too.
    ///
    /// Returns `None` if a huge page could not be made. The mapping is then unusable.
    pub(crate) fn premap(&self, memory: &GuestMemoryMmap, uses_huge_pages: bool) -> Option<()> {
        // A fork copies the tables only of a mapping that has had a private page.
        let firsts = Vec::from_iter(memory.iter().map(|it| (it.start_addr().0 / PAGE) as u32));
        advise(memory, &firsts, libc::MADV_POPULATE_WRITE);
        advise(memory, &firsts, libc::MADV_DONTNEED);

        let is_read = |page: &u32| {
            self.mapped.binary_search(page).is_ok() && self.copied.binary_search(page).is_err()
        };
        for used in self.mapped.chunk_by(|page, next| page / Self::HUGE == next / Self::HUGE) {
            let first = used[0] / Self::HUGE * Self::HUGE;
            if uses_huge_pages && self.huge.contains(&first) {
                replace_with_huge_page(memory, first)?;
                continue;
            }
            let (read, others): (Vec<_>, Vec<_>) = (first..first + Self::HUGE).partition(is_read);
            advise(memory, &read, libc::MADV_POPULATE_READ);
            advise(memory, &others, libc::MADV_DONTNEED);
        }
        Some(())
    }
}

/// The guest's address, the host's and the length of each run of pages that the guest has.
fn runs(memory: &GuestMemoryMmap, pages: &[u32]) -> impl Iterator<Item = (u64, *mut u8, usize)> {
    pages.chunk_by(|page, next| page.checked_add(1) == Some(*next)).filter_map(|run| {
        let (address, length) = (u64::from(run[0]) * PAGE, run.len() * PAGE as usize);
        let slice = memory.get_slice(GuestAddress(address), length).ok()?;
        Some((address, slice.ptr_guard_mut().as_ptr(), length))
    })
}

fn advise(memory: &GuestMemoryMmap, pages: &[u32], advice: libc::c_int) {
    for (_, address, length) in runs(memory, pages) {
        // SAFETY: the range is inside the mapping. Only `MADV_DONTNEED` could change a byte of it, and
        // that is given only for memory that nothing has written.
        unsafe { libc::madvise(address.cast(), length, advice) };
    }
}

/// The copy is mapped privately, as the snapshot is, so a clone's write reaches no other.
fn replace_with_huge_page(memory: &GuestMemoryMmap, first: u32) -> Option<()> {
    let length = (u64::from(PageHints::HUGE) * PAGE) as usize;
    let start = GuestAddress(u64::from(first) * PAGE);
    let address = memory.get_slice(start, length).ok()?.ptr_guard_mut().as_ptr().cast();
    // SAFETY: the name ends with a zero.
    let fd = unsafe { libc::memfd_create(c"oncevm-huge-page".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    let mut copy = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
    memory.write_all_volatile_to(start, &mut copy, length).ok()?;
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED);
    // SAFETY: the range is inside a mapping that `memory` owns and will unmap, nothing refers to its
    // bytes, and the file has the same ones.
    let is_huge = unsafe {
        libc::mmap(address, length, access, flags | libc::MAP_NORESERVE, copy.as_raw_fd(), 0)
            == address
            && libc::madvise(address, length, libc::MADV_COLLAPSE) == 0
    };
    is_huge.then_some(())
}
