//! Finds the pages that a VM has written, and prefaults such pages.

// `madvise` and these ioctls have no safe wrappers in our dependencies.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use kvm_ioctls::VcpuFd;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

vmm_sys_util::ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);
vmm_sys_util::ioctl_iowr_nr!(PAGEMAP_SCAN, b'f'.into(), 16, Scan);

pub(crate) const PAGE: u64 = 4096;

/// Linux's `pm_scan_arg`.
#[repr(C)]
#[derive(Default)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// The guest-physical ranges, in order, that this process has pages of its own for.
pub(crate) fn written(memory: &GuestMemoryMmap, page_map: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    for region in memory.iter() {
        let (host, guest) = (region.as_ptr().addr() as u64, region.start_addr().0);
        let addresses = host..host + region.len();
        let found = match scan(page_map, addresses.clone()) {
            // Linux before 6.7.
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => read(page_map, addresses),
            found => found,
        };
        ranges.extend(found?.iter().map(|it| it.start - host + guest..it.end - host + guest));
    }
    Ok(ranges)
}

/// It skips what has no page tables, so its time does not grow with the guest's size.
fn scan(page_map: &File, mut addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const FILE: u64 = 1 << 2;
    const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
    // Each is a start, an end and the categories that were asked for.
    let (mut ranges, mut found) = (Vec::new(), [[0_u64; 3]; 256]);
    while !addresses.is_empty() {
        let mut scan = Scan {
            size: size_of::<Scan>() as u64,
            start: addresses.start,
            end: addresses.end,
            vec: found.as_mut_ptr().expose_provenance() as u64,
            vec_len: found.len() as u64,
            category_inverted: FILE,
            category_mask: FILE,
            category_anyof_mask: PRESENT_OR_SWAPPED,
            ..Scan::default()
        };
        // SAFETY: the kernel writes to `scan`, and to at most `vec_len` entries of `found`.
        let count = unsafe { ioctl_with_mut_ref(page_map, PAGEMAP_SCAN(), &mut scan) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        ranges.extend(found[..count].iter().map(|[start, end, _]| *start..*end));
        addresses.start = scan.walk_end.max(ranges.last().map_or(0, |last| last.end));
    }
    Ok(ranges)
}

fn read(page_map: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const FILE: u64 = 1 << 61;
    const PRESENT_OR_SWAPPED: u64 = 1 << 63 | 1 << 62;
    const BATCH: u64 = 1 << 14;
    let (mut ranges, mut entries) = (Vec::<Range<u64>>::new(), Vec::new());
    for first in addresses.clone().step_by((BATCH * PAGE) as usize) {
        entries.resize(((addresses.end - first) / PAGE).min(BATCH) as usize, [0; 8]);
        page_map.read_exact_at(entries.as_flattened_mut(), first / PAGE * 8)?;
        for (address, entry) in (first..).step_by(PAGE as usize).zip(&entries) {
            let entry = u64::from_ne_bytes(*entry);
            match ranges.last_mut() {
                _ if entry & PRESENT_OR_SWAPPED == 0 || entry & FILE != 0 => {}
                Some(last) if last.end == address => last.end += PAGE,
                _ => ranges.push(address..address + PAGE),
            }
        }
    }
    Ok(ranges)
}

/// The guest's address, the host's and the length of each run of pages that the guest has.
fn runs(memory: &GuestMemoryMmap, pages: &[u32]) -> impl Iterator<Item = (u64, *mut u8, usize)> {
    pages.chunk_by(|page, next| page.checked_add(1) == Some(*next)).filter_map(|run| {
        let (address, length) = (u64::from(run[0]) * PAGE, run.len() * PAGE as usize);
        let slice = memory.get_slice(GuestAddress(address), length).ok()?;
        Some((address, slice.ptr_guard_mut().as_ptr(), length))
    })
}

pub(crate) fn copy(memory: &GuestMemoryMmap, pages: &[u32]) {
    for (_, address, length) in runs(memory, pages) {
        // SAFETY: the range is inside the mapping, and this advice changes no byte of it.
        // Linux before 5.14 refuses it, and the guest then takes its faults as usual.
        unsafe { libc::madvise(address.cast(), length, libc::MADV_POPULATE_WRITE) };
    }
}

/// Enters the pages in KVM's tables. Those that have been copied become writable there.
pub(crate) fn map(memory: &GuestMemoryMmap, vcpu: &VcpuFd, pages: &[u32]) {
    for (gpa, _, length) in runs(memory, pages) {
        let mut range = kvm_pre_fault_memory { gpa, size: length as u64, ..Default::default() };
        // SAFETY: the kernel reads and updates only this structure. For a page that it leaves out,
        // the guest takes its fault as usual.
        unsafe { ioctl_with_mut_ref(vcpu, KVM_PRE_FAULT_MEMORY(), &mut range) };
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, FileOffset, GuestRegionMmap, MmapRegion};

    use super::*;

    #[test]
    fn written_pages_are_found_by_either_way_and_pages_that_were_read_are_not() {
        let (file, size, start) = (tempfile::tempfile().unwrap(), 128 << 20, 4 << 30);
        file.set_len(size).unwrap();
        let (file, access) = (FileOffset::new(file, 0), libc::PROT_READ | libc::PROT_WRITE);
        let mapping =
            MmapRegion::build(Some(file), size as usize, access, libc::MAP_PRIVATE).unwrap();
        let host = mapping.as_ptr().addr() as u64;
        let region = GuestRegionMmap::new(mapping, GuestAddress(start)).unwrap();
        let memory = GuestMemoryMmap::<()>::from_regions(vec![region]).unwrap();
        let offsets = Vec::from_iter((0..size).step_by(31 * PAGE as usize));
        for offset in &offsets {
            memory.write_obj(1_u8, GuestAddress(start + offset)).unwrap();
            memory.read_obj::<u8>(GuestAddress(start + offset + PAGE)).unwrap_or_default();
        }
        let pages = |from| Vec::from_iter(offsets.iter().map(|it| from + it..from + it + PAGE));
        let page_map = File::open("/proc/self/pagemap").unwrap();
        assert_eq!(written(&memory, &page_map).unwrap(), pages(start));
        assert_eq!(read(&page_map, host..host + size).unwrap(), pages(host));
    }
}
