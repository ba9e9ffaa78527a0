//! Frees the space of all that can be made again and is not in use.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::lease::Claim;
use super::scratch::{self, Scratch};
use super::snapshots::{is_older, last_use, lock_path};
use super::volumes::{BY_REQUEST, VOLUMES};
use super::{KERNELS, SNAPSHOTS, Store};
use crate::Error;
use crate::host::files;

/// Something that pruning removed, or would remove.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pruned {
    /// "scratch", "disk", "snapshot", "volume" or "kernel".
    pub kind: &'static str,
    /// Its file or folder.
    pub path: PathBuf,
    /// The space that it took on the disk.
    pub size_bytes: u64,
}

impl Store {
    /// Removes what dead builds left, what no image refers to, and the snapshots, volumes and
    /// other releases' kernels that have gone unused for `unused_for`. Every image stays, and so
    /// does whatever has a [`Lease`](crate::Lease) on it, holds one or is needed by one.
    pub fn prune(&self, unused_for: Duration) -> Result<Vec<Pruned>, Error> {
        Pruning { store: self, unused_for, is_dry: false, pruned: Vec::new() }.run()
    }

    /// What [`Self::prune`] would remove now.
    pub fn prunable(&self, unused_for: Duration) -> Result<Vec<Pruned>, Error> {
        Pruning { store: self, unused_for, is_dry: true, pruned: Vec::new() }.run()
    }
}

struct Pruning<'a> {
    store: &'a Store,
    unused_for: Duration,
    is_dry: bool,
    pruned: Vec<Pruned>,
}

impl Pruning<'_> {
    fn run(mut self) -> Result<Vec<Pruned>, Error> {
        let store = self.store;
        for (path, _claim) in Scratch::abandoned(store)? {
            self.record("scratch", &path);
            self.remove(&path)?;
        }

        let _lock = store.lock_catalog()?;
        store.unreferenced(&mut |kind, claim| self.take(kind, &claim))?;
        for folder in subfolders(&store.path.join(SNAPSHOTS))? {
            self.snapshots_in(&folder)?;
        }
        self.volumes()?;
        let current = store.current_kernel_folders();
        for kernel in subfolders(&store.path.join(KERNELS))? {
            if !current.contains(&kernel) {
                self.take_if_stale("kernel", &kernel)?;
            }
        }
        Ok(self.pruned)
    }

    fn volumes(&mut self) -> Result<(), Error> {
        let volumes = self.store.path.join(VOLUMES);
        for volume in subfolders(&volumes)?.iter().filter(|it| !it.ends_with(BY_REQUEST)) {
            if !self.take_if_stale("volume", volume)? {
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

    fn snapshots_in(&mut self, folder: &Path) -> Result<(), Error> {
        // A dry run still sees a folder that it has counted whole. One that is leased keeps all.
        if self.pruned.iter().any(|it| it.path == folder) || Claim::is_leased(folder)? {
            return Ok(());
        }
        for snapshot in subfolders(folder)? {
            if self.take_if_stale("snapshot", &snapshot)? {
                self.remove(&lock_path(&snapshot))?;
            }
        }
        Ok(())
    }

    fn take_if_stale(&mut self, kind: &'static str, folder: &Path) -> Result<bool, Error> {
        if last_use(folder).is_some_and(|used| is_older(used, self.unused_for))
            && let Some(claim) = Claim::unless_leased(folder)?
        {
            return self.take(kind, &claim).map(|()| true);
        }
        Ok(false)
    }

    fn take(&mut self, kind: &'static str, claim: &Claim) -> Result<(), Error> {
        self.record(kind, claim.path());
        if self.is_dry { Ok(()) } else { scratch::take_away(self.store, claim.path()) }
    }

    fn remove(&self, path: &Path) -> Result<(), Error> {
        if self.is_dry { Ok(()) } else { files::remove(path) }
    }

    fn record(&mut self, kind: &'static str, path: &Path) {
        // A dead build may have left a folder that cannot be listed. It can still be removed.
        let size_bytes = files::space_taken(path);
        self.pruned.push(Pruned { kind, path: path.into(), size_bytes });
    }
}

fn subfolders(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut paths = files::children(folder)?;
    paths.retain(|path| path.is_dir() && !path.is_symlink());
    Ok(paths)
}
