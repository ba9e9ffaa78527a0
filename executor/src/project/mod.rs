//! A folder of the host that a guest works on a copy of.

mod apply;
mod conversion;
mod git;
mod ignores;
mod links;
mod moves;
mod patch;
mod patterns;
mod transaction;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use oncevm_protocol::paths;

use self::ignores::Ignores;
use crate::guest::Upload;
use crate::{Change, ChangeKind, Changes, Error, FileKind};

const MAX_DEPTH: usize = 128;

/// The files of a folder, as they were when it was opened. Give it to a job or a sandbox, and then
/// turn their [`Changes`] into a patch, or write them back.
#[derive(Debug)]
pub struct Project {
    /// Absolute, with no link in it.
    root: PathBuf,
    /// The directory that holds `.git`, or else the root.
    top: PathBuf,
    /// By path below the root.
    entries: BTreeMap<PathBuf, Stamp>,
    ignores: Ignores,
}

/// Enough to notice that something has been changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stamp {
    Folder,
    Other { inode: u64, mode: u32, size: u64, modified: (i64, i64) },
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        if metadata.is_dir() {
            return Self::Folder;
        }
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self::Other { inode: metadata.ino(), mode: metadata.mode(), size: metadata.len(), modified }
    }
}

impl Project {
    /// Lists the folder, without `.git` and without what Git would ignore. No link is followed.
    ///
    /// In a repository it needs `git`, and lets that run none of the repository's programs.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::list(folder.as_ref(), true)
    }

    /// The same, but only `.git` is left out.
    pub fn open_with_ignored(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::list(folder.as_ref(), false)
    }

    fn list(folder: &Path, honours_ignores: bool) -> Result<Self, Error> {
        let root =
            folder.canonicalize().map_err(|cause| Error::host_file("open", folder, cause))?;
        let top = root.ancestors().find(|it| it.join(".git").exists()).unwrap_or(&root).to_owned();
        let ignores =
            if honours_ignores { Ignores::above(&root, &top)? } else { Ignores::default() };
        let mut project = Self { root, top, entries: BTreeMap::new(), ignores };
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            let whole = project.root.join(&folder);
            let unreadable = |cause| Error::host_file("list", &whole, cause);
            project.ignores.enter(&whole, whole == project.root)?;
            for entry in whole.read_dir().map_err(unreadable)? {
                let entry = entry.map_err(unreadable)?;
                let metadata = entry.metadata().map_err(unreadable)?;
                let is_ordinary = metadata.is_dir() || metadata.is_file() || metadata.is_symlink();
                if is_ordinary
                    && !is_git(&entry.file_name())
                    && !project.ignores.ignores(&entry.path(), 1, metadata.is_dir())
                {
                    let path = folder.join(entry.file_name());
                    folders.extend(metadata.is_dir().then(|| path.clone()));
                    project.entries.insert(path, Stamp::of(&metadata));
                }
            }
        }
        Ok(project)
    }

    pub(crate) fn uploads(&self) -> impl Iterator<Item = (PathBuf, Upload)> {
        self.entries.keys().map(|path| (path.clone(), Upload::Host(self.root.join(path))))
    }

    /// The changes in `/workspace` that [`Self::patch`] and [`Self::apply`] pass over. They are those
    /// to ignored paths, except for a file of the project's that was moved to one.
    pub fn left_out<'a>(&self, changes: &'a Changes) -> Vec<&'a Change> {
        let moved = self.moved_to_ignored(changes);
        let is_left_out = |change: &&Change| {
            below_workspace(change).is_some_and(|it| !moved.contains_key(it))
                && self.leaves_out(change)
        };
        changes.list.iter().filter(is_left_out).collect()
    }

    /// Whether a change is outside `/workspace`, or to a path that the project ignores.
    pub fn leaves_out(&self, change: &Change) -> bool {
        let Some(path) = below_workspace(change) else { return true };
        // Such a path is refused anyway, and would take long to match.
        path.iter().count() <= MAX_DEPTH && {
            let is_new =
                |path: &&Path| path.file_name().is_some() && !self.entries.contains_key(*path);
            let new = path.ancestors().take_while(is_new).count();
            self.ignores.ignores(&self.root.join(path), new, change.kind == FileKind::Directory)
        }
    }

    /// The changes that concern the project, each checked against what the folder holds now.
    fn select<'a>(&self, changes: &'a Changes) -> Result<BTreeMap<&'a Path, &'a Change>, Error> {
        if changes.is_truncated && !changes.lacks_only_content {
            let problem = "the changes are cut short, so a part of them would be missing".into();
            return Err(Error::Changes { problem });
        }
        let mut selected = BTreeMap::new();
        let moved = self.moved_to_ignored(changes).into_values();
        for change in changes.list.iter().filter(|change| !self.leaves_out(change)).chain(moved) {
            let path = below_workspace(change).unwrap_or(&change.path);
            let is_whole = match (change.change, change.kind) {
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
            if !is_whole {
                return Err(refusal(path, "the diff lacks its content"));
            } else if !path.components().all(is_name) || path.iter().count() > MAX_DEPTH {
                return Err(refusal(path, "it has .., a name over 255 bytes, or over 128 folders"));
            }
            // The deletion of what was given by itself, and is not the project's, means nothing here.
            if change.change != ChangeKind::Deleted || self.entries.contains_key(path) {
                selected.insert(path, change);
            }
        }
        self.check_places(&selected).map(|()| selected)
    }

    fn check_places(&self, all: &BTreeMap<&Path, &Change>) -> Result<(), Error> {
        all.iter().try_for_each(|(path, change)| self.check_place(path, change, all))
    }

    fn check_place(
        &self,
        path: &Path,
        change: &Change,
        all: &BTreeMap<&Path, &Change>,
    ) -> Result<(), Error> {
        let mut was_reachable = true;
        for folder in path.ancestors().skip(1).filter(|it| it.file_name().is_some()) {
            let was_folder = self.entries.get(folder) == Some(&Stamp::Folder);
            let will_be_folder =
                all.get(folder).map_or(was_folder || !self.entries.contains_key(folder), |it| {
                    it.kind == FileKind::Directory && it.change != ChangeKind::Deleted
                });
            let now = self.root.join(folder).symlink_metadata().ok();
            let is_in_the_way =
                now.is_some_and(|it| !it.is_dir()) && (was_folder || !all.contains_key(folder));
            if is_in_the_way || (!will_be_folder && change.change != ChangeKind::Deleted) {
                return Err(refusal(path, "it lies behind a link or a file"));
            }
            was_reachable &= was_folder || !self.entries.contains_key(folder);
        }
        let now = was_reachable.then(|| self.root.join(path).symlink_metadata().ok()).flatten();
        match (self.entries.get(path), now.as_ref().map(Stamp::of)) {
            (then, now) if then == now.as_ref() => Ok(()),
            (None, Some(Stamp::Folder)) if change.kind == FileKind::Directory => Ok(()),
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
fn is_git(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

fn refusal(path: &Path, problem: &str) -> Error {
    Error::Changes { problem: format!("cannot take the change to {path:?}: {problem}") }
}

#[cfg(test)]
mod tests;
