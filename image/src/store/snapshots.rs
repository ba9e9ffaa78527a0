//! Places for an image's snapshots. What a snapshot folder holds is the caller's business.

use std::cmp::Reverse;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::lease::Claim;
use super::lock::Lock;
use super::scratch::Scratch;
use super::tenant_snapshots::tenant_of;
use super::{SNAPSHOTS, Store};
use crate::host::files;
use crate::progress::Steps;
use crate::{Error, Image, Progress, digest};

/// Hosts with different keys may share a store, so a new snapshot does not displace all others.
const ALWAYS_KEPT: usize = 3;
const KEPT_UNUSED_FOR: Duration = Duration::from_secs(24 * 3600);
/// A folder's modification time records its last use, coarsely, so that most runs write nothing.
const USE_RESOLUTION: Duration = Duration::from_secs(3600);

/// The place for one image's snapshot under one key.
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
    scratch: Scratch,
    _lock: Lock,
}

impl Store {
    /// The slot for `image` under `key`, which may be any text. Asking for it counts as using it.
    pub fn snapshot(&self, image: &Image, key: &str) -> SnapshotSlot {
        self.slot_in(&self.snapshots_folder(image), key)
    }

    pub(super) fn slot_in(&self, folder: &Path, key: &str) -> SnapshotSlot {
        let name = digest::of_parts([key.as_bytes()]);
        let path = folder.join(digest::hex(&name));
        note_use(&path);
        SnapshotSlot { store: self.clone(), path }
    }

    pub(super) fn snapshots_folder(&self, image: &Image) -> PathBuf {
        self.path.join(SNAPSHOTS).join(digest::hex(image.digest()))
    }
}

impl SnapshotSlot {
    /// Where the snapshot's folder is once it is published. If it exists, it is complete.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// When its files were last written. `None` if it is empty.
    pub fn made_at(&self) -> Option<SystemTime> {
        let children = files::children(&self.path).ok()?;
        let all = children.iter().filter_map(|path| path.symlink_metadata().ok());
        all.filter(|it| it.is_file()).filter_map(|it| it.modified().ok()).max()
    }

    /// Waits for other builders of this slot. One may have filled it, so look again afterwards.
    pub fn lock(&self, progress: &dyn Progress) -> Result<SlotGuard, Error> {
        let lock =
            Lock::for_building(&lock_path(&self.path), "this snapshot", &Steps::new(progress))?;
        let scratch = Scratch::new(&self.store)?;
        let staging = scratch.create_folder("staged")?;
        Ok(SlotGuard { slot: self.clone(), staging, scratch, _lock: lock })
    }
}

impl SlotGuard {
    /// An empty folder to write the snapshot into.
    pub fn staging(&self) -> &Path {
        &self.staging
    }

    /// Flushes the staged folder and renames it into the slot, in place of any older one. Then
    /// drops the image's snapshots that are neither among the last three used nor used for a day.
    /// Each tenant's are counted apart.
    pub fn publish(self) -> Result<(), Error> {
        // Publishing flushes too, but by then others wait for the lock.
        files::sync_tree(&self.staging)?;
        let _lock = self.slot.store.lock_catalog()?;
        self.scratch.publish(&self.staging, &self.slot.path)?;
        mark_used(&self.slot.path);
        self.drop_stale_siblings()
    }

    fn drop_stale_siblings(&self) -> Result<(), Error> {
        let folder = self.slot.path.parent().expect("a slot is inside its image's folder");
        let mut snapshots: Vec<_> = files::children(folder)?
            .into_iter()
            .filter(|path| path.is_dir() && tenant_of(path) == tenant_of(&self.slot.path))
            .filter_map(|path| Some((last_use(&path)?, path)))
            .collect();
        snapshots.sort_by_key(|(used, _)| Reverse(*used));
        for (used, path) in snapshots.iter().skip(ALWAYS_KEPT) {
            if is_older(*used, KEPT_UNUSED_FOR)
                && *path != self.slot.path
                && let Some(_claim) = Claim::unless_leased(path)?
            {
                self.scratch.discard(path)?;
                files::remove(&lock_path(path))?;
            }
        }
        Ok(())
    }
}

/// Records that a folder was used, unless that was recorded a short while ago.
pub(super) fn note_use(folder: &Path) {
    if last_use(folder).is_some_and(|used| is_older(used, USE_RESOLUTION)) {
        mark_used(folder);
    }
}

pub(super) fn lock_path(snapshot: &Path) -> PathBuf {
    snapshot.with_extension("lock")
}

pub(super) fn last_use(snapshot: &Path) -> Option<SystemTime> {
    snapshot.metadata().and_then(|folder| folder.modified()).ok()
}

pub(super) fn is_older(time: SystemTime, age: Duration) -> bool {
    time.elapsed().is_ok_and(|elapsed| elapsed > age)
}

fn mark_used(snapshot: &Path) {
    // A read-only store still serves its snapshots.
    let _ = File::open(snapshot).and_then(|folder| folder.set_modified(SystemTime::now()));
}
