//! A sandbox's files. Paths are relative to `/workspace`.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use oncevm_protocol::{Request, Source};
use serde::{Serialize, Serializer};

use super::Sandbox;
use super::activity::Active;
use crate::guest::{Entries, Listed, Reader, Session, refused};
use crate::job::source::{check_not_reserved, is_source};
use crate::job::user::{blame_request, check_user};
use crate::result::changes::Names;
use crate::{Changes, Error, FileKind};

/// An entry in a sandbox's directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// The listed directory's path, joined with the entry's name.
    pub path: PathBuf,
    /// Its type. A link is not followed.
    pub kind: FileKind,
    /// Its permission bits.
    pub mode: u32,
    /// A file's length.
    pub size: u64,
    /// A link's target.
    pub target: Option<PathBuf>,
}

struct FileReader {
    reader: Reader,
    _active: Active,
}

impl Read for FileReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.reader.read(into)
    }
}

impl Sandbox {
    /// Writes a file, and creates its parent directories. A relative path starts at `/workspace`.
    ///
    /// An old file is replaced only once the new one is complete, so after an error it is
    /// unchanged.
    pub fn write_file(&self, path: impl AsRef<Path>, content: impl Read) -> Result<(), Error> {
        self.write_file_as(None, path, content, None)
    }

    /// Like [`Self::write_file`], with permission bits such as `0o755`.
    pub fn write_file_with_mode(
        &self,
        path: impl AsRef<Path>,
        content: impl Read,
        mode: u32,
    ) -> Result<(), Error> {
        self.write_file_as(None, path, content, Some(mode))
    }

    /// Like [`Self::write_file`], as a user in the form of [`crate::Job::user`]. Here and in the
    /// other methods that end in `_as`, `None` is the sandbox's user. A `+` before the name, or
    /// alone, adds root's rights, while new files still belong to that user.
    pub fn write_file_as(
        &self,
        user: Option<&str>,
        path: impl AsRef<Path>,
        content: impl Read,
        mode: Option<u32>,
    ) -> Result<(), Error> {
        if mode.is_some_and(|mode| mode > 0o777) {
            return Err(Error::invalid("mode", "it is above 0o777"));
        }
        let (_active, path) = (self.activity.begin()?, path.as_ref());
        check_not_reserved("path", &Session::locate(path)?, self.recipe())?;
        let mut writer = self.session.staged_writer_as(user.map(check_user).transpose()?);
        writer.file(path, mode, content).and_then(|()| writer.commit()).map_err(blame_request)
    }

    /// Opens a regular file, which is fetched as it is read. The guest decides how long it is.
    pub fn read_file<P: AsRef<Path>>(&self, path: P) -> Result<impl Read + Send + use<P>, Error> {
        self.read_file_as(None, path)
    }

    /// Like [`Self::read_file`], as another user.
    pub fn read_file_as<P: AsRef<Path>>(
        &self,
        user: Option<&str>,
        path: P,
    ) -> Result<impl Read + Send + use<P>, Error> {
        let user = user.map(check_user).transpose()?;
        let (_active, path) = (self.activity.begin()?, Session::locate(path.as_ref())?);
        let reader =
            Reader::open_as(&self.session, user, Source::File(path.as_os_str().as_bytes()))
                .map_err(blame_request)?;
        Ok(FileReader { reader, _active })
    }

    /// Lists a directory, sorted by name. It fails if the listing exceeds the ceilings of a diff.
    pub fn list(&self, directory: impl AsRef<Path>) -> Result<Vec<FileInfo>, Error> {
        self.list_as(None, directory)
    }

    /// Like [`Self::list`], as another user.
    pub fn list_as(
        &self,
        user: Option<&str>,
        directory: impl AsRef<Path>,
    ) -> Result<Vec<FileInfo>, Error> {
        let (_active, user) = (self.activity.begin()?, user.map(check_user).transpose()?);
        let directory: PathBuf = Session::locate(directory.as_ref())?.components().collect();
        let source = Source::Directory(directory.as_os_str().as_bytes());
        let mut entries = Entries::open_as(&self.session, user, source).map_err(blame_request)?;
        let (mut list, mut bytes, ceilings) = (Vec::new(), 0, self.ceilings());
        while let Some(Listed { path, kind, mode, size, target, .. }) = entries.next()? {
            let target_bytes = target.as_ref().map_or(0, |it| it.as_os_str().len());
            bytes += (path.as_os_str().len() + target_bytes) as u64;
            if list.len() as u64 >= ceilings.changes || bytes > ceilings.changes_bytes {
                return Err(refused(ErrorKind::InvalidData, "the directory is too large to list"));
            }
            list.push(FileInfo { path, kind: FileKind::of(kind), mode, size, target });
        }
        Ok(list)
    }

    /// Removes a file, a link, or a directory with all its content.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.remove_as(None, path)
    }

    /// Like [`Self::remove`], as another user.
    pub fn remove_as(&self, user: Option<&str>, path: impl AsRef<Path>) -> Result<(), Error> {
        let _active = self.activity.begin()?;
        if path.as_ref().file_name().is_none() {
            return Err(Error::invalid("path", "it must end in the name of what to remove"));
        }
        let path = Session::locate(path.as_ref())?;
        let request = match (user, path.as_os_str().as_bytes()) {
            (Some(user), path) => Request::RemoveAs(check_user(user)?, path),
            (None, path) => Request::Remove(path),
        };
        self.session.call(request).map(drop).map_err(blame_request)
    }

    /// Returns the changes to the files that the sandbox started with. Its processes keep running.
    pub fn diff(&self) -> Result<Changes, Error> {
        let _active = self.activity.begin()?;
        let changes = Changes::receive(&self.session, &self.ceilings())?;
        Ok(changes.without(|it| is_source(it, self.recipe(), None)))
    }

    /// Kills all its processes, and then takes the [diff](Self::diff).
    pub fn final_diff(&self) -> Result<Changes, Error> {
        let _active = self.activity.begin()?;
        let changes = Changes::receive_final(&self.session, &self.ceilings())?;
        Ok(changes.without(|it| is_source(it, self.recipe(), None)))
    }

    /// Makes the current files the baseline of later diffs and [patches](Self::patch). It first
    /// waits for running code to end.
    pub fn reset_diff(&self) -> Result<(), Error> {
        self.rebase(BTreeSet::new())
    }
}

/// An entry in a directory.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
struct FileInfoJson {
    #[serde(flatten)]
    names: Names,
    kind: FileKind,
    /// The permission bits, as a number.
    mode: u32,
    size: u64,
}

impl Serialize for FileInfo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let names = Names::new(&self.path, self.target.as_deref());
        FileInfoJson { names, kind: self.kind, mode: self.mode, size: self.size }
            .serialize(serializer)
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for FileInfo {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "FileInfo".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        FileInfoJson::json_schema(generator)
    }
}
