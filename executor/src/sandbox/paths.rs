//! Describes, makes and moves a sandbox's paths. Relative ones start at `/workspace`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use oncevm_protocol::query::{Details, Query};
use oncevm_protocol::{PathEdit, Request};
use rustix::fs::FileType;

use super::Sandbox;
use crate::guest::Session;
use crate::job::source::check_not_reserved;
use crate::job::user::{blame_request, check_user};
use crate::{Error, FileKind};

const MAX_ATTRIBUTES_BYTES: usize = 32 << 10;
const MAX_ONE_BYTES: u64 = 1 << 20;

/// All that a sandbox knows of a path. The guest controls it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileDetails {
    /// The path that was asked for, joined with the names below it.
    pub path: PathBuf,
    /// Its type. A link is not followed.
    pub kind: FileKind,
    /// Its permission bits.
    pub mode: u32,
    /// Its length.
    pub size: u64,
    /// Its user's name, or else that one's number.
    pub owner: String,
    /// The same for its group.
    pub group: String,
    /// When its content last changed.
    pub modified_at: SystemTime,
    /// For a link, the absolute path that it leads to, or its text if it leads nowhere.
    pub target: Option<PathBuf>,
    /// The type of what a link leads to.
    pub target_kind: Option<FileKind>,
    /// Its extended attributes below `user.` that are text, without that prefix.
    pub attributes: BTreeMap<String, String>,
}

fn kind_of(mode: u32) -> FileKind {
    match FileType::from_raw_mode(mode) {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Directory,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    }
}

/// Each takes a `user` as [`Self::write_file_as`] does.
impl Sandbox {
    /// Describes a path.
    pub fn details(
        &self,
        user: Option<&str>,
        path: impl AsRef<Path>,
    ) -> Result<FileDetails, Error> {
        let only = self.details_below(user, path, 0)?.pop();
        only.ok_or_else(|| self.session.out_of_turn())
    }

    /// Describes all that is up to `depth` levels below a directory, sorted by path. It fails if that
    /// exceeds the ceiling on a diff's bytes.
    pub fn details_below(
        &self,
        user: Option<&str>,
        directory: impl AsRef<Path>,
        depth: u32,
    ) -> Result<Vec<FileDetails>, Error> {
        let (_active, user) = (self.activity.begin()?, user.map(check_user).transpose()?);
        let root: PathBuf = Session::locate(directory.as_ref())?.components().collect();
        let question = (user, Query::Details(root.as_os_str().as_bytes(), depth));
        // Each path gets the root as its start.
        let max_bytes = self.ceilings().changes_bytes / (1 + root.as_os_str().len() as u64 / 256);
        let max_bytes = if depth == 0 { MAX_ONE_BYTES } else { max_bytes };
        let strings = |it: &Details| 2 * it.attributes.len();
        let all = self.session.ask(question, (max_bytes, strings), Duration::MAX);
        let describe = |details: Details| {
            let Details { path, mode, size, owner: [owner, group], modified, .. } = details;
            let (kind, below) = (kind_of(mode), self.relative_path(path)?);
            Ok(FileDetails {
                path: root.components().chain(below.components()).collect(),
                kind,
                mode: mode & 0o7777,
                size,
                owner,
                group,
                modified_at: SystemTime::UNIX_EPOCH + Duration::from_nanos(modified),
                target: (kind == FileKind::Symlink)
                    .then(|| OsString::from_vec(details.target).into()),
                target_kind: details.target_mode.map(kind_of),
                attributes: details.attributes.into_iter().collect(),
            })
        };
        all.map_err(blame_request)?.into_iter().map(describe).collect()
    }

    /// Makes a directory and its parents. It fails if the path exists.
    pub fn create_directory(
        &self,
        user: Option<&str>,
        path: impl AsRef<Path>,
    ) -> Result<(), Error> {
        self.edit_path(user, path.as_ref(), PathEdit::CreateDirectory)
    }

    /// Renames a file or a directory, and makes the new path's parents.
    pub fn rename(
        &self,
        user: Option<&str>,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
    ) -> Result<(), Error> {
        let to = Session::locate(to.as_ref())?;
        check_not_reserved("to", &to, self.recipe())?;
        self.edit_path(user, from.as_ref(), PathEdit::MoveTo(to.as_os_str().as_bytes()))
    }

    /// Sets extended attributes below `user.`, of 32 KiB in all.
    pub fn set_attributes(
        &self,
        user: Option<&str>,
        path: impl AsRef<Path>,
        attributes: impl IntoIterator<Item = (String, String)>,
    ) -> Result<(), Error> {
        let all = Vec::from_iter(attributes);
        let bytes: usize = all.iter().map(|(name, value)| name.len() + value.len() + 1).sum();
        if bytes > MAX_ATTRIBUTES_BYTES {
            return Err(Error::invalid("attributes", "they are larger than 32 KiB in all"));
        }
        self.edit_path(user, path.as_ref(), PathEdit::SetAttributes(all))
    }

    /// A user's home directory, as the guest's `/etc/passwd` has it.
    pub fn home(&self, user: Option<&str>) -> Result<PathBuf, Error> {
        let (_active, user) = (self.activity.begin()?, user.map(check_user).transpose()?);
        self.session
            .ask_one::<String>((user, Query::Home))
            .map(PathBuf::from)
            .map_err(blame_request)
    }

    fn edit_path(&self, user: Option<&str>, path: &Path, edit: PathEdit) -> Result<(), Error> {
        let (_active, user) = (self.activity.begin()?, user.map(check_user).transpose()?);
        let path = Session::locate(path)?;
        let request = Request::Edit(user, path.as_os_str().as_bytes(), edit);
        self.session.call(request).map(drop).map_err(blame_request)
    }

    /// Ends the sandbox if a path from the guest could lead out of the directory that it is in.
    pub(super) fn relative_path(&self, bytes: Vec<u8>) -> Result<PathBuf, Error> {
        let (has_nul, path) = (bytes.contains(&0), PathBuf::from(OsString::from_vec(bytes)));
        if has_nul || !path.components().all(|it| matches!(it, Component::Normal(_))) {
            return Err(self.session.broken("a malformed path"));
        }
        Ok(path)
    }
}
