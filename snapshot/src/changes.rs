//! The pages in which a snapshot differs from the one whose memory file it shares. They lie end to
//! end in a file of their own, and a clone maps each range over that memory.

// Replacing a part of a mapping has no safe wrapper.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::ram::{PAGE, is_ram};

/// A process may have 65,530 mappings, and each range adds two.
pub(crate) const MAX_RANGES: usize = 4096;
/// Saving this much that has not changed costs less than mapping one more range.
const SMALL_GAP: u64 = 4 * PAGE as u64;

/// Sorts ranges of the RAM that ends at `end`, and joins neighbours until there are few enough.
pub(crate) fn join(mut ranges: Vec<Range<u64>>, end: u64) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    let mut gap = SMALL_GAP;
    loop {
        ranges.dedup_by(|next, last| {
            let joined = last.start..last.end.max(next.end);
            let is_near = next.start <= last.end + gap && is_ram(&joined, end);
            if is_near {
                *last = joined;
            }
            is_near
        });
        if ranges.len() <= MAX_RANGES {
            return ranges;
        }
        gap *= 2;
    }
}

pub(crate) fn encode(ranges: &[Range<u64>]) -> Vec<u8> {
    ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u64::to_le_bytes).collect()
}

/// `None` unless they are whole pages of the RAM that ends at `end`, in order.
pub(crate) fn decode(bytes: &[u8], end: u64) -> Option<Vec<Range<u64>>> {
    let (numbers, []) = bytes.as_chunks::<8>() else { return None };
    let (pairs, []) = numbers.as_chunks::<2>() else { return None };
    let to_range =
        |[start, end]: &[[u8; 8]; 2]| u64::from_le_bytes(*start)..u64::from_le_bytes(*end);
    let ranges = Vec::from_iter(pairs.iter().map(to_range));
    let is_valid = |it: &Range<u64>| {
        !it.is_empty() && (it.start | it.end).is_multiple_of(PAGE as u64) && is_ram(it, end)
    };
    let is_sorted = ranges.is_sorted_by(|first, second| first.end <= second.start);
    (ranges.len() <= MAX_RANGES && is_sorted && ranges.iter().all(is_valid)).then_some(ranges)
}

pub(crate) fn total_length(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// Nothing may have used `memory` yet.
pub(crate) fn map_over(
    memory: &mut GuestMemoryMmap,
    file: &File,
    ranges: &[Range<u64>],
) -> io::Result<()> {
    let mut offset = 0;
    for range in ranges {
        let length = (range.end - range.start) as usize;
        let part = memory.get_slice(GuestAddress(range.start), length).map_err(io::Error::other)?;
        let (address, access) = (part.ptr_guard_mut().as_ptr(), libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the part lies inside a mapping that `memory` owns and will unmap, and nothing
        // refers to its bytes.
        let mapped =
            unsafe { libc::mmap(address.cast(), length, access, flags, file.as_raw_fd(), offset) };
        if mapped == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        offset += length as i64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_pages_are_joined_but_not_across_the_devices() {
        let (end, page) = (5 << 30, PAGE as u64);
        let scattered = (0..20_000).map(|n| n * 9 * page..(n * 9 + 1) * page);
        let edges = [4 << 30..(4 << 30) + page, (3 << 30) - page..3 << 30];
        let given = Vec::from_iter(edges.into_iter().chain(scattered));
        let joined = join(given.clone(), end);
        assert_eq!(decode(&encode(&joined), end).as_ref(), Some(&joined));
        assert!(
            given.iter().all(|it| joined.iter().any(|to| to.start <= it.start && it.end <= to.end))
        );
    }

    #[test]
    fn ranges_outside_the_ram_out_of_order_or_in_part_of_a_page_are_refused() {
        let (end, page) = (5 << 30, PAGE as u64);
        for ranges in [
            [0..page, 0..page],
            [0..page, page..page],
            [0..page, page..page + 1],
            [0..page, 3 << 30..(3 << 30) + page],
            [0..page, end..end + page],
        ] {
            assert_eq!(decode(&encode(&ranges), end), None, "{ranges:?}");
        }
        assert_eq!(decode(&[0; 8], end), None);
    }
}
