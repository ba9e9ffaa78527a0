//! Each tenant's share of the store's disk for package volumes. New volumes evict old ones.

use std::path::{Path, PathBuf};

use oncevm_image::{Lease, Store, Volume};

use super::ledger::{Claim, Ledger};
use super::tenants::Tenants;
use crate::Error;

/// The default share's floor on a large disk: room for a full volume and its snapshot.
const MIN_DEFAULT_MIB: u64 = 2048;

/// A tenant, and a volume's directory.
type Key = (String, PathBuf);

pub(crate) struct VolumeShares {
    store: Store,
    tenants: Tenants,
    /// When the executor started.
    free_mib: u64,
    /// How many jobs and sandboxes are using each volume.
    in_use: Ledger<Key>,
}

/// Protects a volume from eviction until it is dropped.
pub(crate) type VolumeUse = Claim<Key>;

impl VolumeShares {
    pub(crate) fn new(store: &Store, tenants: &Tenants, free_mib: u64) -> Self {
        Self { store: store.clone(), tenants: tenants.clone(), free_mib, in_use: Ledger::new() }
    }

    fn share_bytes(&self, tenant: &str) -> Option<u64> {
        let (count, floor) = (self.tenants.count() as u64, MIN_DEFAULT_MIB.min(self.free_mib / 8));
        let default = (count > 1).then(|| (self.free_mib / 4 / count).max(floor));
        let mib = self.tenants.setting(tenant, |quota| quota.volumes_mib).or(default)?;
        Some(mib.saturating_mul(1 << 20))
    }

    fn is_in_use(&self, tenant: &str, directory: &Path) -> bool {
        self.in_use.contains(&(tenant.into(), directory.into()))
    }

    /// Fails if the volumes in use already exceed the tenant's share.
    pub(crate) fn check_room(&self, tenant: &str) -> Result<(), Error> {
        let Some(share) = self.share_bytes(tenant) else { return Ok(()) };
        let owned = self.store.volumes_of(tenant)?;
        let in_use = owned.iter().filter(|it| self.is_in_use(tenant, &it.dir));
        if in_use.map(|it| it.size_bytes).sum::<u64>() > share {
            let reason = "the packages that the tenant is using fill its share of the disk";
            return Err(Error::Overloaded { reason });
        }
        Ok(())
    }

    /// Records the volume as the tenant's most recently used. Returns `None` if it has no limit.
    pub(crate) fn begin_use(&self, tenant: &str, volume: Option<&Volume>) -> Option<VolumeUse> {
        let volume = volume.filter(|_| self.share_bytes(tenant).is_some())?;
        // This fails on a read-only store, which is still usable.
        let _ = volume.record_owner(tenant);
        self.in_use.claim((tenant.into(), volume.dir().into()), 1, |_| None).ok()
    }

    /// Holds a volume while `prepare` makes its snapshot. Then, even if that failed, evicts the
    /// tenant's oldest volumes until the rest fit its share. `release` must close the idle pools of
    /// the volume in a directory, since they hold leases on it.
    pub(crate) fn admit<T>(
        &self,
        tenant: &str,
        volume: &Volume,
        prepare: impl FnOnce() -> T,
        release: impl Fn(&Path),
    ) -> T {
        let Some(share) = self.share_bytes(tenant) else { return prepare() };
        let _held = (Lease::hold(volume.dir()), self.begin_use(tenant, Some(volume)));
        let prepared = prepare();
        let owned = self.store.volumes_of(tenant).unwrap_or_default();
        let mut total: u64 = owned.iter().map(|it| it.size_bytes).sum();
        for old in owned.iter().filter(|it| !self.is_in_use(tenant, &it.dir)) {
            if total <= share {
                break;
            }
            if !old.is_shared {
                release(&old.dir);
            }
            // A volume that cannot be removed now is tried again at the next installation.
            if self.store.release_volume(old, tenant).unwrap_or(false) {
                total -= old.size_bytes;
            }
        }
        prepared
    }
}
