//! Snapshot files: a checksummed state file, a sparse memory file and an optional disk, in a
//! directory.
//!
//! The machine state is an opaque payload here. `docs/snapshot-format.md` gives the layout.
//!
//! This crate is a part of oncevm. What `oncevm-executor` or `oncevm-vmm` does not export may
//! change in any release.

mod memory;
mod state;
mod stream;

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use vm_memory::GuestMemoryMmap;

use crate::state::State;
pub use crate::stream::{receive, send};

const STATE_FILE: &str = "state";
const MEMORY_FILE: &str = "memory";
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
/// `memory` is one region at address zero, and must not change during the call. The state file
/// appears last and by rename, so an interrupted write leaves nothing that opens.
pub fn write(dir: &Path, machine: &[u8], memory: &GuestMemoryMmap) -> Result<(), Error> {
    fs::create_dir_all(dir).map_err(failed("create", dir))?;

    let path = dir.join(MEMORY_FILE);
    let (memory_size, memory_checksum) = create_read_only(&path)
        .and_then(|file| memory::write(&file, memory))
        .map_err(failed("write", &path))?;
    publish(dir, &State { memory_size, memory_checksum, machine: machine.to_vec() })
}

/// Gives the snapshot that is about to be written into `dir` a disk of `size` bytes.
pub fn write_disk(
    dir: &Path,
    size: u64,
    mut extents: impl Iterator<Item = io::Result<Extent>>,
) -> Result<(), Error> {
    fs::create_dir_all(dir).map_err(failed("create", dir))?;
    let path = dir.join(DISK_FILE);
    let written = create_read_only(&path).and_then(|file| {
        file.set_len(size)?;
        extents.try_for_each(|extent| extent.and_then(|(at, bytes)| file.write_all_at(&bytes, at)))
    });
    written.map_err(failed("write", &path))
}

fn publish(dir: &Path, state: &State) -> Result<(), Error> {
    let disk = dir.join(DISK_FILE);
    if disk.exists() {
        File::open(&disk)
            .and_then(|file| memory::flush_and_stamp(&file, state.memory_checksum))
            .map_err(failed("write", &disk))?;
    }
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
    memory: File,
    memory_path: PathBuf,
    /// The memory file's mtime when it was opened. In a copy of the file, this is not the stamp.
    modified: Option<SystemTime>,
}

impl Snapshot {
    /// Opens the snapshot in `dir`.
    ///
    /// The state's checksum and the memory file's length are always checked. The memory's checksum
    /// is checked if the file was written to or replaced; [`Self::verify`] checks it anyway.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let path = dir.join(STATE_FILE);
        let mut bytes = Vec::with_capacity(16 << 10);
        File::open(&path)
            .and_then(|file| file.take(state::MAX_SIZE).read_to_end(&mut bytes))
            .map_err(failed("read", &path))?;
        let state = State::decode(&bytes).map_err(|reason| invalid(&path, reason))?;

        let memory_path = dir.join(MEMORY_FILE);
        let memory = File::open(&memory_path).map_err(failed("open", &memory_path))?;
        let snapshot = Self { state, memory, memory_path, modified: None };
        let metadata = snapshot.checked_metadata()?;
        if !memory::is_untouched(&metadata, snapshot.state.memory_checksum) {
            snapshot.verify()?;
        }
        Ok(Self { modified: metadata.modified().ok(), ..snapshot })
    }

    /// Reads the whole memory file and compares it with its checksum.
    pub fn verify(&self) -> Result<(), Error> {
        self.checked_metadata()?;
        let checksum = memory::checksum(&self.memory, self.state.memory_size)
            .map_err(failed("read", &self.memory_path))?;
        if checksum != self.state.memory_checksum {
            return Err(invalid(&self.memory_path, "its checksum does not match".into()));
        }
        Ok(())
    }

    /// The payload that [`write()`] was given.
    pub fn machine(&self) -> &[u8] {
        &self.state.machine
    }

    /// Opens its disk. That has no checksum, so one that was written to or replaced is refused.
    pub fn open_disk(&self) -> Result<File, Error> {
        let path = self.memory_path.with_file_name(DISK_FILE);
        let file = File::open(&path).map_err(failed("open", &path))?;
        let metadata = file.metadata().map_err(failed("inspect", &path))?;
        match memory::is_untouched(&metadata, self.state.memory_checksum) {
            true => Ok(file),
            false => Err(invalid(&path, "it has changed since it was written".into())),
        }
    }

    /// Maps the memory privately: clean pages are shared, and writes never reach the file.
    pub fn map(&self) -> Result<GuestMemoryMmap, Error> {
        // Touching a page past the end of a file is SIGBUS, so look again before each mapping.
        if self.checked_metadata()?.modified().ok() != self.modified {
            self.verify()?;
        }
        memory::map_private(&self.memory, self.state.memory_size)
            .map_err(failed("map", &self.memory_path))
    }

    fn checked_metadata(&self) -> Result<fs::Metadata, Error> {
        let metadata = self.memory.metadata().map_err(failed("inspect", &self.memory_path))?;
        let (found, expected) = (metadata.len(), self.state.memory_size);
        if found != expected {
            let reason = format!("it has {found} bytes instead of {expected}");
            return Err(invalid(&self.memory_path, reason));
        }
        Ok(metadata)
    }
}
