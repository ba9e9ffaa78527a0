//! Paused sandboxes and named snapshots in the store: finding, adding and removing them, within
//! each tenant's quota.

mod identity;
mod manifest;
mod opened;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use oncevm_image::{
    SavedGuard, SavedKind, SavedSlot, Store, TempDir, TenantLock, shared_disk_usage,
};

pub use self::identity::{Lifecycle, OnTimeout, SandboxSecret};
pub use self::manifest::SavedSandbox;
pub(crate) use self::manifest::{FORMAT, MANIFEST, Manifest};
pub(crate) use self::opened::{BASELINE, CONTEXTS, FILES, Opened, PROCESSES, own_size};
use crate::admission::disk_shares::free_mib;
use crate::admission::tenants::Tenants;
use crate::{Error, lock};

const DEFAULT_MAX_SAVED: usize = 1000;
/// The default share's floor on a large disk: room for a large image and a project.
const MIN_DEFAULT_MIB: u64 = 8 << 10;
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_NAME: usize = 64;
/// An executor's name, a dot and 32 digits.
const MAX_ID: usize = 96;
const IN_USE: Error = Error::Overloaded { reason: "that sandbox is running, or is being resumed" };

pub(crate) struct Catalog {
    store: Store,
    tenants: Tenants,
    pub(crate) retention: Duration,
    /// When the executor started.
    free_mib: u64,
    last_sweep: Mutex<Option<Instant>>,
    /// The snapshots that sandboxes run from, by their directory and when they were saved.
    opened: Mutex<HashMap<(PathBuf, u64), Weak<Opened>>>,
}

/// Names one of a tenant's paused sandboxes or snapshots.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    pub(crate) tenant: &'a str,
    pub(crate) kind: SavedKind,
    pub(crate) name: &'a str,
}

/// How a new version is added.
#[derive(Clone, Copy)]
pub(crate) struct Admit {
    pub(crate) may_replace: bool,
    pub(crate) checks_quota: bool,
}

impl Key<'_> {
    fn unknown(self) -> Error {
        let name = self.name.chars().take(MAX_ID).collect();
        match self.kind {
            SavedKind::Sandbox => Error::UnknownSandbox { id: name },
            SavedKind::Snapshot => Error::UnknownSnapshot { name },
        }
    }
}

impl Catalog {
    pub(crate) fn new(store: &Store, tenants: &Tenants, retention: Duration) -> Self {
        let (store, tenants, free_mib) = (store.clone(), tenants.clone(), free_mib(store.path()));
        Self {
            store,
            tenants,
            retention,
            free_mib,
            last_sweep: Mutex::default(),
            opened: Mutex::default(),
        }
    }

    /// `None` for a name that nothing can have.
    fn slot(&self, Key { tenant, kind, name }: Key) -> Option<SavedSlot> {
        let name = match kind {
            SavedKind::Sandbox => is_name(name, MAX_ID).then(|| name.to_owned()),
            SavedKind::Snapshot => snapshot_name(name).ok(),
        };
        name.map(|name| self.store.saved_slot(tenant, kind, &name))
    }

    pub(crate) fn find(&self, key: Key) -> Result<SavedSandbox, Error> {
        let slot = self.slot(key).ok_or_else(|| key.unknown())?;
        match describe(&slot, key.kind)? {
            Some(saved) => Ok(saved),
            // It has not gone, so a client should ask again.
            None if slot.current()?.is_some() && !is_expired(&slot) => Err(IN_USE),
            None => Err(key.unknown()),
        }
    }

    /// One that cannot be read is left out, and [`Self::find`] says why.
    pub(crate) fn list(&self, tenant: &str, kind: SavedKind) -> Result<Vec<SavedSandbox>, Error> {
        let slots = self.store.saved_slots(tenant, kind)?;
        Ok(slots.iter().filter_map(|slot| describe(slot, kind).ok().flatten()).collect())
    }

    pub(crate) fn remove(&self, key: Key) -> Result<(), Error> {
        let (_turn, guard) = self.lock_existing(key)?;
        Ok(guard.remove()?)
    }

    /// For an executor whose owner never calls [`Self::remove_expired`].
    pub(crate) fn remove_expired_if_due(&self) {
        if lock(&self.last_sweep).is_none_or(|last| last.elapsed() > SWEEP_INTERVAL) {
            // What cannot be removed now is tried again.
            let _ = self.remove_expired();
        }
    }

    /// Removes those of every tenant that have expired, and what a crash has left of others.
    pub(crate) fn remove_expired(&self) -> Result<(), Error> {
        *lock(&self.last_sweep) = Some(Instant::now());
        for slot in self.store.all_saved_slots()?.iter().filter(|slot| is_expired(slot)) {
            let _turn = slot.lock_tenant()?;
            if is_expired(slot)
                && let Some(guard) = slot.try_lock()?
            {
                guard.remove()?;
            }
        }
        Ok(())
    }

    /// Fails if a new version could not be added now, so that a sandbox is not saved in vain.
    /// `staged` is that version, once it exists.
    pub(crate) fn check(
        &self,
        key: Key,
        admit: Admit,
        staged: Option<&Path>,
    ) -> Result<SavedSlot, Error> {
        let slot = self.slot(key).ok_or_else(bad_name)?;
        if !admit.may_replace && describe(&slot, key.kind)?.is_some() {
            let problem =
                format!("there is a snapshot named {:?}; replace or delete it", slot.name());
            return Err(Error::invalid("name", problem));
        }
        if admit.checks_quota {
            self.check_quota(key, &slot, staged)?;
        }
        Ok(slot)
    }

    /// The version that the new one replaces does not count.
    fn check_quota(&self, key: Key, slot: &SavedSlot, staged: Option<&Path>) -> Result<(), Error> {
        let mut others = self.store.saved_slots(key.tenant, SavedKind::Sandbox)?;
        others.extend(self.store.saved_slots(key.tenant, SavedKind::Snapshot)?);
        others.retain(|other| other != slot);
        let refuse = |limit: String| Error::QuotaExceeded {
            problem: format!("the tenant's paused sandboxes and snapshots {limit}; delete some"),
        };
        let max = self.tenants.setting(key.tenant, |it| it.max_saved).unwrap_or(DEFAULT_MAX_SAVED);
        if others.len() >= max && slot.current()?.is_none() {
            return Err(refuse(format!("have reached its max_saved of {max}")));
        }
        let Some(share) = self.share_mib(key.tenant) else { return Ok(()) };
        let versions = others.iter().filter_map(|other| other.current().ok().flatten());
        let mib = shared_disk_usage(versions.chain(staged.map(PathBuf::from))).div_ceil(1 << 20);
        if mib > share {
            return Err(refuse(format!("would take {mib} MiB, and its saved_mib is {share}")));
        }
        Ok(())
    }

    fn share_mib(&self, tenant: &str) -> Option<u64> {
        let (count, floor) = (self.tenants.count() as u64, MIN_DEFAULT_MIB.min(self.free_mib / 8));
        let default = (count > 1).then(|| (self.free_mib / 4 / count).max(floor));
        self.tenants.setting(tenant, |quota| quota.saved_mib).or(default)
    }

    /// Flushes `staged`, which is in `temp`, and makes it the latest version. `guard` gets a
    /// sandbox's guard, unless it has that already.
    pub(crate) fn publish(
        &self,
        key: Key,
        admit: Admit,
        (temp, staged): (&TempDir, &Path),
        guard: &mut Option<SavedGuard>,
    ) -> Result<SavedSandbox, Error> {
        temp.flush()?;
        let _turn = self.store.lock_saved(key.tenant)?;
        let slot = self.check(key, admit, Some(staged))?;
        let manifest = Manifest::read(staged)?.ok_or_else(|| key.unknown())?;
        let held = guard.take().map_or_else(|| slot.try_lock()?.ok_or(IN_USE), Ok)?;
        let published = guard.insert(held).publish(staged, temp);
        guard.take_if(|_| key.kind == SavedKind::Snapshot);
        published.map(|()| manifest.describe(&slot)).map_err(Error::from)
    }

    /// Links the latest version's files, so that they outlast it. Only one process at a time gets
    /// a paused sandbox, with its guard.
    pub(crate) fn open(&self, key: Key) -> Result<(Arc<Opened>, Option<SavedGuard>), Error> {
        let (_turn, guard) = self.lock_existing(key)?;
        let (slot, unknown) = (guard.slot(), || key.unknown());
        let version = slot.current()?.ok_or_else(unknown)?;
        let manifest = Manifest::read(&version)?.filter(|it| !it.time_left(slot).is_zero());
        let manifest = manifest.ok_or_else(unknown)?;
        if key.kind == SavedKind::Sandbox {
            return Ok((Opened::link(&self.store, &version, manifest)?.into(), Some(guard)));
        }
        slot.record_use();
        let id = (version, manifest.saved_at_ms);
        if let Some(opened) = lock(&self.opened).get(&id).and_then(Weak::upgrade) {
            return Ok((opened, None));
        }
        let opened = Arc::new(Opened::link(&self.store, &id.0, manifest)?);
        let mut all = lock(&self.opened);
        all.retain(|_, it| it.strong_count() > 0);
        all.insert(id, Arc::downgrade(&opened));
        Ok((opened, None))
    }

    /// It looks first, since a store that is read-only has no locks.
    fn lock_existing(&self, key: Key) -> Result<(TenantLock, SavedGuard), Error> {
        match self.slot(key) {
            Some(slot) if slot.current()?.is_some() => {
                Ok((slot.lock_tenant()?, slot.try_lock()?.ok_or(IN_USE)?))
            }
            _ => Err(key.unknown()),
        }
    }
}

/// A snapshot's name as it is stored.
pub fn snapshot_name(name: &str) -> Result<String, Error> {
    is_name(name, MAX_NAME).then(|| name.to_ascii_lowercase()).ok_or_else(bad_name)
}

fn is_name(name: &str, max: usize) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=max).contains(&name.len()) && name.chars().all(is_allowed) && !name.starts_with('.')
}

fn bad_name() -> Error {
    Error::invalid(
        "name",
        "it must be 1 to 64 letters, digits and \"-_.\", and not start with a dot",
    )
}

/// An empty one counts too.
fn is_expired(slot: &SavedSlot) -> bool {
    match slot.current() {
        Ok(Some(version)) => Manifest::read(&version)
            .is_ok_and(|manifest| manifest.is_some_and(|it| it.time_left(slot).is_zero())),
        Ok(None) => true,
        Err(_) => false,
    }
}

/// `None` if it is empty or has expired, or is a sandbox that is running.
fn describe(slot: &SavedSlot, kind: SavedKind) -> Result<Option<SavedSandbox>, Error> {
    let Some(version) = slot.current()? else { return Ok(None) };
    if kind == SavedKind::Sandbox && slot.is_locked() {
        return Ok(None);
    }
    match Manifest::read(&version)? {
        Some(manifest) => Ok(Some(manifest.describe(slot)).filter(|it| !it.time_left.is_zero())),
        // It has been replaced just now.
        None if slot.current()? != Some(version) => describe(slot, kind),
        None => Ok(None),
    }
}
