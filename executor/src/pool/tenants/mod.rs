//! The pools of tenants that have snapshots of their own. `docs/tenants.md` has the rules.

mod boots;
mod cache;
mod renewal;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oncevm_image::{Packages, Progress, SnapshotSlot, Store};
use oncevm_vmm::{Host, Template};

use self::boots::BootQueue;
use self::cache::Cache;
use self::renewal::Renewer;
use super::Pool;
use crate::Error;
use crate::builder::WarningHook;
use crate::images::golden::SnapshotSpec;
use crate::vm::confinement::Isolation;

#[derive(Clone, Copy)]
pub(crate) struct SnapshotPolicy {
    pub(crate) is_shared: bool,
    pub(crate) max_count: usize,
    pub(crate) max_age: Duration,
}

/// What it takes to make a pool, for threads that must not keep the executor alive.
pub(crate) struct PoolFactory {
    pub(crate) host: Host,
    pub(crate) store: Store,
    pub(crate) isolation: Isolation,
    pub(crate) progress: Arc<dyn Progress>,
    pub(crate) warn: WarningHook,
    pub(crate) waiting_memory_kib: Option<u64>,
}

pub(crate) struct TenantPools {
    /// Started when a second tenant is seen.
    renewer: OnceLock<Renewer>,
    cache: Arc<Cache>,
    boots: BootQueue,
    /// The tenant of the first job, which alone may use the images' common snapshots.
    first: OnceLock<String>,
    /// The tenants that have a quota, if there are several.
    declared: Vec<String>,
}

impl TenantPools {
    pub(crate) fn new(
        policy: SnapshotPolicy,
        factory: PoolFactory,
        mut declared: Vec<String>,
    ) -> Self {
        let first = OnceLock::new();
        if declared.len() > 1 && !policy.is_shared {
            // Whichever came first would otherwise share with the operator's own jobs.
            first.get_or_init(String::new);
            declared.sort();
        } else {
            declared.clear();
        }
        if declared.len() > policy.max_count {
            (factory.warn)(&format!(
                "there are {} tenants, and max_tenant_snapshots is {}, so requests will often wait \
                 for a boot; raise it, or choose share_snapshots",
                declared.len(),
                policy.max_count
            ));
        }
        let cache = Arc::new(Cache::new(policy, factory));
        Self { renewer: OnceLock::new(), cache, boots: BootQueue::default(), first, declared }
    }

    /// `None` if this tenant's jobs use the common snapshots and their pools.
    pub(crate) fn owner<'a>(&self, tenant: &'a str) -> Option<&'a str> {
        if self.cache.policy.is_shared {
            return None;
        }
        if self.first.get_or_init(|| tenant.into()) == tenant {
            return Some(tenant).filter(|name| !name.is_empty());
        }
        self.renewer.get_or_init(|| Renewer::start(&self.cache));
        Some(tenant)
    }

    /// The tenant's pool for the image of `base`, without packages. It waits for any boot.
    pub(crate) fn pool(&self, tenant: &str, base: &Arc<Pool>) -> Result<Arc<Pool>, Error> {
        let Some(tenant) = self.owner(tenant) else { return Ok(base.clone()) };
        let find = || self.find(tenant, base, None);
        if let Some(pool) = find() {
            return Ok(pool);
        }
        let factory = &self.cache.factory;
        let spec = factory.spec(base, tenant)?;
        let add = |spec, template| {
            let pool = factory.pool(spec, template);
            pool.resize(base.size());
            self.add(tenant, None, pool)
        };
        if let Ok(template) = spec.open() {
            return Ok(add(spec, template));
        }
        if self.may_borrow(tenant, &base.slot) {
            return Ok(self.cache.borrow(tenant, base));
        }
        self.boots.run(tenant, find, || {
            let template = spec.open_or_build(false, &factory.isolation, &*factory.progress)?;
            Ok(add(spec, template))
        })
    }

    /// Whether the tenant may run from this common snapshot, which is then its alone.
    pub(crate) fn may_borrow(&self, tenant: &str, common: &SnapshotSlot) -> bool {
        self.first.get().is_some_and(|first| first == tenant) && common.reserve_for(tenant)
    }

    pub(super) fn find(
        &self,
        tenant: &str,
        base: &Pool,
        packages: Option<&Packages>,
    ) -> Option<Arc<Pool>> {
        self.cache.find(tenant, base, packages)
    }

    pub(super) fn add(&self, tenant: &str, packages: Option<&Packages>, pool: Pool) -> Arc<Pool> {
        self.cache.add(tenant, packages, pool)
    }

    /// Gives the tenants' pools the size of `base`, and fills them. Declared tenants that may use
    /// the image get theirs now, as far as the cache has room.
    pub(crate) fn keep_warm(
        &self,
        base: &Arc<Pool>,
        may_use: impl Fn(&str) -> bool,
    ) -> Result<(), Error> {
        for tenant in self.declared.iter().filter(|tenant| may_use(tenant)) {
            if base.size() > 0 && self.own_pools().len() < self.cache.policy.max_count {
                self.pool(tenant, base)?;
            }
        }
        self.pools_of(base).iter().try_for_each(|pool| {
            pool.resize(base.size());
            pool.fill()
        })
    }

    /// All but the common pools that a tenant uses.
    pub(super) fn own_pools(&self) -> Vec<Arc<Pool>> {
        self.cache.own_pools()
    }

    /// Those for the image of `base`, without packages.
    pub(super) fn pools_of(&self, base: &Pool) -> Vec<Arc<Pool>> {
        let mut pools = self.own_pools();
        pools.retain(|it| it.volume.is_none() && it.image.digest() == base.image.digest());
        pools
    }

    pub(super) fn forget(&self, is_stale: impl Fn(&Pool) -> bool) {
        self.cache.remove(is_stale);
    }
}

impl PoolFactory {
    /// The tenant's own snapshot of the image and the volume that `like` has.
    fn spec(&self, like: &Pool, tenant: &str) -> Result<SnapshotSpec, Error> {
        let spec = SnapshotSpec::new(&self.host, &self.store, like.image.clone(), &*self.progress)?;
        let spec = match &like.volume {
            Some(volume) => spec.with_volume(volume.clone()),
            None => spec,
        };
        Ok(spec.for_tenant(Some(tenant)))
    }

    fn pool(&self, spec: SnapshotSpec, template: Template) -> Pool {
        Pool::with_settings(spec, template, &self.isolation, self.waiting_memory_kib)
    }
}
