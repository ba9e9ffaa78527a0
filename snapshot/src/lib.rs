//! Snapshot files: a checksummed state file, a sparse memory file and an optional disk, in a
//! directory.
//!
//! The machine state is an opaque payload here. `docs/snapshot-format.md` gives the layout.
//!
//! This crate is a part of oncevm. What `oncevm-executor` or `oncevm-vmm` does not export may
//! change in any release.

mod changes;
mod memory;
mod ram;
mod stamped;
mod state;
mod stream;

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use vm_memory::GuestMemoryMmap;

use crate::memory::Checksum;
pub use crate::ram::{end_of_ram, ram_ranges};
use crate::stamped::{StampedFile, flush_and_stamp};
use crate::state::State;
pub use crate::stream::{Origin, receive, send};

const STATE_FILE: &str = "state";
const MEMORY_FILE: &str = "memory";
const CHANGES_FILE: &str = "changes";
const DISK_FILE: &str = "disk";

/// Bytes of a disk, and their offset. What no extent covers is zero.
pub type Extent = (u64, Vec<u8>);

/// Why a snapshot could not be written or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused an operation.
    #[error("cannot {operation} {path}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        operation: &'static str,
        /// The file.
        path: PathBuf,
        /// The underlying error.
        #[source]
        cause: io::Error,
    },
    /// A file is truncated, corrupt, or of another format version.
    #[error("snapshot file {path} is unusable: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
}

fn failed(operation: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { operation, path: path.to_owned(), cause }
}

fn invalid(path: &Path, reason: String) -> Error {
    Error::Invalid { path: path.to_owned(), reason }
}

/// Writes a snapshot into `dir`, which must not hold one: a mapped file is never rewritten.
///
/// `memory` must not change during the call. `disk` is a size, and extents in order. The state file
/// appears last and by rename, so an interrupted write leaves nothing that opens.
pub fn write(
    dir: &Path,
    machine: &[u8],
    memory: &GuestMemoryMmap,
    disk: Option<(u64, &mut dyn Iterator<Item = io::Result<Extent>>)>,
) -> Result<(), Error> {
    fs::create_dir_all(dir).map_err(failed("create", dir))?;
    let mut state = State { machine: machine.to_vec(), ..State::default() };
    let path = dir.join(MEMORY_FILE);
    let written = create_read_only(&path).and_then(|file| {
        (state.memory_size, state.memory_checksum) = memory::write(&file, memory)?;
        flush_and_stamp(&file, state.memory_checksum)
    });
    written.map_err(failed("write", &path))?;
    if let Some((size, extents)) = disk {
        let path = dir.join(DISK_FILE);
        state.disk_checksum = write_disk(&path, size, extents).map_err(failed("write", &path))?;
    }
    publish(dir, &state)
}

/// Returns its checksum.
fn write_disk(
    path: &Path,
    size: u64,
    extents: impl Iterator<Item = io::Result<Extent>>,
) -> io::Result<u32> {
    let (file, mut checksum) = (create_read_only(path)?, Checksum::default());
    file.set_len(size)?;
    for extent in extents {
        let (offset, bytes) = extent?;
        checksum.add(&bytes, offset);
        file.write_all_at(&bytes, offset)?;
    }
    let checksum = checksum.finish(size);
    flush_and_stamp(&file, checksum).map(|()| checksum)
}

fn publish(dir: &Path, state: &State) -> Result<(), Error> {
    let draft = dir.join("state.draft");
    create_read_only(&draft)
        .and_then(|mut file| file.write_all(&state.encode()).and_then(|()| file.sync_all()))
        .map_err(failed("write", &draft))?;
    fs::rename(&draft, dir.join(STATE_FILE))
        .and_then(|()| File::open(dir)?.sync_all())
        .map_err(failed("publish a snapshot in", dir))
}

fn create_read_only(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o400).open(path)
}

/// An open, checked snapshot. It stays usable after its files are removed or replaced.
#[derive(Debug)]
pub struct Snapshot {
    state: State,
    memory: StampedFile,
    changes: Option<StampedFile>,
}

impl Snapshot {
    /// Opens the snapshot in `dir`.
    ///
    /// The state's checksum and the lengths of the memory's files are always checked. Their
    /// checksums are checked if they were written to or replaced; [`Self::verify`] does it anyway.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let path = dir.join(STATE_FILE);
        let mut bytes = Vec::with_capacity(16 << 10);
        File::open(&path)
            .and_then(|file| file.take(state::MAX_SIZE).read_to_end(&mut bytes))
            .map_err(failed("read", &path))?;
        let state = State::decode(&bytes).map_err(|reason| invalid(&path, reason))?;
        let memory =
            StampedFile::open(dir.join(MEMORY_FILE), state.memory_size, state.memory_checksum)?;
        let length = changes::total_length(&state.changes);
        let open = || StampedFile::open(dir.join(CHANGES_FILE), length, state.changes_checksum);
        let changes = (length > 0).then(open).transpose()?;
        Ok(Self { state, memory, changes })
    }

    /// Reads all of the memory and compares it with its checksums.
    pub fn verify(&self) -> Result<(), Error> {
        self.memory.verify()?;
        self.changes.iter().try_for_each(StampedFile::verify)
    }

    /// The payload that [`write()`] was given.
    pub fn machine(&self) -> &[u8] {
        &self.state.machine
    }

    /// What [`send`] needs to save only the changes of a clone.
    pub fn origin(&self) -> Origin {
        Origin { memory_checksum: self.state.memory_checksum, changes: self.state.changes.clone() }
    }

    /// Its directory, if that now has another memory file.
    pub fn replaced_in(&self) -> Option<&Path> {
        let (named, opened) =
            (self.memory.path.metadata().ok()?, self.memory.file.metadata().ok()?);
        self.memory.path.parent().filter(|_| named.ino() != opened.ino())
    }

    /// Opens its disk of `size` bytes, with the checks that the memory gets.
    pub fn open_disk(&self, size: u64) -> Result<File, Error> {
        let path = self.memory.path.with_file_name(DISK_FILE);
        Ok(StampedFile::open(path, size, self.state.disk_checksum)?.file)
    }

    /// Fails if the memory's files have changed. Touching a page past the end of a file is SIGBUS,
    /// so call it again before using a mapping that was made earlier.
    pub fn check(&self) -> Result<(), Error> {
        self.memory.check()?;
        self.changes.iter().try_for_each(|changes| changes.check().map(drop))
    }

    /// Maps the memory privately: clean pages are shared, and writes never reach the files.
    pub fn map(&self) -> Result<GuestMemoryMmap, Error> {
        self.check()?;
        let mut memory = memory::map_private(&self.memory.file, self.state.memory_size)
            .map_err(failed("map", &self.memory.path))?;
        if let Some(changes) = &self.changes {
            changes::map_over(&mut memory, &changes.file, &self.state.changes)
                .map_err(failed("map", &changes.path))?;
        }
        Ok(memory)
    }
}
