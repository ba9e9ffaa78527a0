//! A baseline on the store's disk: a tar file of files and links, with paths from `/workspace`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use oncevm_image::TempDir;
use oncevm_protocol::Kind;
use rustix::fs::OFlags;
use tar::{EntryType, Header};

use crate::Error;
use crate::admission::disk_shares::Reservation;
use crate::error::Context;
use crate::guest::Upload;
use crate::project::Blob;
use crate::shared::Shared;

const FILE_NAME: &str = "baseline.tar";
/// A generous bound on an entry's headers and padding, apart from its path.
const ENTRY_BYTES: u64 = 2048;
const CHUNK_BYTES: u64 = 1 << 20;

/// Clones share one file, which is never changed once it is complete.
#[derive(Clone, Default)]
pub(crate) enum Baseline {
    #[default]
    Empty,
    Kept(Arc<Kept>),
    /// It could not be kept, for this reason. That fails only a patch.
    Lost(String),
}

pub(crate) struct Kept {
    /// It has not been flushed to the disk.
    pub(crate) path: PathBuf,
    _directory: TempDir,
    _share: Vec<Reservation>,
}

impl Baseline {
    /// Takes over the file of a saved sandbox by a hard link.
    pub(crate) fn adopt(shared: &Shared, tenant: &str, saved: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::host_file("link", saved, cause);
        let mib = saved.metadata().map_err(failed)?.len().div_ceil(1 << 20);
        let share = shared.admission.disk_shares.reserve(tenant, "its baseline", mib)?;
        let _directory = shared.context.store.temp_dir()?;
        let path = _directory.path().join(FILE_NAME);
        fs::hard_link(saved, &path).map_err(failed)?;
        Ok(Self::Kept(Arc::new(Kept { path, _directory, _share: share.into_iter().collect() })))
    }

    pub(super) fn contents(&self) -> Result<Contents, Error> {
        match self {
            Self::Empty => Ok(Contents { file: None, entries: BTreeMap::new() }),
            Self::Kept(kept) => Contents::open(&kept.path).context("read a baseline"),
            Self::Lost(reason) => Err(Error::Changes {
                problem: format!("there is no patch, since the baseline was not kept: {reason}"),
            }),
        }
    }
}

/// Writes a new baseline. It makes no file until there is an entry.
pub(super) struct Recorder<'a> {
    space: Space<'a>,
    open: Option<(tar::Builder<BufWriter<File>>, TempDir)>,
}

/// Takes from the tenant's share of the disk before each write.
struct Space<'a> {
    shared: &'a Shared,
    tenant: &'a str,
    used: u64,
    max: u64,
    share: Vec<Reservation>,
}

impl Space<'_> {
    fn take(&mut self, bytes: u64) -> Result<(), Error> {
        let before = self.used.div_ceil(1 << 20);
        self.used += bytes;
        if self.used > self.max {
            let problem = "its files are larger than the sandbox's writable space".into();
            return Err(Error::Changes { problem });
        }
        if let mib @ 1.. = self.used.div_ceil(1 << 20) - before {
            let shares = &self.shared.admission.disk_shares;
            self.share.extend(shares.reserve(self.tenant, "its baseline", mib)?);
        }
        Ok(())
    }
}

impl<'a> Recorder<'a> {
    /// The files take at most `writable_bytes` in the guest, and their headers as much again.
    pub(super) fn new(shared: &'a Shared, tenant: &'a str, writable_bytes: u64) -> Self {
        let space = Space { shared, tenant, used: 0, max: 2 * writable_bytes, share: Vec::new() };
        Self { space, open: None }
    }

    pub(super) fn upload(&mut self, path: &Path, upload: &Upload) -> Result<(), Error> {
        let source = match upload {
            Upload::Bytes(bytes, mode) => return self.file(path, mode.unwrap_or(0), &mut &**bytes),
            Upload::Host(source) => source,
        };
        let unreadable = |cause| Error::host_file("read", source, cause);
        let metadata = source.symlink_metadata().map_err(unreadable)?;
        if metadata.is_symlink() {
            let target = source.read_link().map_err(unreadable)?;
            self.link(path, &mut target.as_os_str().as_bytes())
        } else if metadata.is_file() {
            let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
            let file = File::options().read(true).custom_flags(flags).open(source);
            self.file(path, metadata.permissions().mode(), &mut file.map_err(unreadable)?)
        } else {
            Ok(())
        }
    }

    pub(super) fn file(
        &mut self,
        path: &Path,
        mode: u32,
        content: &mut dyn Read,
    ) -> Result<(), Error> {
        let failed = |cause| failure(path, cause);
        let mut header = header(EntryType::Regular, if mode & 0o100 == 0 { 0o644 } else { 0o755 });
        let (tar, space) = self.begin(path, 0)?;
        let (mut entry, mut chunk) =
            (tar.append_writer(&mut header, path).map_err(failed)?, Vec::new());
        while content.take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(failed)? > 0 {
            space.take(chunk.len() as u64)?;
            entry.write_all(&chunk).map_err(failed)?;
            chunk.clear();
        }
        entry.finish().map_err(failed)
    }

    pub(super) fn link(&mut self, path: &Path, target: &mut dyn Read) -> Result<(), Error> {
        let (failed, mut bytes) = (|cause| failure(path, cause), Vec::new());
        target.read_to_end(&mut bytes).map_err(failed)?;
        let (tar, mut header) =
            (self.begin(path, bytes.len())?.0, header(EntryType::Symlink, 0o777));
        // The crate would tidy a short target, and keeps a long one as it is.
        match header.set_link_name_literal(&bytes) {
            Ok(()) => tar.append_data(&mut header, path, io::empty()),
            Err(_) => tar.append_link(&mut header, path, OsStr::from_bytes(&bytes)),
        }
        .map_err(failed)
    }

    pub(super) fn finish(self, recorded: Result<(), Error>) -> Baseline {
        let kept = recorded.and_then(|()| {
            let Some((tar, _directory)) = self.open else { return Ok(Baseline::Empty) };
            let path = _directory.path().join(FILE_NAME);
            tar.into_inner().and_then(|mut it| it.flush()).context("write a baseline")?;
            Ok(Baseline::Kept(Arc::new(Kept { path, _directory, _share: self.space.share })))
        });
        kept.unwrap_or_else(|error| {
            Baseline::Lost(match error {
                // Its message names the host's directories.
                Error::Image(_) => "the store cannot be written".into(),
                other => other.to_string(),
            })
        })
    }

    fn begin(
        &mut self,
        path: &Path,
        target_bytes: usize,
    ) -> Result<(&mut tar::Builder<BufWriter<File>>, &mut Space<'a>), Error> {
        self.space.take(ENTRY_BYTES + (path.as_os_str().len() + target_bytes) as u64)?;
        let open = match self.open.take() {
            Some(open) => open,
            None => {
                let directory = self.space.shared.context.store.temp_dir()?;
                let mut options = File::options();
                options.write(true).create_new(true).mode(0o400);
                let file = options.open(directory.path().join(FILE_NAME));
                let file = file.map_err(|cause| failure(path, cause))?;
                (tar::Builder::new(BufWriter::new(file)), directory)
            }
        };
        Ok((&mut self.open.insert(open).0, &mut self.space))
    }
}

fn header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// A guest's failure comes wrapped in an I/O error.
pub(super) fn failure(path: &Path, cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| Error::host_file("copy", path, cause))
}

/// The entries of a baseline that have not been taken yet.
pub(super) struct Contents {
    file: Option<File>,
    entries: BTreeMap<PathBuf, Stored>,
}

enum Stored {
    File { mode: u32, offset: u64, size: u64 },
    Link(Vec<u8>),
}

impl Contents {
    fn open(path: &Path) -> io::Result<Self> {
        let (mut archive, mut entries) =
            (tar::Archive::new(BufReader::new(File::open(path)?)), BTreeMap::new());
        for entry in archive.entries_with_seek()? {
            let entry = entry?;
            let (mode, offset, size) =
                (entry.header().mode()?, entry.raw_file_position(), entry.size());
            let link = entry.link_name_bytes().map(|target| Stored::Link(target.into()));
            entries
                .insert(entry.path()?.into(), link.unwrap_or(Stored::File { mode, offset, size }));
        }
        Ok(Self { file: Some(archive.into_inner().into_inner()), entries })
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.entries.keys().cloned()
    }

    /// Fails if it has more than `room` bytes.
    pub(super) fn take(&mut self, path: &Path, room: u64) -> Result<Option<Blob>, Error> {
        match self.entries.remove(path) {
            None => Ok(None),
            Some(Stored::Link(target)) => Ok(Some(Blob::link(target))),
            Some(Stored::File { size, .. }) if size > room => Err(too_large(path)),
            Some(Stored::File { mode, offset, size }) => {
                let mut bytes = Vec::new();
                let read = self.read(offset, size).and_then(|mut it| it.read_to_end(&mut bytes));
                read.map(|_| Some(Blob::file(mode, bytes))).map_err(|cause| failure(path, cause))
            }
        }
    }

    /// Returns what the path was and what it is, unless they are the same. Only a file that differs
    /// needs to fit in `room`.
    pub(super) fn take_if_differs(
        &mut self,
        path: &Path,
        (kind, mode): (Kind, u32),
        content: &mut dyn Read,
        room: u64,
    ) -> Result<Option<[Option<Blob>; 2]>, Error> {
        let (failed, mut bytes) = (|cause| failure(path, cause), Vec::new());
        content.take(room.saturating_add(1)).read_to_end(&mut bytes).map_err(failed)?;
        if let Some(&Stored::File { mode: old_mode, offset, size }) = self.entries.get(path)
            && kind == Kind::File
            && (old_mode ^ mode) & 0o100 == 0
        {
            let old = self.read(offset, size).and_then(digest).map_err(failed)?;
            let rest = content.take(size.saturating_add(1));
            if digest(bytes.as_slice().chain(rest)).map_err(failed)? == old {
                self.entries.remove(path);
                return Ok(None);
            }
        }
        let new = if kind == Kind::Symlink { Blob::link(bytes) } else { Blob::file(mode, bytes) };
        let left = room.checked_sub(new.len()).ok_or_else(|| too_large(path))?;
        let blobs = [self.take(path, left)?, Some(new)];
        Ok((blobs[0] != blobs[1]).then_some(blobs))
    }

    fn read(&self, offset: u64, size: u64) -> io::Result<impl Read> {
        let mut file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        file.seek(SeekFrom::Start(offset)).map(|_| file.take(size))
    }
}

fn digest(content: impl Read) -> io::Result<blake3::Hash> {
    Ok(blake3::Hasher::new().update_reader(content)?.finalize())
}

fn too_large(path: &Path) -> Error {
    let problem = format!(
        "with {path:?}, the changed files exceed the ceiling changes_bytes; remove or ignore large ones"
    );
    Error::Changes { problem }
}
