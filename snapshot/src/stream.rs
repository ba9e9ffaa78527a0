//! A snapshot as a stream of records, for a sender that can open no file and is not trusted.
//!
//! A record is a kind, an offset, a length and that many bytes. The machine's state comes last.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use vm_memory::GuestMemoryMmap;

use crate::memory::{self, CHUNK, Checksum};
use crate::state::{self, State};
use crate::{DISK_FILE, Error, Extent, MEMORY_FILE, create_read_only, failed, invalid, publish};

const MEMORY: u8 = 0;
const DISK: u8 = 1;
const MACHINE: u8 = 2;

/// Writes what [`receive`] reads. The disk's extents must be in order, and at most 1 MiB each.
pub fn send(
    mut out: impl Write,
    machine: &[u8],
    memory: &GuestMemoryMmap,
    mut disk: impl Iterator<Item = io::Result<Extent>>,
) -> io::Result<()> {
    let mut record = |kind: u8, bytes: &[u8], offset: u64| {
        let length = (bytes.len() as u64).to_le_bytes();
        out.write_all(&[&[kind][..], &offset.to_le_bytes(), &length].concat())?;
        out.write_all(bytes)
    };
    memory::for_each_run(memory, |pages, offset| record(MEMORY, pages, offset))?;
    disk.try_for_each(|extent| extent.and_then(|(offset, bytes)| record(DISK, &bytes, offset)))?;
    record(MACHINE, machine, 0)?;
    out.flush()
}

/// Makes a snapshot in `dir` of what [`send`] wrote. No file grows past the size given here.
///
/// If writing the files fails, the stream is still read to its end.
pub fn receive(
    mut input: impl Read,
    dir: &Path,
    memory_size: u64,
    disk_size: Option<u64>,
) -> Result<(), Error> {
    let mut files = create(dir, memory_size, disk_size);
    let (sizes, mut ends) = ([memory_size, disk_size.unwrap_or(0)], [0; 2]);
    let (mut checksum, mut bytes) = (Checksum::default(), Vec::new());
    loop {
        let (kind, offset, length) = header(&mut input).map_err(failed("receive", dir))?;
        let index = usize::from(kind);
        let is_in_order = match kind {
            MEMORY | DISK => {
                (1..=CHUNK as u64).contains(&length)
                    && offset >= ends[index]
                    && offset.checked_add(length).is_some_and(|end| end <= sizes[index])
            }
            _ => kind == MACHINE && length < state::MAX_SIZE,
        };
        if !is_in_order {
            return Err(invalid(dir, "a record is out of place".into()));
        }
        bytes.resize(length as usize, 0);
        input.read_exact(&mut bytes).map_err(failed("receive", dir))?;
        match kind {
            MACHINE => break,
            MEMORY => checksum.add(&bytes, offset),
            _ => {}
        }
        ends[index] = offset + length;
        files = files.and_then(|files| files[index].write_all_at(&bytes, offset).map(|()| files));
    }
    let memory_checksum = checksum.finish(memory_size);
    files
        .and_then(|files| memory::flush_and_stamp(&files[0], memory_checksum))
        .map_err(failed("write a snapshot in", dir))?;
    publish(dir, &State { memory_size, memory_checksum, machine: bytes })
}

fn create(dir: &Path, memory_size: u64, disk_size: Option<u64>) -> io::Result<Vec<File>> {
    fs::create_dir_all(dir)?;
    let create = |(name, size)| {
        create_read_only(&dir.join(name)).and_then(|file| file.set_len(size).map(|()| file))
    };
    let disk = disk_size.map(|size| (DISK_FILE, size));
    [(MEMORY_FILE, memory_size)].into_iter().chain(disk).map(create).collect()
}

fn header(input: &mut impl Read) -> io::Result<(u8, u64, u64)> {
    let (mut kind, mut numbers) = ([0], [[0; 8]; 2]);
    input.read_exact(&mut kind)?;
    input.read_exact(numbers.as_flattened_mut())?;
    let [offset, length] = numbers.map(u64::from_le_bytes);
    Ok((kind[0], offset, length))
}
