//! Files on their way into a guest, a chunk at a time.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, MutexGuard};

use oncevm_protocol::{Entry, Kind, MAX_CHUNK, Request, paths};
use rustix::fs::OFlags;

use super::session::{Pending, Session};
use super::streams::refused;
use crate::{Error, lock};

/// After this many bytes the guest is asked how it is going, and the answer to the question before
/// is awaited. That bounds what is queued, and lets a full disk end an upload.
const CHECK_EVERY: usize = 256 << 10;
/// A source and a few files take the guest so little time that a program need not wait for them.
const MAX_SMALL_ENTRIES: usize = 5;
pub(crate) const MAX_PATH_BYTES: usize = 4095;

/// One of a job's files.
#[derive(Clone, Debug)]
pub(crate) enum Upload {
    Bytes(Arc<[u8]>, Option<u32>),
    /// A file, link or directory of the host, which is read as it is sent.
    Host(PathBuf),
}

/// A series of files. No other is written until it is dropped.
pub(crate) struct Writer<'a> {
    session: &'a Arc<Session>,
    entries: usize,
    unchecked: usize,
    last_check: Option<Pending>,
    is_open: bool,
    _turn: MutexGuard<'a, ()>,
}

impl Session {
    pub(crate) fn writer(self: &Arc<Self>) -> Writer<'_> {
        let _turn = lock(&self.writing);
        Writer { session: self, entries: 0, unchecked: 0, last_check: None, is_open: true, _turn }
    }

    /// A writer whose files replace nothing until its commit, and are removed if there is none.
    pub(crate) fn staged_writer(self: &Arc<Self>) -> Writer<'_> {
        self.staged_writer_as(None)
    }

    /// `None` is the VM's user.
    pub(crate) fn staged_writer_as(self: &Arc<Self>, user: Option<&str>) -> Writer<'_> {
        let writer = self.writer();
        self.queue(user.map_or(Request::Stage, Request::StageAs));
        writer
    }
}

impl Writer<'_> {
    /// A relative path starts at the workspace.
    pub(crate) fn entry(
        &mut self,
        path: &Path,
        kind: Kind,
        mode: Option<u32>,
        target: &Path,
    ) -> Result<(), Error> {
        self.put(
            path,
            Entry { kind, mode, target: target.as_os_str().as_bytes(), ..Entry::file(&[], 0) },
        )
    }

    pub(crate) fn bytes(
        &mut self,
        path: &Path,
        mode: Option<u32>,
        bytes: &[u8],
    ) -> Result<(), Error> {
        self.put(path, Entry { mode, ..Entry::file(&[], bytes.len() as u64) })?;
        bytes
            .chunks(MAX_CHUNK)
            .try_for_each(|chunk| self.queue(Request::PutData(chunk), chunk.len()))
    }

    pub(crate) fn file(
        &mut self,
        path: &Path,
        mode: Option<u32>,
        mut content: impl Read,
    ) -> Result<(), Error> {
        self.put(path, Entry { mode, ..Entry::file(&[], 0) })?;
        let mut chunk = Vec::with_capacity(MAX_CHUNK);
        loop {
            chunk.clear();
            // Only a whole chunk lets the guest's kernel take its memory in one piece.
            let read = content.by_ref().take(MAX_CHUNK as u64).read_to_end(&mut chunk);
            let count =
                read.map_err(|cause| Error::host_file("read the content of", path, cause))?;
            if count > 0 {
                self.queue(Request::PutData(&chunk), count)?;
            }
            if count < MAX_CHUNK {
                return Ok(());
            }
        }
    }

    pub(crate) fn upload(&mut self, path: &Path, upload: &Upload) -> Result<(), Error> {
        let source = match upload {
            Upload::Bytes(bytes, mode) => return self.bytes(path, *mode, bytes),
            Upload::Host(source) => source,
        };
        let unreadable = |cause: io::Error| Error::host_file("read", source, cause);
        let metadata = source.symlink_metadata().map_err(unreadable)?;
        let mode = Some(metadata.permissions().mode());
        if metadata.is_dir() {
            self.entry(path, Kind::Directory, mode, "".as_ref())
        } else if metadata.is_symlink() {
            self.entry(path, Kind::Symlink, None, &fs::read_link(source).map_err(unreadable)?)
        } else {
            // It may have become a link or a FIFO since it was listed.
            let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
            let file = File::options().read(true).custom_flags(flags).open(source);
            self.file(path, mode, file.map_err(unreadable)?.take(metadata.len()))
        }
    }

    /// Returns the guest's first failure.
    pub(crate) fn commit(self) -> Result<(), Error> {
        let committed = self.session.request(Request::Commit)?;
        self.mark_committed();
        committed.answer().map(drop)
    }

    /// Call it when a request that commits has been queued.
    pub(super) fn mark_committed(mut self) {
        self.is_open = false;
    }

    pub(super) fn is_small(&self) -> bool {
        self.entries <= MAX_SMALL_ENTRIES
            && self.last_check.is_none()
            && self.unchecked <= MAX_CHUNK
    }

    fn put(&mut self, path: &Path, entry: Entry) -> Result<(), Error> {
        let path = Session::locate(path)?;
        let (path, mode) = (path.as_os_str().as_bytes(), entry.mode.map(|mode| mode & 0o777));
        let length = path.len() + entry.target.len();
        self.entries += 1;
        self.queue(Request::Put(Entry { path, mode, ..entry }), length)
    }

    fn queue(&mut self, request: Request, length: usize) -> Result<(), Error> {
        self.session.check()?;
        self.session.queue(request);
        // With about what the frame adds.
        self.unchecked += length + 16;
        if self.unchecked >= CHECK_EVERY {
            self.unchecked = 0;
            let earlier = self.last_check.replace(self.session.request(Request::Check)?);
            earlier.map(Pending::answer).transpose()?;
        }
        Ok(())
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        if self.is_open {
            let _ = self.session.send(Request::Abort);
        }
    }
}

impl Session {
    /// The absolute path in a guest for one that may be relative to the workspace.
    pub(crate) fn locate(path: &Path) -> Result<PathBuf, Error> {
        let path = Path::new(paths::WORKSPACE).join(path);
        match path.as_os_str().as_bytes() {
            bytes if bytes.len() > MAX_PATH_BYTES => {
                Err(refused(ErrorKind::InvalidFilename, "a path is longer than 4,095 bytes"))
            }
            bytes if bytes.contains(&0) => {
                Err(refused(ErrorKind::InvalidFilename, "a path has a NUL character"))
            }
            _ => Ok(path),
        }
    }
}
