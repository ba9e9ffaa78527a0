//! Finds the pages that a clone has written, and prefaults such pages.

// `madvise` has no safe wrapper in our dependencies.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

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

pub(crate) fn copy(memory: &GuestMemoryMmap, pages: &[u32]) {
    let (start, count) = mapping(memory);
    for run in pages.chunk_by(|page, next| page.checked_add(1) == Some(*next)) {
        let first = run[0] as usize;
        if first + run.len() <= count {
            let (address, length) = (start.wrapping_add(first * PAGE).cast(), run.len() * PAGE);
            // SAFETY: the range is inside the mapping, and this advice changes no byte of it.
            // Linux before 5.14 refuses it, and the guest then takes its faults as usual.
            unsafe { libc::madvise(address, length, libc::MADV_POPULATE_WRITE) };
        }
    }
}
