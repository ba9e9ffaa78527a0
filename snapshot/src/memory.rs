//! The memory file: guest RAM by its address, with a hole for every page of zeros.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::{
    Address, Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap,
    MmapRegion,
};

use crate::ram::{PAGE, ram_ranges};

pub(crate) const CHUNK: usize = 256 * PAGE;

/// Returns the size and the checksum.
pub(crate) fn write(file: &File, memory: &GuestMemoryMmap) -> io::Result<(u64, u32)> {
    let size = end_of(memory);
    file.set_len(size)?;
    let mut checksum = Checksum::default();
    for_each_run(memory, &Vec::from_iter(ram_ranges(size)), |_, pages, offset| {
        checksum.add(pages, offset);
        file.write_all_at(pages, offset)
    })?;
    Ok((size, checksum.finish(size)))
}

/// Checksums a sparse file from its non-zero ranges, which are added in order.
#[derive(Default)]
pub(crate) struct Checksum {
    hasher: crc32fast::Hasher,
    length: u64,
}

impl Checksum {
    pub(crate) fn add(&mut self, bytes: &[u8], offset: u64) {
        static ZEROS: [u8; 16 * PAGE] = [0; _];
        let gap = offset - self.length;
        self.hasher.update(&ZEROS[..gap as usize % ZEROS.len()]);
        // A long gap is added as runs that double in length.
        let (mut count, mut run) = (gap / ZEROS.len() as u64, crc32fast::Hasher::new());
        if count > 0 {
            run.update(&ZEROS);
        }
        while count > 0 {
            if count % 2 == 1 {
                self.hasher.combine(&run);
            }
            run.combine(&run.clone());
            count /= 2;
        }
        self.hasher.update(bytes);
        self.length = offset + bytes.len() as u64;
    }

    pub(crate) fn finish(mut self, size: u64) -> u32 {
        self.add(&[], size);
        self.hasher.finalize()
    }
}

pub(crate) fn end_of(memory: &GuestMemoryMmap) -> u64 {
    memory.last_addr().raw_value() + 1
}

/// Calls `visit` with each run of non-zero pages in `ranges`: its offset if the ranges were laid end
/// to end, its bytes, and its address.
pub(crate) fn for_each_run(
    memory: &GuestMemoryMmap,
    ranges: &[Range<u64>],
    mut visit: impl FnMut(u64, &[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let read =
        |chunk: &mut [u8], at| memory.read_slice(chunk, GuestAddress(at)).map_err(io::Error::other);
    let (mut before, mut buffer) = (0, Vec::new());
    for range in ranges {
        let visit = |pages: &[u8], at| visit(before + at - range.start, pages, at);
        for_each_run_of(range.clone(), &mut buffer, read, visit)?;
        before += range.end - range.start;
    }
    Ok(())
}

/// Calls `visit` with each run of non-zero pages that `read` gives for `range`, and its offset.
pub(crate) fn for_each_run_of(
    range: Range<u64>,
    buffer: &mut Vec<u8>,
    read: impl Fn(&mut [u8], u64) -> io::Result<()>,
    mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    for offset in range.clone().step_by(CHUNK) {
        let length = (range.end - offset).min(CHUNK as u64) as usize;
        buffer.resize(buffer.len().max(length), 0);
        read(&mut buffer[..length], offset)?;
        visit_non_zero(&buffer[..length], offset, &mut visit)?;
    }
    Ok(())
}

pub(crate) fn visit_non_zero(
    bytes: &[u8],
    offset: u64,
    mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let zero: Vec<bool> = bytes.chunks(PAGE).map(|page| page == [0; PAGE]).collect();
    let mut start = 0;
    for run in zero.chunk_by(bool::eq) {
        let end = (start + run.len() * PAGE).min(bytes.len());
        if !run[0] {
            visit(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

pub(crate) fn map_private(file: &File, size: u64) -> io::Result<GuestMemoryMmap> {
    let map = |range: Range<u64>| {
        // vm-memory's own `from_file` maps shared, which would let a clone write into the snapshot.
        let mapping = MmapRegion::build(
            Some(FileOffset::new(file.try_clone()?, range.start)),
            usize::try_from(range.end - range.start).map_err(io::Error::other)?,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_NORESERVE,
        )
        .map_err(io::Error::other)?;
        GuestRegionMmap::new(mapping, GuestAddress(range.start))
            .ok_or(io::Error::from(io::ErrorKind::InvalidData))
    };
    let regions = ram_ranges(size).map(map).collect::<io::Result<_>>()?;
    GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)
}
