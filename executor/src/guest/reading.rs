//! Files, listings and diffs on their way out of a guest, a chunk at a time.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use oncevm_protocol::{Change, Channel, Decoder, Entry, Kind, Request, Source};

use super::session::{Pending, Session};
use super::streams::{Answer, refused};
use super::writing::MAX_PATH_BYTES;
use crate::Error;

const MAX_ENTRY_BYTES: u32 = 2 * MAX_PATH_BYTES as u32 + 64;

/// The bytes of a stream. An error's inner value is an [`Error`].
pub(crate) struct Reader {
    stream: Pending,
    chunk: io::Cursor<Vec<u8>>,
    /// At the end: whether nothing was left out.
    end: Option<bool>,
    /// A failure is final too, and is repeated.
    failure: Option<io::ErrorKind>,
}

impl Reader {
    pub(crate) fn open(session: &Arc<Session>, source: Source) -> Result<Self, Error> {
        Self::open_as(session, None, source)
    }

    /// `None` is the VM's user.
    pub(crate) fn open_as(
        session: &Arc<Session>,
        user: Option<&str>,
        source: Source,
    ) -> Result<Self, Error> {
        Self::request(session, user, source)?.opened()
    }

    /// Does not wait for the guest. Call [`Self::opened`] before reading.
    pub(crate) fn request(
        session: &Arc<Session>,
        user: Option<&str>,
        source: Source,
    ) -> Result<Self, Error> {
        let request = match user {
            Some(user) => Request::ReadAs(user, source),
            None => Request::Read(source),
        };
        session.request(request).map(Self::new)
    }

    pub(crate) fn opened(mut self) -> Result<Self, Error> {
        self.advance().map(|()| self)
    }

    pub(super) fn new(stream: Pending) -> Self {
        Self { stream, chunk: io::Cursor::default(), end: None, failure: None }
    }

    /// The next frame with its header, cut at `max` bytes. It is empty at the end.
    pub(super) fn frame(&mut self, max: u32) -> io::Result<Vec<u8>> {
        let mut frame = Vec::new();
        self.take(size_of::<u32>() as u64).read_to_end(&mut frame)?;
        let length = frame.first_chunk().map_or(0, |header| u32::from_le_bytes(*header));
        self.take(length.min(max).into()).read_to_end(&mut frame)?;
        Ok(frame)
    }

    fn advance(&mut self) -> Result<(), Error> {
        if let Some(kind) = self.failure {
            return Err(refused(kind, "an earlier read has failed"));
        }
        match self.stream.next() {
            Ok(Answer::Data(Channel::Bytes, bytes)) if !bytes.is_empty() => {
                self.chunk = io::Cursor::new(bytes);
            }
            Ok(Answer::Done) => self.end = Some(true),
            Ok(Answer::Incomplete) => self.end = Some(false),
            Ok(_) => return Err(self.stream.session.out_of_turn()),
            Err(Error::Guest { kind, problem }) => {
                self.failure = Some(kind);
                return Err(Error::Guest { kind, problem });
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.end.is_none() && self.chunk.position() == self.chunk.get_ref().len() as u64 {
            self.advance().map_err(io::Error::other)?;
        }
        self.chunk.read(into)
    }
}

/// An entry that has been checked.
pub(crate) struct Listed {
    /// Absolute, with no `.` or `..` after the directory that was asked for.
    pub(crate) path: PathBuf,
    pub(crate) kind: Kind,
    pub(crate) mode: u32,
    pub(crate) size: u64,
    pub(crate) owner: [u32; 2],
    pub(crate) target: Option<PathBuf>,
    /// In a layer, an earlier name of the same file. It is absolute, with no `.` or `..`.
    pub(crate) same_as: Option<PathBuf>,
    pub(crate) has_content: bool,
    pub(crate) change: Option<Change>,
    pub(crate) is_unfinished: bool,
}

/// The entries of a directory, a tree or a diff, in order. Reading gives the last one's content.
pub(crate) struct Entries {
    reader: io::Take<Reader>,
    root: PathBuf,
    last: PathBuf,
    has_ended: bool,
}

impl Entries {
    pub(crate) fn open(session: &Arc<Session>, source: Source) -> Result<Self, Error> {
        Self::open_as(session, None, source)
    }

    pub(crate) fn open_as(
        session: &Arc<Session>,
        user: Option<&str>,
        source: Source,
    ) -> Result<Self, Error> {
        let root: PathBuf = match source {
            Source::Directory(path) | Source::Tree(path) => OsStr::from_bytes(path).into(),
            _ => "/".into(),
        };
        let reader = Reader::open_as(session, user, source)?.take(0);
        Ok(Self { reader, last: root.clone(), root, has_ended: false })
    }

    /// For a diff that has been asked for, and may come later.
    pub(super) fn of_diff(stream: Pending) -> Self {
        Self {
            reader: Reader::new(stream).take(0),
            last: "/".into(),
            root: "/".into(),
            has_ended: false,
        }
    }

    pub(crate) fn next(&mut self) -> Result<Option<Listed>, Error> {
        let unread = io::copy(self, &mut io::sink());
        let frame = unread.and_then(|_| self.reader.get_mut().frame(MAX_ENTRY_BYTES));
        let frame = frame.map_err(|error| self.explain(error))?;
        if frame.is_empty() {
            self.has_ended = true;
            return Ok(None);
        }
        let listed = self.check(&frame).ok_or_else(|| self.malformed())?;
        self.reader.set_limit(if listed.has_content { listed.size } else { 0 });
        self.last.clone_from(&listed.path);
        Ok(Some(listed))
    }

    /// Whether every entry has been taken, and the guest could read all that there was.
    pub(crate) fn is_whole(&self) -> bool {
        self.has_ended && self.reader.get_ref().end == Some(true)
    }

    /// For an error in reading the content.
    pub(crate) fn explain(&self, error: io::Error) -> Error {
        error.downcast().unwrap_or_else(|_| self.malformed())
    }

    pub(crate) fn malformed(&self) -> Error {
        self.reader.get_ref().stream.session.broken("a malformed list of files")
    }

    fn check(&self, frame: &[u8]) -> Option<Listed> {
        let mut decoder = Decoder::new(MAX_ENTRY_BYTES as usize);
        decoder.fill(frame).ok()?;
        let Entry { path, kind, mode, owner, target, size, has_content, change, is_unfinished } =
            decoder.message().ok()??;
        let root = self.root.as_os_str().as_bytes();
        let below =
            path.strip_prefix(root.strip_suffix(b"/").unwrap_or(root))?.strip_prefix(b"/")?;
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        let is_normal = |path: &[u8]| path.split(|byte| *byte == b'/').all(is_name);
        let is_hard_link = kind == Kind::File && target.strip_prefix(b"/").is_some_and(is_normal);
        let [path, target] = [path, target].map(|bytes| Path::new(OsStr::from_bytes(bytes)));
        let is_valid = is_normal(below)
            && !owner.contains(&u32::MAX)
            && *path > *self.last
            && !target.as_os_str().as_bytes().contains(&0)
            && (!has_content || kind == Kind::File);
        let same_as = (is_hard_link && target < path).then(|| target.into());
        let target =
            (kind == Kind::Symlink && change != Some(Change::Deleted)).then(|| target.into());
        let (path, mode) = (path.into(), mode? & 0o7777);
        is_valid.then_some(Listed {
            path,
            kind,
            mode,
            size,
            owner,
            target,
            same_as,
            has_content,
            change,
            is_unfinished,
        })
    }
}

impl Read for Entries {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self.reader.read(into)? {
            0 if self.reader.limit() > 0 && !into.is_empty() => {
                Err(io::Error::other(self.malformed()))
            }
            count => Ok(count),
        }
    }
}
