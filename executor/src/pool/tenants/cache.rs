//! The tenants' open pools, and the limit on their snapshots in the store.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex};
use std::time::SystemTime;

use oncevm_image::{Image, Packages};

use super::SnapshotPolicy;
use crate::lock;
use crate::pool::{MAX_WITH_VOLUMES, Pool, PoolFactory};

/// How many different package requests are remembered for one volume.
const MAX_REQUESTS: usize = 16;

pub(crate) struct Cache {
    pub(super) policy: SnapshotPolicy,
    pub(super) factory: PoolFactory,
    pub(super) state: Mutex<State>,
    /// Tells the renewing threads that `state` has changed.
    pub(super) changed: Condvar,
    /// Ends the renewals, and aborts their boots.
    pub(super) is_closed: Arc<AtomicBool>,
}

#[derive(Default)]
pub(super) struct State {
    /// By tenant. No list is empty.
    pub(super) entries: HashMap<String, Vec<Entry>>,
    /// The tenants that have a renewal in progress.
    pub(super) renewing: HashSet<String>,
}

pub(super) struct Entry {
    pub(super) pool: Arc<Pool>,
    /// Whether `pool` is the image's common pool.
    pub(super) is_borrowed: bool,
    /// `None` means never.
    pub(super) renew_at: Option<SystemTime>,
    used_at: SystemTime,
    /// The package requests that resolved to its volume, latest first.
    requests: VecDeque<Packages>,
}

impl Cache {
    pub(super) fn new(policy: SnapshotPolicy, factory: PoolFactory) -> Self {
        let (state, changed, is_closed) = Default::default();
        Self { policy, factory, state, changed, is_closed }
    }

    pub(crate) fn find(
        &self,
        tenant: &str,
        image: &Image,
        packages: Option<&Packages>,
    ) -> Option<Arc<Pool>> {
        let mut state = lock(&self.state);
        let entry = state.entries.get_mut(tenant)?.iter_mut().find(|entry| {
            entry.pool.runs(image)
                && packages.map_or(entry.pool.volume.is_none(), |it| entry.requests.contains(it))
        })?;
        entry.used_at = SystemTime::now();
        Some(entry.pool.clone())
    }

    /// Lets the tenant use the image's common pool until its snapshot is due for renewal.
    pub(super) fn borrow(&self, tenant: &str, base: &Arc<Pool>) -> Arc<Pool> {
        self.insert(tenant, None, self.entry(base.clone(), true))
    }

    /// Returns the pool to use. If the snapshot already has a pool, it is that one.
    pub(crate) fn add(&self, tenant: &str, packages: Option<&Packages>, pool: Pool) -> Arc<Pool> {
        let pool = self.insert(tenant, packages, self.entry(Arc::new(pool), false));
        self.make_room(pool.slot.path());
        pool
    }

    /// The tenants' own pools, without the common pools that they borrow.
    pub(crate) fn own_pools(&self) -> Vec<Arc<Pool>> {
        let state = lock(&self.state);
        let own = state.entries.values().flatten().filter(|entry| !entry.is_borrowed);
        own.map(|entry| entry.pool.clone()).collect()
    }

    pub(crate) fn remove(&self, is_stale: impl Fn(&Pool) -> bool) {
        let mut stale = Vec::new();
        lock(&self.state).entries.retain(|_, entries| {
            stale.extend(entries.extract_if(.., |entry| is_stale(&entry.pool)));
            !entries.is_empty()
        });
        for entry in stale {
            entry.close();
        }
    }

    /// Closes a tenant's pools. Its snapshots stay in the store until room is needed.
    pub(crate) fn remove_tenant(&self, tenant: &str) {
        let entries = lock(&self.state).entries.remove(tenant);
        entries.into_iter().flatten().for_each(Entry::close);
    }

    /// Removes tenant snapshots over the limit. One that a VM still uses is left for the next call.
    pub(super) fn make_room(&self, newest: &Path) {
        let uses: HashMap<_, _> = (lock(&self.state).entries.values().flatten())
            .map(|entry| (entry.pool.slot.path().to_owned(), entry.used_at))
            .collect();
        let used_at = |path: &Path| uses.get(path).copied();
        let surplus = self.factory.context.store.surplus_tenant_snapshots(
            self.policy.max_count,
            newest,
            used_at,
        );
        let removed = surplus.and_then(|slots| {
            self.remove(|pool| slots.iter().any(|slot| slot.path() == pool.slot.path()));
            slots.iter().try_for_each(|slot| slot.remove_unless_leased())
        });
        if let Err(error) = removed {
            (self.factory.warn)(&format!("cannot remove surplus tenant snapshots: {error}"));
        }
    }

    pub(super) fn renewal_time(&self, pool: &Pool) -> Option<SystemTime> {
        let now = SystemTime::now();
        pool.slot.made_at().map_or(now, |time| time.min(now)).checked_add(self.policy.max_age)
    }

    fn entry(&self, pool: Arc<Pool>, is_borrowed: bool) -> Entry {
        let (renew_at, used_at) = (self.renewal_time(&pool), SystemTime::now());
        Entry { pool, is_borrowed, renew_at, used_at, requests: VecDeque::new() }
    }

    fn insert(&self, tenant: &str, packages: Option<&Packages>, new: Entry) -> Arc<Pool> {
        let mut state = lock(&self.state);
        let entries = state.entries.entry(tenant.into()).or_default();
        let same = entries.iter().position(|entry| entry.has_same_snapshot(&new));
        let mut entry = same.map_or(new, |index| entries.remove(index));
        if let Some(packages) = packages.filter(|it| !entry.requests.contains(it)) {
            entry.requests.push_front(packages.clone());
            entry.requests.truncate(MAX_REQUESTS);
        }
        let pool = entry.pool.clone();
        // Closing a pool leaves its snapshot in the store.
        let is_variant = |pool: &Pool| pool.volume.is_some() || pool.image.is_resized();
        let variants = || entries.iter().enumerate().filter(|it| is_variant(&it.1.pool));
        let is_full = is_variant(&pool) && variants().count() >= MAX_WITH_VOLUMES;
        let oldest = variants().min_by_key(|it| it.1.used_at).map(|it| it.0);
        let surplus = oldest.filter(|_| is_full).map(|index| entries.remove(index));
        entries.push(entry);
        drop(state);
        self.changed.notify_all();
        if let Some(entry) = surplus {
            entry.close();
        }
        pool
    }
}

impl Entry {
    fn has_same_snapshot(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.pool.volume.as_ref().map(|it| it.digest()));
        self.pool.runs(&other.pool.image) && ours == theirs
    }

    /// Empties the pool, which a sandbox may keep alive. This is slow, so call it outside the lock.
    fn close(self) {
        if !self.is_borrowed {
            self.pool.resize(0);
        }
    }
}
