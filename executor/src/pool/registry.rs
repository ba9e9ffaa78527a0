//! An executor's pools by name.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use oncevm_image::{Packages, Reference};

use super::refill::{Refill, Refiller};
use super::{MAX_WITH_VOLUMES, Pool, TenantPools};
use crate::vm::Instance;
use crate::{Error, PoolStats, lock};

pub(crate) struct Pools {
    // Fields drop in order: refilling stops before the pools are dropped.
    refiller: Refiller<Pool>,
    pub(crate) tenants: TenantPools,
    state: Mutex<State>,
    default_size: usize,
}

#[derive(Default)]
struct State {
    /// By each name, alias or digest that was asked for, in lower case.
    pools: HashMap<String, Arc<Pool>>,
    /// By the image's name, so that a size survives a rebuild of the image.
    sizes: HashMap<String, usize>,
    /// Most recently used first.
    with_volumes: VecDeque<(Packages, Arc<Pool>)>,
}

impl Pools {
    pub(crate) fn start(default_size: usize, tenants: TenantPools) -> Result<Self, Error> {
        Ok(Self { refiller: Refiller::start()?, tenants, state: Mutex::default(), default_size })
    }

    pub(crate) fn find(&self, name: &str) -> Option<Arc<Pool>> {
        lock(&self.state).pools.get(&Reference::stored_name(name)).cloned()
    }

    pub(crate) fn stats(&self) -> Vec<PoolStats> {
        let state = lock(&self.state);
        let own_names = state.pools.iter().filter(|(name, pool)| *name == pool.image.name());
        let mut stats: Vec<_> = own_names.map(|(_, pool)| self.describe(pool)).collect();
        stats.sort_by(|a, b| a.image.cmp(&b.image));
        stats
    }

    /// Adds up an image's common pool and its tenants' pools.
    pub(crate) fn describe(&self, base: &Pool) -> PoolStats {
        let others = self.tenants.pools_of(base);
        let all = || others.iter().map(Arc::as_ref).chain([base]);
        PoolStats {
            image: base.image.name().into(),
            waiting: all().map(Pool::waiting).sum(),
            size: all().map(Pool::size).fold(0, usize::saturating_add),
        }
    }

    pub(crate) fn any_needs_refill(&self) -> bool {
        let needs_refill = |pool: &Arc<Pool>| pool.needs_refill();
        self.tenants.cache.own_pools().iter().any(needs_refill)
            || lock(&self.state).all().any(needs_refill)
    }

    /// If the image already has a pool, that one is kept, even if the store now has another
    /// version. The other version is reachable only by digest, and gets no waiting VMs.
    pub(crate) fn add(&self, name: &str, pool: Pool) -> Arc<Pool> {
        let mut state = lock(&self.state);
        let current = state.pools.get(pool.image.name());
        let is_digest = !pool.image.recipe().answers_to(name);
        let same = state.pools.values().find(|it| it.image.digest() == pool.image.digest());
        let pool = current.filter(|_| !is_digest).or(same).cloned().unwrap_or_else(|| {
            let size = state.sizes.get(pool.image.name()).copied().unwrap_or(self.default_size);
            pool.size.store(if current.is_none() { size } else { 0 }, Ordering::SeqCst);
            Arc::new(pool)
        });
        for name in [&Reference::stored_name(name), pool.image.name()] {
            state.pools.entry(name.into()).or_insert_with(|| pool.clone());
        }
        self.request_refill(&pool);
        pool
    }

    /// `base` is the image's pool without packages, and `owner` comes from [`TenantPools::owner`].
    pub(crate) fn find_with(
        &self,
        base: &Pool,
        packages: &Packages,
        owner: Option<&str>,
    ) -> Option<Arc<Pool>> {
        match owner {
            Some(tenant) => self.tenants.cache.find(tenant, &base.image, Some(packages)),
            None => lock(&self.state).touch(base, packages),
        }
    }

    pub(crate) fn add_with(
        &self,
        packages: &Packages,
        pool: Pool,
        owner: Option<&str>,
    ) -> Arc<Pool> {
        pool.resize(self.default_size);
        if let Some(tenant) = owner {
            return self.tenants.cache.add(tenant, Some(packages), pool);
        }
        let mut state = lock(&self.state);
        if let Some(other) = state.touch(&pool, packages) {
            return other;
        }
        let pool = Arc::new(pool);
        state.with_volumes.push_front((packages.clone(), pool.clone()));
        let kept = state.with_volumes.len().min(MAX_WITH_VOLUMES);
        let stale = state.with_volumes.split_off(kept);
        drop(state);
        // Empty them explicitly, since a sandbox may keep a pool alive.
        for (_, old) in stale {
            old.resize(0);
        }
        pool
    }

    pub(crate) fn replace(&self, name: &str, pool: Pool) -> Arc<Pool> {
        self.forget(|key, old| {
            old.image.name() == pool.image.name() || key == Reference::stored_name(name)
        });
        self.add(name, pool)
    }

    pub(crate) fn keep_warm(&self, pool: &Pool, size: usize) -> Result<(), Error> {
        lock(&self.state).sizes.insert(pool.image.name().into(), size);
        pool.resize(size);
        pool.fill()
    }

    /// With `checks_launcher`, it waits for the launcher to answer, so it never returns a VM whose
    /// launcher was killed before the call.
    pub(crate) fn take(&self, pool: &Arc<Pool>, checks_launcher: bool) -> Result<Instance, Error> {
        // Retry once, since a worker may have been killed as it started.
        let taken = pool.take(checks_launcher).or_else(|_| pool.take(checks_launcher));
        match taken {
            Ok(_) => self.request_refill(pool),
            // The snapshot may have been damaged or removed, so make the next job reopen it.
            Err(_) => self.forget(|_, other| std::ptr::eq(other, &**pool)),
        }
        taken
    }

    pub(crate) fn forget_image(&self, name: &str) {
        self.forget(|_, pool| pool.image.name() == name);
    }

    pub(crate) fn forget_volume(&self, directory: &Path) {
        self.forget(|_, pool| pool.volume.as_ref().is_some_and(|it| it.dir() == directory));
    }

    fn forget(&self, is_stale: impl Fn(&str, &Pool) -> bool) {
        let mut state = lock(&self.state);
        let mut stale: Vec<_> =
            state.pools.extract_if(|k, it| is_stale(k, it)).map(|it| it.1).collect();
        state.with_volumes.retain(|(_, pool)| {
            stale.extend(is_stale("", pool).then(|| pool.clone()));
            !is_stale("", pool)
        });
        drop(state);
        // Tearing down VMs is slow, so do it outside the lock. A sandbox may keep a pool alive.
        for pool in stale {
            pool.resize(0);
        }
        self.tenants.cache.remove(|pool| is_stale("", pool));
    }

    /// Requests a refill if the pool needs one. Call it when a job starts, and when it ends.
    pub(crate) fn request_refill(&self, pool: &Arc<Pool>) {
        self.refiller.request_refill(pool);
    }
}

impl State {
    fn all(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.pools.values().chain(self.with_volumes.iter().map(|it| &it.1))
    }

    fn touch(&mut self, base: &Pool, packages: &Packages) -> Option<Arc<Pool>> {
        let matches = |(own, pool): &(Packages, Arc<Pool>)| {
            own == packages && pool.image.digest() == base.image.digest()
        };
        let found = self.with_volumes.remove(self.with_volumes.iter().position(matches)?)?;
        self.with_volumes.push_front(found.clone());
        Some(found.1)
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        let (state, tenant_pools) = (lock(&self.state), self.tenants.cache.own_pools());
        for pool in state.all().chain(&tenant_pools) {
            pool.size.store(0, Ordering::SeqCst);
        }
    }
}
