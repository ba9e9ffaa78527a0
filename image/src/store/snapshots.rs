//! Slots for an image's snapshots. The store does not interpret their contents.

use std::cmp::Reverse;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::lease::lock_for_removal;
use super::lock::Lock;
use super::temp::{self, TempDir};
use super::{SNAPSHOTS, Store};
use crate::host::files;
use crate::progress::Steps;
use crate::{Error, Image, Progress, digest};

pub(super) const TENANT_PREFIX: &str = "tenant-";

/// Hosts with different keys may share a store, so a new snapshot does not displace all others.
const ALWAYS_KEPT: usize = 3;
const KEPT_UNUSED_FOR: Duration = Duration::from_secs(24 * 3600);
/// A directory's modification time records its last use, coarsely, so that most runs write nothing.
const USE_RESOLUTION: Duration = Duration::from_secs(3600);

/// The location of one image's snapshot under one key.
#[derive(Clone, Debug)]
pub struct SnapshotSlot {
    pub(super) store: Store,
    pub(super) path: PathBuf,
}

/// The exclusive right to fill a [`SnapshotSlot`]. Dropping it discards what was staged.
#[derive(Debug)]
pub struct SlotGuard {
    slot: SnapshotSlot,
    staging: PathBuf,
    temp: TempDir,
    _lock: Lock,
}

impl Store {
    /// The slot for `image` under `key`, which may be any text. Asking for it counts as using it.
    pub fn snapshot(&self, image: &Image, key: &str) -> SnapshotSlot {
        self.slot_in(&self.snapshots_dir(image), key)
    }

    pub(super) fn slot_in(&self, dir: &Path, key: &str) -> SnapshotSlot {
        let path = dir.join(digest::file_name(key));
        record_use(&path);
        SnapshotSlot { store: self.clone(), path }
    }

    pub(super) fn snapshots_dir(&self, image: &Image) -> PathBuf {
        self.path.join(SNAPSHOTS).join(digest::hex(image.digest()))
    }
}

impl SnapshotSlot {
    /// Where the snapshot's directory is once it is published. If it exists, it is complete.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// When its files were last written. `None` if it is empty.
    pub fn made_at(&self) -> Option<SystemTime> {
        let children = files::children(&self.path).ok()?;
        let all = children.iter().filter_map(|path| path.symlink_metadata().ok());
        all.filter(|it| it.is_file()).filter_map(|it| it.modified().ok()).max()
    }

    /// Removes the snapshot, unless it has a [`Lease`](crate::Lease) on it.
    pub fn remove_unless_leased(&self) -> Result<(), Error> {
        let _lock = self.store.lock_catalog()?;
        remove_unless_leased(&self.store, &self.path)
    }

    /// Waits for other builders of this slot. One may have filled it, so look again afterwards.
    pub fn lock(&self, progress: &dyn Progress) -> Result<SlotGuard, Error> {
        let lock =
            Lock::for_building(&lock_path(&self.path), "this snapshot", &Steps::new(progress))?;
        let temp = self.store.temp_dir()?;
        let staging = temp.create_dir("staged")?;
        Ok(SlotGuard { slot: self.clone(), staging, temp, _lock: lock })
    }
}

impl SlotGuard {
    /// An empty directory to write the snapshot into.
    pub fn staging(&self) -> &Path {
        &self.staging
    }

    /// Flushes the staged directory and renames it into the slot, in place of any older one. Then
    /// removes the image's snapshots that have been unused for a day, except the three most
    /// recently used. Each tenant's are counted separately.
    pub fn publish(self) -> Result<(), Error> {
        // Publishing flushes too, but by then others wait for the lock.
        files::sync_tree(&self.staging)?;
        let _lock = self.slot.store.lock_catalog()?;
        self.temp.publish(&self.staging, &self.slot.path)?;
        mark_used(&self.slot.path);
        self.drop_stale_siblings()
    }

    fn drop_stale_siblings(&self) -> Result<(), Error> {
        let dir = self.slot.path.parent().expect("a slot is inside its image's directory");
        let mut snapshots: Vec<_> = files::children(dir)?
            .into_iter()
            .filter(|path| path.is_dir() && tenant_of(path) == tenant_of(&self.slot.path))
            .filter_map(|path| Some((last_use(&path)?, path)))
            .collect();
        snapshots.sort_by_key(|(used, _)| Reverse(*used));
        for (used, path) in snapshots.iter().skip(ALWAYS_KEPT) {
            if is_older(*used, KEPT_UNUSED_FOR) && *path != self.slot.path {
                remove_unless_leased(&self.slot.store, path)?;
            }
        }
        Ok(())
    }
}

/// The caller holds the catalog's lock.
fn remove_unless_leased(store: &Store, snapshot: &Path) -> Result<(), Error> {
    if snapshot.exists()
        && let Some(_locks) = lock_for_removal(snapshot)?
    {
        temp::remove_atomically(store, snapshot)?;
        files::remove(&lock_path(snapshot))?;
    }
    Ok(())
}

/// Records that a directory was used, unless that was recorded a short while ago.
pub(super) fn record_use(dir: &Path) {
    if last_use(dir).is_some_and(|used| is_older(used, USE_RESOLUTION)) {
        mark_used(dir);
    }
}

pub(super) fn lock_path(snapshot: &Path) -> PathBuf {
    snapshot.with_extension("lock")
}

pub(super) fn last_use(snapshot: &Path) -> Option<SystemTime> {
    snapshot.metadata().and_then(|dir| dir.modified()).ok()
}

pub(super) fn is_older(time: SystemTime, age: Duration) -> bool {
    time.elapsed().is_ok_and(|elapsed| elapsed > age)
}

pub(super) fn mark_used(snapshot: &Path) {
    // A read-only store still serves its snapshots.
    let _ = File::open(snapshot).and_then(|dir| dir.set_modified(SystemTime::now()));
}

/// The tenant's part of a snapshot's name, or `None` for a shared snapshot.
pub(super) fn tenant_of(snapshot: &Path) -> Option<&str> {
    Some(snapshot.file_name()?.to_str()?.strip_prefix(TENANT_PREFIX)?.split_once('-')?.0)
}
