//! Folders for work in progress, and the way from there into the store.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::lock::Lock;
use super::{Store, TMP, create_parent};
use crate::error::{Context, Error};
use crate::host::files;

/// A store may be shared with a VM or another machine, whose locks we cannot see. Work from
/// another boot therefore counts as abandoned only at this age.
const FOREIGN_WORK_LIFETIME: Duration = Duration::from_secs(6 * 3600);

/// A private folder under `tmp/`. It is removed on drop, or by a later sweep if we are killed.
#[derive(Debug)]
pub(super) struct Scratch {
    path: PathBuf,
    /// The locked folder, which tells a sweep that its owner lives.
    _claim: Lock,
}

impl Scratch {
    /// Sweeps what dead builds left, then makes a new folder.
    pub(super) fn new(store: &Store) -> Result<Scratch, Error> {
        let tmp = store.path.join(TMP);
        fs::create_dir_all(&tmp).context("create", &tmp)?;
        Self::sweep(store)?;

        // No sweep may look at a folder between its creation and its claim.
        let _lock = Lock::brief(&store.lock_path(TMP))?;
        let folder = tempfile::Builder::new().prefix(&boot_prefix()).tempdir_in(&tmp);
        let path = folder.context("create a folder in", &tmp)?.keep();
        files::set_mode(&path, 0o700)?;
        let folder = File::open(&path).context("open", &path)?;
        let claim = Lock::if_free(folder).map_err(io::Error::from).context("lock", &path)?;
        Ok(Scratch { path, _claim: claim })
    }

    /// Returns whether there was anything to remove.
    pub(super) fn sweep(store: &Store) -> Result<bool, Error> {
        let abandoned = Self::abandoned(store)?;
        let has_any = !abandoned.is_empty();
        abandoned.into_iter().for_each(|(path, _claim)| drop(Scratch { path, _claim }));
        Ok(has_any)
    }

    /// The folders whose owners have died, each with a lock that keeps other sweeps away.
    pub(super) fn abandoned(store: &Store) -> Result<Vec<(PathBuf, Lock)>, Error> {
        let prefix = boot_prefix();
        let _lock = Lock::brief(&store.lock_path(TMP))?;
        let folders = files::children(&store.path.join(TMP))?.into_iter();
        Ok(folders.filter_map(|path| Self::adopt_if_abandoned(path, &prefix)).collect())
    }

    fn adopt_if_abandoned(path: PathBuf, boot_prefix: &str) -> Option<(PathBuf, Lock)> {
        let folder = File::open(&path).ok()?;
        let is_local = path.file_name()?.to_string_lossy().starts_with(boot_prefix);
        let age = folder.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        if !is_local && age <= FOREIGN_WORK_LIFETIME {
            return None;
        }
        Some((path, Lock::if_free(folder).ok()?))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn create_folder(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.path.join(name);
        fs::create_dir(&path).context("create", &path)?;
        Ok(path)
    }

    /// Flushes a staged file or folder and renames it to `target`. Whoever has the files that it
    /// replaces open keeps them unchanged.
    pub(super) fn publish(&self, staged: &Path, target: &Path) -> Result<(), Error> {
        files::sync_tree(staged)?;
        let parent = create_parent(target)?;
        match fs::rename(staged, target) {
            Err(cause)
                if matches!(
                    cause.kind(),
                    ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists
                ) =>
            {
                // Network file systems cannot exchange. There the target is absent for a moment.
                if renameat_with(CWD, staged, CWD, target, RenameFlags::EXCHANGE).is_err() {
                    self.discard(target)?;
                    fs::rename(staged, target).context("publish", target)?;
                }
            }
            renamed => renamed.context("publish", target)?,
        }
        files::sync(parent)
    }

    /// Takes a published folder away in one step, so that nobody finds a part of it.
    pub(super) fn discard(&self, folder: &Path) -> Result<(), Error> {
        let discarded = self.path.join("discarded");
        fs::rename(folder, &discarded).context("remove", folder)?;
        files::remove(&discarded)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What resists now falls to the next sweep.
        let _ = files::remove(&self.path);
    }
}

/// Like [`Scratch::discard`], but needs no free space. The caller has locked `path`, which keeps
/// sweeps away from it, and holds the catalog's lock.
pub(super) fn take_away(store: &Store, path: &Path) -> Result<(), Error> {
    let aside = store.path.join(TMP).join(format!("{}pruned", boot_prefix()));
    files::remove(if fs::rename(path, &aside).is_ok() { &aside } else { path })
}

fn boot_prefix() -> String {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{boot_id:.8}-")
}
