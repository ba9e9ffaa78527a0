//! Removes store entries that are not in use and can be rebuilt.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::build_cache::BUILDS;
use super::lease::{is_leased, lock_for_removal};
use super::snapshots::{is_older, last_use, lock_path};
use super::temp::{self, TempDir};
use super::volumes::{BY_REQUEST, VOLUMES};
use super::{KERNELS, SNAPSHOTS, Store};
use crate::Error;
use crate::host::files;

/// Something that pruning removed, or would remove.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pruned {
    /// "scratch", "disk", "snapshot", "volume", "build" or "kernel".
    pub kind: &'static str,
    /// Its file or directory.
    pub path: PathBuf,
    /// The space that it took on the disk.
    pub size_bytes: u64,
}

impl Store {
    /// Removes what dead builds left, what no image refers to, and the snapshots, volumes, build
    /// cache and other releases' kernels that have gone unused for `unused_for`. Images are kept, as
    /// is anything that a [`Lease`](crate::Lease) depends on.
    pub fn prune(&self, unused_for: Duration) -> Result<Vec<Pruned>, Error> {
        Pruning { store: self, unused_for, dry_run: false, pruned: Vec::new() }.run()
    }

    /// What [`Self::prune`] would remove now.
    pub fn prunable(&self, unused_for: Duration) -> Result<Vec<Pruned>, Error> {
        Pruning { store: self, unused_for, dry_run: true, pruned: Vec::new() }.run()
    }
}

struct Pruning<'a> {
    store: &'a Store,
    unused_for: Duration,
    dry_run: bool,
    pruned: Vec<Pruned>,
}

impl Pruning<'_> {
    fn run(mut self) -> Result<Vec<Pruned>, Error> {
        let store = self.store;
        for (path, _lock) in TempDir::abandoned(store)? {
            self.record("scratch", &path);
            self.remove(&path)?;
        }

        let _lock = store.lock_catalog()?;
        store.unreferenced(&mut |kind, path| self.prune_entry(kind, path))?;
        for dir in subdirs(&store.path.join(SNAPSHOTS))? {
            self.snapshots_in(&dir)?;
        }
        self.volumes()?;
        for entry in subdirs(&store.path.join(BUILDS))? {
            if self.prune_if_stale("build", &entry)? {
                self.remove(&store.lock_path(BUILDS).join(entry.file_name().unwrap_or_default()))?;
            }
        }
        let current = store.current_kernel_dirs();
        for kernel in subdirs(&store.path.join(KERNELS))? {
            if !current.contains(&kernel) {
                self.prune_if_stale("kernel", &kernel)?;
            }
        }
        Ok(self.pruned)
    }

    fn volumes(&mut self) -> Result<(), Error> {
        let volumes = self.store.path.join(VOLUMES);
        for volume in subdirs(&volumes)?.iter().filter(|it| !it.ends_with(BY_REQUEST)) {
            if !self.prune_if_stale("volume", volume)? {
                self.snapshots_in(&volume.join(SNAPSHOTS))?;
            }
        }
        for lookup in files::children(&volumes.join(BY_REQUEST))? {
            if fs::read_to_string(&lookup).is_ok_and(|hex| !volumes.join(hex.trim()).exists()) {
                self.remove(&lookup)?;
            }
        }
        Ok(())
    }

    fn snapshots_in(&mut self, dir: &Path) -> Result<(), Error> {
        // Skip a directory that a dry run has already counted, or that is leased as a whole.
        if self.pruned.iter().any(|it| it.path == dir) || is_leased(dir)? {
            return Ok(());
        }
        for snapshot in subdirs(dir)? {
            if self.prune_if_stale("snapshot", &snapshot)? {
                self.remove(&lock_path(&snapshot))?;
            }
        }
        Ok(())
    }

    fn prune_if_stale(&mut self, kind: &'static str, dir: &Path) -> Result<bool, Error> {
        if last_use(dir).is_some_and(|used| is_older(used, self.unused_for))
            && let Some(_locks) = lock_for_removal(dir)?
        {
            return self.prune_entry(kind, dir).map(|()| true);
        }
        Ok(false)
    }

    fn prune_entry(&mut self, kind: &'static str, path: &Path) -> Result<(), Error> {
        self.record(kind, path);
        if self.dry_run { Ok(()) } else { temp::remove_atomically(self.store, path) }
    }

    fn remove(&self, path: &Path) -> Result<(), Error> {
        if self.dry_run { Ok(()) } else { files::remove(path) }
    }

    fn record(&mut self, kind: &'static str, path: &Path) {
        // A dead build may have left a directory that cannot be listed. It can still be removed.
        let size_bytes = files::disk_usage(path);
        self.pruned.push(Pruned { kind, path: path.into(), size_bytes });
    }
}

fn subdirs(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut paths = files::children(dir)?;
    paths.retain(|path| path.is_dir() && !path.is_symlink());
    Ok(paths)
}
