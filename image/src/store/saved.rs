//! Saved sandboxes and named snapshots. Unlike the rest of the store, they cannot be made again.
//!
//! Each is a directory of numbered versions, of which the highest counts. A version appears by one
//! rename, after it has been flushed, so a crash leaves either the old one or the new one.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Store;
use super::lock::Lock;
use super::temp::TempDir;
use crate::error::{Context, Error};
use crate::host::files;

const SAVED: &str = "saved";
/// In the directory of a paused sandbox that has been resumed since.
const RESUMED: &str = "resumed";

/// What was saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedKind {
    /// A paused sandbox, by its id.
    Sandbox,
    /// A snapshot, by its name.
    Snapshot,
}

/// The place of one saved sandbox or snapshot, which may be empty.
#[derive(Clone, Debug)]
pub struct SavedSlot {
    dir: PathBuf,
    store: Store,
}

/// The right to change a slot. No other thread or process has it meanwhile.
#[derive(Debug)]
pub struct SavedGuard {
    slot: SavedSlot,
    _lock: Lock,
}

/// Held while anything of one tenant's is added or removed.
#[derive(Debug)]
pub struct TenantLock(#[allow(dead_code, reason = "it unlocks on drop")] Lock);

impl SavedKind {
    fn dir_name(self) -> &'static str {
        match self {
            Self::Sandbox => "sandboxes",
            Self::Snapshot => "snapshots",
        }
    }
}

impl Store {
    /// `name` must be usable as a file's name.
    pub fn saved_slot(&self, tenant: &str, kind: SavedKind, name: &str) -> SavedSlot {
        SavedSlot {
            dir: self.saved_dir(tenant).join(kind.dir_name()).join(name),
            store: self.clone(),
        }
    }

    /// The tenant's slots of one kind, sorted by name.
    pub fn saved_slots(&self, tenant: &str, kind: SavedKind) -> Result<Vec<SavedSlot>, Error> {
        self.slots_in(&self.saved_dir(tenant), kind)
    }

    /// The slots of every tenant.
    pub fn all_saved_slots(&self) -> Result<Vec<SavedSlot>, Error> {
        let mut slots = Vec::new();
        for dir in files::children(&self.path.join(SAVED))? {
            slots.extend(self.slots_in(&dir, SavedKind::Sandbox)?);
            slots.extend(self.slots_in(&dir, SavedKind::Snapshot)?);
        }
        Ok(slots)
    }

    /// Serializes the checks of a tenant's quota with what they admit.
    pub fn lock_saved(&self, tenant: &str) -> Result<TenantLock, Error> {
        self.lock_saved_in(&self.saved_dir(tenant))
    }

    fn lock_saved_in(&self, dir: &Path) -> Result<TenantLock, Error> {
        let key = dir.file_name().unwrap_or_default().display();
        Lock::blocking(&self.lock_path(&format!("saved-{key}"))).map(TenantLock)
    }

    fn saved_dir(&self, tenant: &str) -> PathBuf {
        self.path.join(SAVED).join(format!("{:.32}", blake3::hash(tenant.as_bytes()).to_hex()))
    }

    fn slots_in(&self, dir: &Path, kind: SavedKind) -> Result<Vec<SavedSlot>, Error> {
        let dirs = files::children(&dir.join(kind.dir_name()))?.into_iter();
        Ok(dirs.map(|dir| SavedSlot { dir, store: self.clone() }).collect())
    }
}

/// The disk space of the files in these directories. A file that several have counts once.
pub fn shared_disk_usage(dirs: impl IntoIterator<Item = PathBuf>) -> u64 {
    let (mut seen, mut bytes) = (HashSet::new(), 0);
    for file in dirs.into_iter().flat_map(fs::read_dir).flatten().flatten() {
        let metadata = file.metadata().ok().filter(|it| seen.insert(it.ino()));
        bytes += metadata.map_or(0, |it| it.blocks() * 512);
    }
    bytes
}

impl PartialEq for SavedSlot {
    fn eq(&self, other: &Self) -> bool {
        self.dir == other.dir
    }
}

impl SavedSlot {
    /// Takes [`Store::lock_saved`] for its tenant.
    pub fn lock_tenant(&self) -> Result<TenantLock, Error> {
        self.store.lock_saved_in(self.dir.ancestors().nth(2).expect("a slot has a tenant"))
    }

    /// The sandbox's id, or the snapshot's name.
    pub fn name(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// The directory of its latest version.
    pub fn current(&self) -> Result<Option<PathBuf>, Error> {
        Ok(self.versions()?.into_iter().max().map(|it| self.dir.join(it.to_string())))
    }

    /// When it was last saved, or [used](Self::record_use).
    pub fn last_use(&self) -> Option<SystemTime> {
        self.dir.metadata().and_then(|it| it.modified()).ok()
    }

    /// It does nothing in a store that is read-only.
    pub fn record_use(&self) {
        let _ = File::open(&self.dir).and_then(|dir| dir.set_modified(SystemTime::now()));
    }

    /// Whether it has been [resumed](SavedGuard::record_resumption) since it was last saved.
    pub fn was_resumed(&self) -> bool {
        self.dir.join(RESUMED).exists()
    }

    /// Whether anyone has its guard. It does not keep anyone from getting that.
    pub fn is_locked(&self) -> bool {
        let _turn = Lock::blocking(&self.store.lock_path(SAVED));
        File::open(&self.dir)
            .is_ok_and(|dir| matches!(Lock::try_new(dir), Err(TryLockError::WouldBlock)))
    }

    /// `None` if somebody else has the guard. The slot's directory goes again if it stays empty.
    pub fn try_lock(&self) -> Result<Option<SavedGuard>, Error> {
        let _turn = Lock::blocking(&self.store.lock_path(SAVED))?;
        loop {
            let mut builder = fs::DirBuilder::new();
            builder.recursive(true).mode(0o700).create(&self.dir).context("create", &self.dir)?;
            let dir = match File::open(&self.dir) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                dir => dir.context("open", &self.dir)?,
            };
            let inode = dir.metadata().context("inspect", &self.dir)?.ino();
            match Lock::try_new(dir) {
                Ok(_lock) if self.dir.metadata().is_ok_and(|it| it.ino() == inode) => {
                    return Ok(Some(SavedGuard { slot: self.clone(), _lock }));
                }
                // Its last holder has removed it.
                Ok(_) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(cause)) => return Err(cause).context("lock", &self.dir),
            }
        }
    }

    fn versions(&self) -> Result<Vec<u64>, Error> {
        let number = |path: &PathBuf| path.file_name()?.to_str()?.parse().ok();
        Ok(files::children(&self.dir)?.iter().filter_map(number).collect())
    }
}

impl SavedGuard {
    /// What it guards.
    pub fn slot(&self) -> &SavedSlot {
        &self.slot
    }

    /// Makes `staged`, which has been [flushed](TempDir::flush), the latest version. The older ones
    /// are moved to `trash`, since freeing their space takes time.
    pub fn publish(&self, staged: &Path, trash: &TempDir) -> Result<(), Error> {
        let (dir, older) = (&self.slot.dir, self.slot.versions()?);
        let target = dir.join((older.iter().max().unwrap_or(&0) + 1).to_string());
        fs::rename(staged, &target).context("publish", &target)?;
        let _ = fs::remove_file(dir.join(RESUMED));
        // The directories above it may be new too.
        let mut changed = dir.ancestors().take(if older.is_empty() { 5 } else { 1 });
        changed.try_for_each(files::sync)?;
        for name in older.iter().map(u64::to_string) {
            let _ = fs::rename(dir.join(&name), trash.path().join(name));
        }
        Ok(())
    }

    /// Replaces one file of the latest version.
    pub fn replace_file(&self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let Some(version) = self.slot.current()? else { return Ok(()) };
        let temp = self.slot.store.temp_dir()?;
        let staged = temp.path().join(name);
        fs::write(&staged, bytes).context("write", &staged)?;
        temp.publish(&staged, &version.join(name))
    }

    /// Notes that the sandbox runs on from its latest version. It is not flushed.
    pub fn record_resumption(&self) -> Result<(), Error> {
        let path = self.slot.dir.join(RESUMED);
        self.slot.record_use();
        File::create(&path).map(drop).context("create", &path)
    }

    /// The older versions go first, so that none counts again if this is interrupted.
    pub fn remove(self) -> Result<(), Error> {
        let (dir, mut versions) = (&self.slot.dir, self.slot.versions()?);
        versions.sort_unstable();
        let removed = dir.join("removed");
        for version in versions {
            files::remove(&removed)?;
            fs::rename(dir.join(version.to_string()), &removed).context("remove", dir)?;
        }
        files::remove(dir)?;
        dir.parent().map_or(Ok(()), files::sync)
    }
}

impl Drop for SavedGuard {
    fn drop(&mut self) {
        // It fails unless the directory is empty.
        let _ = fs::remove_dir(&self.slot.dir);
    }
}
