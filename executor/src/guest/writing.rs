//! Files on their way into a guest, a chunk at a time.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, MutexGuard};

use oncevm_protocol::session::{Entry, Kind, NO_REPLY, Request};
use oncevm_protocol::{MAX_CHUNK, ToGuest, paths};
use rustix::fs::OFlags;

use super::{Session, refused};
use crate::guest::frames;
use crate::{Error, lock};

/// After this many bytes the guest is asked how it is going, so that a full disk ends an upload.
const CHECK_EVERY: usize = 4 << 20;
pub(crate) const MAX_PATH_BYTES: usize = 4095;

/// One of a job's files.
#[derive(Clone, Debug)]
pub(crate) enum Upload {
    Bytes(Arc<[u8]>, Option<u32>),
    /// A file, link or folder of the host, which is read as it is sent.
    Host(PathBuf),
}

/// A series of files. No other is written until it is dropped.
pub(crate) struct Writer<'a> {
    session: &'a Arc<Session>,
    frames: Vec<u8>,
    buffer: Vec<u8>,
    unchecked: usize,
    is_open: bool,
    _turn: MutexGuard<'a, ()>,
}

impl Session {
    pub(crate) fn writer(self: &Arc<Self>) -> Writer<'_> {
        let (frames, buffer, _turn) = (Vec::new(), vec![0; MAX_CHUNK], lock(&self.writing));
        Writer { session: self, frames, buffer, unchecked: 0, is_open: false, _turn }
    }

    /// A writer whose files replace nothing until its commit, and are removed if there is none.
    pub(crate) fn staged_writer(self: &Arc<Self>) -> Writer<'_> {
        let mut writer = self.writer();
        frames::push(&mut writer.frames, &ToGuest::Request(NO_REPLY, Request::Stage));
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
        let path = Session::locate(path)?;
        let [path, target] = [&*path, target].map(|path| path.as_os_str().as_bytes());
        let mode = mode.map(|mode| mode & 0o777);
        let entry = Entry { path, kind, mode, target, size: 0, has_content: false, change: None };
        self.is_open = true;
        frames::push(&mut self.frames, &ToGuest::Request(NO_REPLY, Request::Put(entry)));
        self.flush_if_full()
    }

    pub(crate) fn file(
        &mut self,
        path: &Path,
        mode: Option<u32>,
        mut content: impl Read,
    ) -> Result<(), Error> {
        self.entry(path, Kind::File, mode, "".as_ref())?;
        loop {
            self.session.check()?;
            let data = match content.read(&mut self.buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => Request::PutData(&self.buffer[..count]),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(cause) => return Err(Error::host_file("read the content of", path, cause)),
            };
            frames::push(&mut self.frames, &ToGuest::Request(NO_REPLY, data));
            self.flush_if_full()?;
        }
    }

    pub(crate) fn upload(&mut self, path: &Path, upload: &Upload) -> Result<(), Error> {
        let source = match upload {
            Upload::Bytes(bytes, mode) => return self.file(path, *mode, &**bytes),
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
    pub(crate) fn commit(mut self) -> Result<(), Error> {
        self.session.send_frames(&std::mem::take(&mut self.frames))?;
        let committed = self.session.ask(Request::Commit)?;
        self.is_open = false;
        committed.answer().map(drop)
    }

    fn flush_if_full(&mut self) -> Result<(), Error> {
        if self.frames.len() >= MAX_CHUNK {
            self.unchecked += self.frames.len();
            self.session.send_frames(&self.frames)?;
            self.frames.clear();
        }
        if self.unchecked >= CHECK_EVERY {
            self.unchecked = 0;
            self.session.call(Request::Check)?;
        }
        Ok(())
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        if self.is_open {
            let _ = self.session.tell(Request::Abort);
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
