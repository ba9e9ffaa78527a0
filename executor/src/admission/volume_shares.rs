//! Each tenant's share of the store's disk for package volumes. Its old ones make room for its new.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use oncevm_image::{Lease, Store, Volume};

use crate::admission::quota::Account;
use crate::{Error, lock};

/// What one of very many tenants still gets, if the disk is large: a full volume and its snapshot.
const MIN_DEFAULT_MIB: u64 = 2048;

/// A tenant, and a volume's folder.
type Key = (String, PathBuf);

pub(crate) struct VolumeShares {
    store: Store,
    /// In MiB, for the tenants that were given a share.
    given_mib: HashMap<String, u64>,
    /// For each of the others, if there are several tenants.
    default_mib: Option<u64>,
    /// How many jobs and sandboxes have each.
    in_use: Mutex<HashMap<Key, usize>>,
}

/// Keeps a volume from being replaced, until it is dropped.
pub(crate) struct VolumeUse {
    shares: Arc<VolumeShares>,
    key: Key,
}

impl VolumeShares {
    pub(crate) fn new(
        store: &Store,
        tenants: &HashMap<String, Account>,
        free_mib: u64,
    ) -> Arc<Self> {
        let given = |(name, it): (&String, &Account)| Some((name.clone(), it.quota.volumes_mib?));
        let equal_part = || free_mib / 4 / tenants.len() as u64;
        Arc::new(Self {
            store: store.clone(),
            given_mib: tenants.iter().filter_map(given).collect(),
            default_mib: (tenants.len() > 1)
                .then(|| equal_part().max(MIN_DEFAULT_MIB.min(free_mib / 8))),
            in_use: Mutex::default(),
        })
    }

    fn share_bytes(&self, tenant: &str) -> Option<u64> {
        Some(self.given_mib.get(tenant).copied().or(self.default_mib)?.saturating_mul(1 << 20))
    }

    fn is_in_use(&self, tenant: &str, folder: &Path) -> bool {
        lock(&self.in_use).contains_key(&(tenant.into(), folder.into()))
    }

    /// Fails if a new volume could replace none of the tenant's.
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

    /// Makes it one of the tenant's, and the one that it used last. `None` if it has no bound.
    pub(crate) fn begin_use(
        self: &Arc<Self>,
        tenant: &str,
        volume: Option<&Volume>,
    ) -> Option<VolumeUse> {
        let volume = volume.filter(|_| self.share_bytes(tenant).is_some())?;
        // A read-only store still serves.
        let _ = volume.record_owner(tenant);
        let key = (tenant.to_owned(), volume.dir().to_owned());
        *lock(&self.in_use).entry(key.clone()).or_default() += 1;
        Some(VolumeUse { shares: self.clone(), key })
    }

    /// Counts a volume that was just found or made while `prepare` makes its snapshot. Then, even
    /// if that failed, gives up the tenant's oldest until the rest fit its share. `release` must
    /// let go of the idle pools of a volume's folder, which have leases on it.
    pub(crate) fn admit<T>(
        self: &Arc<Self>,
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
            // One that cannot go now stays the tenant's, and goes at a later installation.
            if self.store.release_volume(old, tenant).unwrap_or(false) {
                total -= old.size_bytes;
            }
        }
        prepared
    }
}

impl Drop for VolumeUse {
    fn drop(&mut self) {
        let mut in_use = lock(&self.shares.in_use);
        if let Some(count) = in_use.get_mut(&self.key) {
            *count -= 1;
        }
        in_use.retain(|_, count| *count > 0);
    }
}
