//! The pools of tenants that have snapshots of their own. `docs/tenants.md` has the rules.

mod boots;
mod cache;
mod renewal;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oncevm_image::SnapshotSlot;

use self::boots::BootQueue;
use self::cache::Cache;
use self::renewal::Renewer;
use super::{Pool, PoolFactory};
use crate::Error;

#[derive(Clone, Copy)]
pub(crate) struct SnapshotPolicy {
    pub(crate) is_shared: bool,
    pub(crate) max_count: usize,
    pub(crate) max_age: Duration,
}

pub(crate) struct TenantPools {
    /// Started when a second tenant is seen.
    renewer: OnceLock<Renewer>,
    pub(super) cache: Arc<Cache>,
    boots: BootQueue,
    /// The tenant of the first job. Only it may use the images' common snapshots.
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
            // Reserve the common snapshots for jobs without a tenant, which are the operator's own.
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

    /// The tenant that owns the snapshots for these jobs, or `None` if they use the common ones.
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

    /// The tenant's pool for the image of `base`, without packages. Blocks while its snapshot
    /// boots.
    pub(crate) fn pool(&self, tenant: &str, base: &Arc<Pool>) -> Result<Arc<Pool>, Error> {
        let Some(tenant) = self.owner(tenant) else { return Ok(base.clone()) };
        let find = || self.cache.find(tenant, base, None);
        if let Some(pool) = find() {
            return Ok(pool);
        }
        let factory = &self.cache.factory;
        let spec = factory.tenant_spec(base, tenant)?;
        let add = |pool: Pool| {
            pool.resize(base.size());
            self.cache.add(tenant, None, pool)
        };
        if let Ok(template) = spec.open() {
            return Ok(add(factory.pool(spec, template)));
        }
        if self.may_borrow(tenant, &base.slot) {
            return Ok(self.cache.borrow(tenant, base));
        }
        self.boots.run(tenant, find, || factory.open_or_build(spec, false).map(add))
    }

    /// Whether the tenant may use this common snapshot. If so, it is reserved for that tenant.
    pub(crate) fn may_borrow(&self, tenant: &str, common: &SnapshotSlot) -> bool {
        self.first.get().is_some_and(|first| first == tenant) && common.reserve_for(tenant)
    }

    /// Resizes the tenants' pools to match `base`, and fills them. Declared tenants that may use
    /// the image get their pools now, while the cache has room.
    pub(crate) fn keep_warm(
        &self,
        base: &Arc<Pool>,
        may_use: impl Fn(&str) -> bool,
    ) -> Result<(), Error> {
        for tenant in self.declared.iter().filter(|tenant| may_use(tenant)) {
            if base.size() > 0 && self.cache.own_pools().len() < self.cache.policy.max_count {
                self.pool(tenant, base)?;
            }
        }
        self.pools_of(base).iter().try_for_each(|pool| {
            pool.resize(base.size());
            pool.fill()
        })
    }

    /// The tenants' own pools for the image of `base`, without packages.
    pub(super) fn pools_of(&self, base: &Pool) -> Vec<Arc<Pool>> {
        let mut pools = self.cache.own_pools();
        pools.retain(|it| it.volume.is_none() && it.image.digest() == base.image.digest());
        pools
    }
}
