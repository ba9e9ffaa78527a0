//! The memory file: guest RAM from address zero, with a hole for every page of zeros.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use vm_memory::{
    Address, Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap,
    MmapRegion,
};

const PAGE: usize = 4096;
pub(crate) const CHUNK: usize = 256 * PAGE;

/// The modification time that a finished file is given. Any later write replaces it.
///
/// It carries 30 bits of the checksum, so another snapshot's file does not pass as untouched.
/// With more it could lie in the future.
fn stamp(checksum: u32) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1 + u64::from(checksum >> 2))
}

pub(crate) fn is_untouched(metadata: &Metadata, checksum: u32) -> bool {
    metadata.modified().is_ok_and(|time| time == stamp(checksum))
}

/// Returns the size and the checksum.
pub(crate) fn write(file: &File, memory: &GuestMemoryMmap) -> io::Result<(u64, u32)> {
    let size = size_of(memory);
    file.set_len(size)?;
    let mut checksum = Checksum::default();
    for_each_run(memory, |pages, offset| {
        checksum.add(pages, offset);
        file.write_all_at(pages, offset)
    })?;
    let checksum = checksum.finish(size);
    flush_and_stamp(file, checksum).map(|()| (size, checksum))
}

pub(crate) fn flush_and_stamp(file: &File, checksum: u32) -> io::Result<()> {
    // Sync first, because some file systems update the mtime on writeback.
    file.sync_all()?;
    file.set_modified(stamp(checksum))
}

pub(crate) fn checksum(file: &File, size: u64) -> io::Result<u32> {
    let mut checksum = Checksum::default();
    let add = |pages: &[u8], offset| {
        checksum.add(pages, offset);
        Ok(())
    };
    scan(size, |chunk, offset| file.read_exact_at(chunk, offset), add)?;
    Ok(checksum.finish(size))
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

fn size_of(memory: &GuestMemoryMmap) -> u64 {
    memory.last_addr().raw_value() + 1
}

/// Calls `visit` with each run of non-zero pages and its offset.
pub(crate) fn for_each_run(
    memory: &GuestMemoryMmap,
    visit: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let read = |chunk: &mut [u8], offset| memory.read_slice(chunk, GuestAddress(offset));
    scan(size_of(memory), |chunk, offset| read(chunk, offset).map_err(io::Error::other), visit)
}

fn scan(
    size: u64,
    read: impl Fn(&mut [u8], u64) -> io::Result<()>,
    mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    for offset in (0..size).step_by(CHUNK) {
        let chunk = &mut buffer[..(size - offset).min(CHUNK as u64) as usize];
        read(chunk, offset)?;
        let zero: Vec<bool> = chunk.chunks(PAGE).map(|page| page == [0; PAGE]).collect();
        let mut start = 0;
        for run in zero.chunk_by(bool::eq) {
            let end = (start + run.len() * PAGE).min(chunk.len());
            if !run[0] {
                visit(&chunk[start..end], offset + start as u64)?;
            }
            start = end;
        }
    }
    Ok(())
}

pub(crate) fn map_private(file: &File, size: u64) -> io::Result<GuestMemoryMmap> {
    // vm-memory's own `from_file` maps shared, which would let a clone write into the snapshot.
    let mapping = MmapRegion::build(
        Some(FileOffset::new(file.try_clone()?, 0)),
        usize::try_from(size).map_err(io::Error::other)?,
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_NORESERVE,
    )
    .map_err(io::Error::other)?;
    let region =
        GuestRegionMmap::new(mapping, GuestAddress(0)).ok_or(io::ErrorKind::InvalidData)?;
    GuestMemoryMmap::from_regions(vec![region]).map_err(io::Error::other)
}
