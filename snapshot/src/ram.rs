//! Where a guest's RAM is. A memory file has each byte at its guest-physical address.

use std::ops::Range;

pub(crate) const PAGE: usize = 4096;
/// The addresses of devices. RAM that does not fit below them continues above.
const GAP: Range<u64> = 3 << 30..4 << 30;

/// The address after the last of `bytes` of RAM, which is the length of their memory file.
pub fn end_of_ram(bytes: u64) -> u64 {
    if bytes > GAP.start { bytes + (GAP.end - GAP.start) } else { bytes }
}

/// The one or two ranges of the RAM that ends at `end`.
pub fn ram_ranges(end: u64) -> impl Iterator<Item = Range<u64>> {
    [0..end.min(GAP.start), GAP.end..end].into_iter().filter(|range| !range.is_empty())
}

pub(crate) fn is_ram(range: &Range<u64>, end: u64) -> bool {
    ram_ranges(end).any(|ram| ram.start <= range.start && range.end <= ram.end)
}
