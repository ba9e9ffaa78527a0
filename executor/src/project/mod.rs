//! A host directory that is copied into a guest, and to which the guest's changes can be applied.

mod apply;
mod caches;
mod conversion;
mod git;
mod history;
mod ignores;
mod links;
mod moves;
mod patch;
mod patterns;
mod transaction;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use oncevm_protocol::paths;
use tempfile::TempDir;

use self::git::Repository;
use self::ignores::Ignores;
pub(crate) use self::moves::MovedDirectories;
pub(crate) use self::patch::{Blob, write_patch};
pub(crate) use self::patterns::add_patterns;
use crate::error::Context;
use crate::guest::Upload;
use crate::{Change, ChangeKind, Changes, Error, FileKind};

pub(crate) const MAX_DEPTH: usize = 128;

/// The files of a directory, as they were when it was opened. Give it to a job or a sandbox, and then
/// turn their [`Changes`] into a patch, or write them back.
#[derive(Debug)]
pub struct Project {
    /// Absolute, with all links resolved.
    root: PathBuf,
    /// The directory that holds `.git`, or else the root.
    top: PathBuf,
    /// By path relative to the root.
    entries: BTreeMap<PathBuf, Stamp>,
    ignores: Ignores,
    history: Option<History>,
}

/// The Git directories that the guest gets.
#[derive(Debug)]
struct History {
    directory: Arc<TempDir>,
    /// From the top of `directory`, each before what it holds.
    paths: Vec<PathBuf>,
}

/// The metadata that shows whether a file has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stamp {
    Directory,
    Other { inode: u64, mode: u32, size: u64, modified: (i64, i64) },
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        if metadata.is_dir() {
            return Self::Directory;
        }
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self::Other { inode: metadata.ino(), mode: metadata.mode(), size: metadata.len(), modified }
    }
}

impl Project {
    /// Lists the directory, without `.git` and without what Git would ignore. No link is followed.
    ///
    /// In a repository it needs `git`, which is prevented from running the repository's programs.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self, Error> {
        Self::list(directory.as_ref(), true)
    }

    /// Like [`Self::open`], but leaves out only `.git`.
    pub fn open_with_ignored(directory: impl AsRef<Path>) -> Result<Self, Error> {
        Self::list(directory.as_ref(), false)
    }

    /// Also gives the guest the repository's commits, branches, tags and index, so that `git status`
    /// and `git log` work there as they do here. Its credentials, hooks and stash stay on the host,
    /// and nothing that the guest does in `.git` comes back.
    ///
    /// Below the repository's top, the guest gets every commit, but only this directory's files.
    pub fn with_history(mut self) -> Result<Self, Error> {
        let problem = || format!("{} is not in a Git repository", self.root.display());
        let source =
            Repository::at(&self.top).ok_or_else(|| Error::invalid("history", problem()))?;
        let directory = tempfile::Builder::new()
            .prefix("oncevm-history-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir();
        let directory = directory.context("make a temporary directory")?;
        let is_copied = |path: &Path| {
            path.strip_prefix(&self.root)
                .is_ok_and(|it| self.entries.get(it) == Some(&Stamp::Directory))
        };
        history::export(&source, self.prefix(), directory.path(), &is_copied)?;
        let mut paths = Vec::new();
        for entry in ignore::WalkBuilder::new(directory.path()).standard_filters(false).build() {
            let entry = entry.map_err(std::io::Error::other).context("list the history")?;
            let path = entry.path().strip_prefix(directory.path()).ok();
            paths.extend(path.filter(|it| it.iter().any(is_git)).map(PathBuf::from));
        }
        self.history = Some(History { directory: directory.into(), paths });
        Ok(self)
    }

    /// Its directory, from the top of its repository.
    #[doc(hidden)]
    pub fn prefix(&self) -> &Path {
        self.root.strip_prefix(&self.top).unwrap_or("".as_ref())
    }

    fn list(directory: &Path, honours_ignores: bool) -> Result<Self, Error> {
        let root =
            directory.canonicalize().map_err(|cause| Error::host_file("open", directory, cause))?;
        let top = root.ancestors().find(|it| it.join(".git").exists()).unwrap_or(&root).to_owned();
        let ignores =
            if honours_ignores { Ignores::above(&root, &top)? } else { Ignores::default() };
        let mut project = Self { root, top, entries: BTreeMap::new(), ignores, history: None };
        let mut directories = vec![PathBuf::new()];
        while let Some(directory) = directories.pop() {
            let absolute = project.root.join(&directory);
            let unreadable = |cause| Error::host_file("list", &absolute, cause);
            project.ignores.enter(&absolute, absolute == project.root)?;
            for entry in absolute.read_dir().map_err(unreadable)? {
                let entry = entry.map_err(unreadable)?;
                let metadata = entry.metadata().map_err(unreadable)?;
                let is_ordinary = metadata.is_dir() || metadata.is_file() || metadata.is_symlink();
                if is_ordinary
                    && !is_git(&entry.file_name())
                    && !project.ignores.ignores(&entry.path(), 1, metadata.is_dir())
                {
                    let path = directory.join(entry.file_name());
                    directories.extend(metadata.is_dir().then(|| path.clone()));
                    project.entries.insert(path, Stamp::of(&metadata));
                }
            }
        }
        Ok(project)
    }

    pub(crate) fn uploads(&self) -> impl Iterator<Item = (PathBuf, Upload)> {
        let upload = |root: &Path, path: &PathBuf| (path.clone(), Upload::Host(root.join(path)));
        let history = self.history.iter().flat_map(move |History { directory, paths }| {
            paths.iter().map(move |path| upload(directory.path(), path))
        });
        self.entries.keys().map(move |path| upload(&self.root, path)).chain(history)
    }

    /// What must last for as long as [`Self::uploads`] are used.
    pub(crate) fn temporary_files(&self) -> Option<Arc<TempDir>> {
        self.history.as_ref().map(|history| history.directory.clone())
    }

    /// A guest that has the history changes `.git` with almost every command of Git.
    fn is_history(&self, path: &Path) -> bool {
        self.history.is_some() && path.iter().any(is_git)
    }

    /// The changes in `/workspace` that [`Self::patch`] and [`Self::apply`] skip: those to ignored
    /// paths and tools' caches, except where one of the project's files was moved to such a path.
    pub fn left_out<'a>(&self, changes: &'a Changes) -> Vec<&'a Change> {
        let (moved, omits) = (self.moved_to_ignored(changes), self.omits(changes));
        let is_left_out = |change: &&Change| {
            below_workspace(change)
                .is_some_and(|it| !moved.contains_key(it) && !self.is_history(it))
                && omits(change)
        };
        changes.list.iter().filter(is_left_out).collect()
    }

    /// Whether a change is outside `/workspace`, or to a path that the project ignores.
    pub fn leaves_out(&self, change: &Change) -> bool {
        let Some(path) = below_workspace(change).filter(|it| !self.is_history(it)) else {
            return true;
        };
        // A deeper path is refused anyway, and would be slow to match.
        path.iter().count() <= MAX_DEPTH && {
            let is_new =
                |path: &&Path| path.file_name().is_some() && !self.entries.contains_key(*path);
            let new = path.ancestors().take_while(is_new).count();
            self.ignores.ignores(&self.root.join(path), new, change.kind == FileKind::Directory)
        }
    }

    /// The changes that concern the project, each checked against what the directory holds now.
    fn select<'a>(&self, changes: &'a Changes) -> Result<BTreeMap<&'a Path, &'a Change>, Error> {
        if changes.is_truncated && !changes.lacks_only_content {
            let problem = "the changes are truncated, so some would be missing".into();
            return Err(Error::Changes { problem });
        }
        let mut selected = BTreeMap::new();
        let (moved, omits) = (self.moved_to_ignored(changes).into_values(), self.omits(changes));
        for change in changes.list.iter().filter(|change| !omits(change)).chain(moved) {
            let path = below_workspace(change).unwrap_or(&change.path);
            let is_complete = match (change.change, change.kind) {
                (_, FileKind::Other) => {
                    return Err(refusal(path, "it is a device, a FIFO or a socket"));
                }
                (ChangeKind::Deleted, _) | (_, FileKind::Directory) => true,
                (_, FileKind::File) => change.content.is_some(),
                (_, FileKind::Symlink) => change
                    .target
                    .as_ref()
                    .is_some_and(|it| (1..4096).contains(&it.as_os_str().len())),
            };
            let is_name = |part| matches!(part, Component::Normal(name) if name.len() <= 255);
            if !is_complete {
                return Err(refusal(path, "the diff lacks its content"));
            } else if !path.components().all(is_name) || path.iter().count() > MAX_DEPTH {
                return Err(refusal(
                    path,
                    "it has .., a name over 255 bytes, or over 128 directories",
                ));
            }
            // Skip the deletion of a file that the job added separately and the project does not
            // have.
            if change.change != ChangeKind::Deleted || self.entries.contains_key(path) {
                selected.insert(path, change);
            }
        }
        self.check_paths(&selected).map(|()| selected)
    }

    fn check_paths(&self, all: &BTreeMap<&Path, &Change>) -> Result<(), Error> {
        all.iter().try_for_each(|(path, change)| self.check_path(path, change, all))
    }

    fn check_path(
        &self,
        path: &Path,
        change: &Change,
        all: &BTreeMap<&Path, &Change>,
    ) -> Result<(), Error> {
        let mut was_reachable = true;
        for directory in path.ancestors().skip(1).filter(|it| it.file_name().is_some()) {
            let was_directory = self.entries.get(directory) == Some(&Stamp::Directory);
            let will_be_directory = all
                .get(directory)
                .map_or(was_directory || !self.entries.contains_key(directory), |it| {
                    it.kind == FileKind::Directory && it.change != ChangeKind::Deleted
                });
            let now = self.root.join(directory).symlink_metadata().ok();
            let is_in_the_way = now.is_some_and(|it| !it.is_dir())
                && (was_directory || !all.contains_key(directory));
            if is_in_the_way || (!will_be_directory && change.change != ChangeKind::Deleted) {
                return Err(refusal(path, "it lies behind a link or a file"));
            }
            was_reachable &= was_directory || !self.entries.contains_key(directory);
        }
        let now = was_reachable.then(|| self.root.join(path).symlink_metadata().ok()).flatten();
        match (self.entries.get(path), now.as_ref().map(Stamp::of)) {
            (then, now) if then == now.as_ref() => Ok(()),
            (None, Some(Stamp::Directory)) if change.kind == FileKind::Directory => Ok(()),
            (None, _) if self.leaves_out(change) => {
                Err(refusal(path, "it would replace an ignored file, which was not copied"))
            }
            _ => Err(refusal(path, "it has changed here since it was copied")),
        }
    }
}

fn below_workspace(change: &Change) -> Option<&Path> {
    change.path.strip_prefix(paths::WORKSPACE).ok().filter(|path| *path != "")
}

/// A file system may ignore case.
pub(crate) fn is_git(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

fn refusal(path: &Path, problem: &str) -> Error {
    Error::Changes { problem: format!("cannot take the change to {path:?}: {problem}") }
}

#[cfg(test)]
mod tests;
