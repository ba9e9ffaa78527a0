//! An executor's pools by name.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use oncevm_image::Packages;

use super::refill::{Refill, Refiller};
use super::{MAX_WITH_VOLUMES, Pool, TenantPools};
use crate::vm::Instance;
use crate::{Error, PoolStats, lock};

pub(crate) struct Pools {
    // Fields drop in order: no pool is being refilled when the pools go.
    refiller: Refiller<Pool>,
    pub(crate) tenants: TenantPools,
    known: Mutex<Known>,
    default_size: usize,
}

#[derive(Default)]
struct Known {
    /// By each name, alias or digest that was asked for, in lower case.
    pools: HashMap<String, Arc<Pool>>,
    /// By the image's own name, so that a size outlasts a rebuilt image.
    sizes: HashMap<String, usize>,
    /// The one that was used last comes first.
    with_volumes: VecDeque<(Packages, Arc<Pool>)>,
}

impl Pools {
    pub(crate) fn start(default_size: usize, tenants: TenantPools) -> Result<Self, Error> {
        Ok(Self { refiller: Refiller::start()?, tenants, known: Mutex::default(), default_size })
    }

    pub(crate) fn find(&self, name: &str) -> Option<Arc<Pool>> {
        lock(&self.known).pools.get(&name.to_lowercase()).cloned()
    }

    pub(crate) fn stats(&self) -> Vec<PoolStats> {
        let known = lock(&self.known);
        let own_names = known.pools.iter().filter(|(name, pool)| *name == pool.image.name());
        let mut stats: Vec<_> = own_names.map(|(_, pool)| self.describe(pool)).collect();
        stats.sort_by(|a, b| a.image.cmp(&b.image));
        stats
    }

    /// An image's pool, with those that its tenants have.
    pub(crate) fn describe(&self, base: &Pool) -> PoolStats {
        let others = self.tenants.pools_of(base);
        let all = || others.iter().map(Arc::as_ref).chain([base]);
        PoolStats {
            image: base.image.name().into(),
            waiting: all().map(Pool::waiting).sum(),
            size: all().map(Pool::size).fold(0, usize::saturating_add),
        }
    }

    pub(crate) fn is_any_short(&self) -> bool {
        let is_short = |pool: &Arc<Pool>| pool.is_short();
        self.tenants.own_pools().iter().any(is_short) || lock(&self.known).all().any(is_short)
    }

    /// If the image has a pool already, that one is kept, even if the store now has another version.
    /// Only a digest can ask for that version, and it gets no waiting VMs.
    pub(crate) fn add(&self, name: &str, pool: Pool) -> Arc<Pool> {
        let mut known = lock(&self.known);
        let current = known.pools.get(pool.image.name());
        let is_digest = !pool.image.recipe().answers_to(name);
        let same = known.pools.values().find(|it| it.image.digest() == pool.image.digest());
        let pool = current.filter(|_| !is_digest).or(same).cloned().unwrap_or_else(|| {
            let size = known.sizes.get(pool.image.name()).copied().unwrap_or(self.default_size);
            pool.size.store(if current.is_none() { size } else { 0 }, Ordering::SeqCst);
            Arc::new(pool)
        });
        for name in [&name.to_lowercase(), pool.image.name()] {
            known.pools.entry(name.into()).or_insert_with(|| pool.clone());
        }
        self.report_if_short(&pool);
        pool
    }

    /// `base` is the pool of the image alone, and `owner` what [`TenantPools::owner`] gave.
    pub(crate) fn find_with(
        &self,
        base: &Pool,
        packages: &Packages,
        owner: Option<&str>,
    ) -> Option<Arc<Pool>> {
        match owner {
            Some(tenant) => self.tenants.find(tenant, base, Some(packages)),
            None => lock(&self.known).touch(base, packages),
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
            return self.tenants.add(tenant, Some(packages), pool);
        }
        let mut known = lock(&self.known);
        if let Some(other) = known.touch(&pool, packages) {
            return other;
        }
        let pool = Arc::new(pool);
        known.with_volumes.push_front((packages.clone(), pool.clone()));
        let kept = known.with_volumes.len().min(MAX_WITH_VOLUMES);
        let stale = known.with_volumes.split_off(kept);
        drop(known);
        // A sandbox may keep the pool itself.
        for (_, old) in stale {
            old.resize(0);
        }
        pool
    }

    pub(crate) fn replace(&self, name: &str, pool: Pool) -> Arc<Pool> {
        self.forget(|key, old| old.image.name() == pool.image.name() || key == name.to_lowercase());
        self.add(name, pool)
    }

    pub(crate) fn keep_warm(&self, pool: &Pool, size: usize) -> Result<(), Error> {
        lock(&self.known).sizes.insert(pool.image.name().into(), size);
        pool.resize(size);
        pool.fill()
    }

    /// With `checks_launcher` it waits for the launcher's answer, and so never gives a VM whose
    /// launcher was killed before the call.
    pub(crate) fn take(&self, pool: &Arc<Pool>, checks_launcher: bool) -> Result<Instance, Error> {
        // One worker may have been killed as it started.
        let taken = pool.take(checks_launcher).or_else(|_| pool.take(checks_launcher));
        match taken {
            Ok(_) => self.report_if_short(pool),
            // Its snapshot may have been damaged or removed. The next job opens it anew.
            Err(_) => self.forget(|_, other| std::ptr::eq(other, &**pool)),
        }
        taken
    }

    pub(crate) fn forget_volume(&self, folder: &Path) {
        self.forget(|_, pool| pool.volume.as_ref().is_some_and(|it| it.dir() == folder));
    }

    fn forget(&self, is_stale: impl Fn(&str, &Pool) -> bool) {
        let mut known = lock(&self.known);
        let mut stale: Vec<_> =
            known.pools.extract_if(|k, it| is_stale(k, it)).map(|it| it.1).collect();
        known.with_volumes.retain(|(_, pool)| {
            stale.extend(is_stale("", pool).then(|| pool.clone()));
            !is_stale("", pool)
        });
        drop(known);
        // Tearing VMs down takes a while, so not under the lock.
        drop(stale);
        self.tenants.forget(|pool| is_stale("", pool));
    }

    /// Call it as a job begins, and as it ends.
    pub(crate) fn report_if_short(&self, pool: &Arc<Pool>) {
        self.refiller.report_if_short(pool);
    }
}

impl Known {
    fn all(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.pools.values().chain(self.with_volumes.iter().map(|it| &it.1))
    }

    fn touch(&mut self, base: &Pool, packages: &Packages) -> Option<Arc<Pool>> {
        let is_it = |(own, pool): &(Packages, Arc<Pool>)| {
            own == packages && pool.image.digest() == base.image.digest()
        };
        let found = self.with_volumes.remove(self.with_volumes.iter().position(is_it)?)?;
        self.with_volumes.push_front(found.clone());
        Some(found.1)
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        let (known, of_tenants) = (lock(&self.known), self.tenants.own_pools());
        known.all().chain(&of_tenants).for_each(|pool| pool.size.store(0, Ordering::SeqCst));
    }
}
