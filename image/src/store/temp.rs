//! Temporary directories in the store, and publishing from them.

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

/// A private directory under the store's `tmp/`. It is removed on drop, or by a later
/// [`Store::sweep`] if this process is killed.
#[derive(Debug)]
pub struct TempDir {
    path: PathBuf,
    /// A lock on the directory, which tells a sweep that its owner is alive.
    _lock: Lock,
}

impl Store {
    /// Sweeps what dead builds left, then creates an empty temporary directory.
    pub fn temp_dir(&self) -> Result<TempDir, Error> {
        let tmp = self.path.join(TMP);
        fs::create_dir_all(&tmp).context("create", &tmp)?;
        TempDir::sweep(self)?;

        // No sweep may see the directory after it is created but before it is locked.
        let _lock = Lock::blocking(&self.lock_path(TMP))?;
        let dir = tempfile::Builder::new().prefix(&boot_prefix()).tempdir_in(&tmp);
        let path = dir.context("create a directory in", &tmp)?.keep();
        files::set_mode(&path, 0o700)?;
        let dir = File::open(&path).context("open", &path)?;
        let lock = Lock::try_new(dir).map_err(io::Error::from).context("lock", &path)?;
        Ok(TempDir { path, _lock: lock })
    }
}

impl TempDir {
    /// Returns whether there was anything to remove.
    pub(super) fn sweep(store: &Store) -> Result<bool, Error> {
        let abandoned = Self::abandoned(store)?;
        let has_any = !abandoned.is_empty();
        for (path, _lock) in abandoned {
            drop(TempDir { path, _lock });
        }
        Ok(has_any)
    }

    /// The directories whose owners have died, each with a lock that keeps other sweeps away.
    pub(super) fn abandoned(store: &Store) -> Result<Vec<(PathBuf, Lock)>, Error> {
        let prefix = boot_prefix();
        let _lock = Lock::blocking(&store.lock_path(TMP))?;
        let dirs = files::children(&store.path.join(TMP))?.into_iter();
        Ok(dirs.filter_map(|path| Self::adopt_if_abandoned(path, &prefix)).collect())
    }

    fn adopt_if_abandoned(path: PathBuf, boot_prefix: &str) -> Option<(PathBuf, Lock)> {
        let dir = File::open(&path).ok()?;
        let is_local = path.file_name()?.to_string_lossy().starts_with(boot_prefix);
        let age = dir.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        if !is_local && age <= FOREIGN_WORK_LIFETIME {
            return None;
        }
        Some((path, Lock::try_new(dir).ok()?))
    }

    /// The directory's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The disk usage of its contents.
    pub fn size_bytes(&self) -> u64 {
        files::disk_usage(&self.path)
    }

    /// Flushes all that is in it to the disk.
    pub fn flush(&self) -> Result<(), Error> {
        files::sync_tree(&self.path)
    }

    /// Makes a directory in it.
    pub fn create_dir(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.path.join(name);
        fs::create_dir(&path).context("create", &path)?;
        Ok(path)
    }

    /// Flushes a staged file or directory and renames it to `target`. Files that it replaces stay
    /// readable through open descriptors.
    pub(super) fn publish(&self, staged: &Path, target: &Path) -> Result<(), Error> {
        files::sync_tree(staged)?;
        let parent = create_parent(target)?;
        let is_occupied = [ErrorKind::DirectoryNotEmpty, ErrorKind::AlreadyExists];
        match fs::rename(staged, target) {
            Err(cause) if is_occupied.contains(&cause.kind()) => {
                // Network file systems cannot exchange. There the target is absent for a moment.
                if renameat_with(CWD, staged, CWD, target, RenameFlags::EXCHANGE).is_err() {
                    fs::rename(target, self.path.join("replaced")).context("remove", target)?;
                    fs::rename(staged, target).context("publish", target)?;
                }
            }
            renamed => renamed.context("publish", target)?,
        }
        files::sync(parent)
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        // On failure, the next sweep tries again.
        let _ = files::remove(&self.path);
    }
}

/// Removes `path` so that no reader sees it half deleted, even on a full disk. The caller has
/// locked it, which keeps sweeps away, and holds the catalog's lock.
pub(super) fn remove_atomically(store: &Store, path: &Path) -> Result<(), Error> {
    let aside = store.path.join(TMP).join(format!("{}pruned", boot_prefix()));
    files::remove(if fs::rename(path, &aside).is_ok() { &aside } else { path })
}

fn boot_prefix() -> String {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{boot_id:.8}-")
}
