//! A snapshot as a stream of records, for a sender that can open no file and is not trusted.
//!
//! A record is a kind, an offset, a length and that many bytes. The machine's state comes last.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use vm_memory::GuestMemoryMmap;

use crate::memory::{self, CHUNK, Checksum};
use crate::stamped::{flush_and_stamp, stamp};
use crate::state::{self, State};
use crate::{
    CHANGES_FILE, DISK_FILE, Error, Extent, MEMORY_FILE, STATE_FILE, Snapshot, changes,
    create_read_only, failed, invalid, publish,
};

const MEMORY: u8 = 0;
const DISK: u8 = 1;
const MACHINE: u8 = 2;
/// The first record from a clone. It has the checksum of the clone's memory file for an offset, and
/// the ranges that differ from that file. The records of memory are then those of the changes' file.
const CHANGES: u8 = 3;

/// What a clone's memory was mapped from.
#[derive(Clone, Debug)]
pub struct Origin {
    pub(crate) memory_checksum: u32,
    pub(crate) changes: Vec<Range<u64>>,
}

/// Writes what [`receive`] reads. Only the `written` ranges of memory differ from its `origin`, or
/// from zeros if it has none. The disk's extents must be in order, and at most 1 MiB each.
pub fn send(
    mut out: impl Write,
    machine: &[u8],
    (memory, origin, mut written): (&GuestMemoryMmap, Option<&Origin>, Vec<Range<u64>>),
    disk: impl Iterator<Item = io::Result<Extent>>,
) -> io::Result<()> {
    let mut record = |kind: u8, bytes: &[u8], offset: u64| {
        let length = (bytes.len() as u64).to_le_bytes();
        out.write_all(&[&[kind][..], &offset.to_le_bytes(), &length].concat())?;
        out.write_all(bytes)
    };
    if let Some(origin) = origin {
        written.extend(origin.changes.iter().cloned());
        written = changes::join(written, memory::end_of(memory));
        record(CHANGES, &changes::encode(&written), origin.memory_checksum.into())?;
    }
    memory::for_each_run(memory, &written, |packed, pages, address| {
        record(MEMORY, pages, if origin.is_some() { packed } else { address })
    })?;
    for extent in disk {
        let (offset, bytes) = extent?;
        memory::visit_non_zero(&bytes, offset, |bytes, offset| record(DISK, bytes, offset))?;
    }
    record(MACHINE, machine, 0)?;
    out.flush()
}

/// Makes a snapshot in `dir` of what [`send`] wrote. No file grows past the size given here.
///
/// That of a clone shares the memory file of its `origin`, and is not flushed to the disk. If
/// writing the files fails, the stream is still read to its end.
pub fn receive(
    mut input: impl Read,
    dir: &Path,
    origin: Option<&Snapshot>,
    memory_size: u64,
    disk_size: Option<u64>,
) -> Result<(), Error> {
    let out_of_place = || invalid(dir, "a record is out of place".into());
    let (mut state, mut bytes) = (State { memory_size, ..State::default() }, Vec::new());
    let (mut first_file, mut is_same_origin) = ((MEMORY_FILE, memory_size), true);
    if let Some(origin) = origin {
        let (kind, checksum, length) = header(&mut input).map_err(failed("receive", dir))?;
        if kind != CHANGES || length > CHUNK as u64 {
            return Err(out_of_place());
        }
        bytes.resize(length as usize, 0);
        input.read_exact(&mut bytes).map_err(failed("receive", dir))?;
        state.changes = changes::decode(&bytes, memory_size).ok_or_else(out_of_place)?;
        state.memory_checksum = origin.state.memory_checksum;
        is_same_origin = checksum == u64::from(state.memory_checksum);
        first_file = (CHANGES_FILE, changes::total_length(&state.changes));
    }
    let mut files = create(dir, first_file, disk_size);
    let (sizes, mut ends) = ([first_file.1, disk_size.unwrap_or(0)], [0; 2]);
    let mut checksums = [Checksum::default(), Checksum::default()];
    loop {
        let (kind, offset, length) = header(&mut input).map_err(failed("receive", dir))?;
        let index = usize::from(kind);
        let is_in_order = match kind {
            MEMORY | DISK => {
                (1..=CHUNK as u64).contains(&length)
                    && offset >= ends[index]
                    && offset.checked_add(length).is_some_and(|end| end <= sizes[index])
            }
            _ => kind == MACHINE && length < state::MAX_SIZE / 2,
        };
        if !is_in_order {
            return Err(out_of_place());
        }
        bytes.resize(length as usize, 0);
        input.read_exact(&mut bytes).map_err(failed("receive", dir))?;
        if kind == MACHINE {
            break;
        }
        checksums[index].add(&bytes, offset);
        ends[index] = offset + length;
        files = files.and_then(|files| files[index].write_all_at(&bytes, offset).map(|()| files));
    }
    let [first, disk] = checksums;
    let checksums = [first.finish(sizes[0]), disk.finish(sizes[1])];
    (state.machine, state.disk_checksum) = (bytes, checksums[1]);
    let cannot_write = || failed("write a snapshot in", dir);
    let files = files.map_err(cannot_write())?;
    let mut files = files.iter().zip(checksums);
    let Some(origin) = origin else {
        files.try_for_each(|(file, sum)| flush_and_stamp(file, sum)).map_err(cannot_write())?;
        return publish(dir, &State { memory_checksum: checksums[0], ..state });
    };
    if !is_same_origin {
        return Err(invalid(dir, "the VM was restored from another snapshot".into()));
    }
    state.changes_checksum = checksums[0];
    files
        .try_for_each(|(file, checksum)| file.set_modified(stamp(checksum)))
        .and_then(|()| origin.memory.link(&dir.join(MEMORY_FILE)))
        .and_then(|()| create_read_only(&dir.join(STATE_FILE))?.write_all(&state.encode()))
        .map_err(cannot_write())
}

fn create(dir: &Path, first: (&str, u64), disk_size: Option<u64>) -> io::Result<Vec<File>> {
    fs::create_dir_all(dir)?;
    let create = |(name, size)| {
        create_read_only(&dir.join(name)).and_then(|file| file.set_len(size).map(|()| file))
    };
    let disk = disk_size.map(|size| (DISK_FILE, size));
    [first].into_iter().chain(disk).map(create).collect()
}

fn header(input: &mut impl Read) -> io::Result<(u8, u64, u64)> {
    let (mut kind, mut numbers) = ([0], [[0; 8]; 2]);
    input.read_exact(&mut kind)?;
    input.read_exact(numbers.as_flattened_mut())?;
    let [offset, length] = numbers.map(u64::from_le_bytes);
    Ok((kind[0], offset, length))
}
