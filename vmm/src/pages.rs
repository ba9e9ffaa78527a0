//! Finds the pages that a VM has used.

// This ioctl has no safe wrapper in our dependencies.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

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

/// Which of a guest's pages to look for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Those of which this process has a copy of its own.
    Written,
    /// Those, and the snapshot's pages that it has mapped.
    Mapped,
}

/// Returns guest-physical ranges, in order.
pub(crate) fn find(
    kind: Kind,
    memory: &GuestMemoryMmap,
    page_map: &File,
) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    for region in memory.iter() {
        let (host, guest) = (region.as_ptr().addr() as u64, region.start_addr().0);
        let addresses = host..host + region.len();
        let found = match scan(kind, page_map, addresses.clone()) {
            // Linux before 6.7.
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {
                read(kind, page_map, addresses)
            }
            found => found,
        };
        ranges.extend(found?.iter().map(|it| it.start - host + guest..it.end - host + guest));
    }
    Ok(ranges)
}

/// It skips what has no page tables, so its time does not grow with the guest's size.
fn scan(kind: Kind, page_map: &File, mut addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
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
            category_mask: if kind == Kind::Written { FILE } else { 0 },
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

fn read(kind: Kind, page_map: &File, addresses: Range<u64>) -> io::Result<Vec<Range<u64>>> {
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
                _ if entry & PRESENT_OR_SWAPPED == 0 => {}
                _ if entry & FILE != 0 && kind == Kind::Written => {}
                Some(last) if last.end == address => last.end += PAGE,
                _ => ranges.push(address..address + PAGE),
            }
        }
    }
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, FileOffset, GuestAddress, GuestRegionMmap, MmapRegion};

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
        assert_eq!(find(Kind::Written, &memory, &page_map).unwrap(), pages(start));
        assert_eq!(read(Kind::Written, &page_map, host..host + size).unwrap(), pages(host));
    }
}
