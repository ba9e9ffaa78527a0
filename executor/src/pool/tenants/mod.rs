//! The pools of tenants that have snapshots of their own. `docs/tenants.md` has the rules.

mod boots;
mod cache;
mod renewal;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use oncevm_image::{Image, Packages, SnapshotSlot, Volume};

use self::boots::BootQueue;
use self::cache::Cache;
use self::renewal::Renewer;
use super::{Pool, PoolFactory};
use crate::Error;
use crate::admission::tenants::Tenants;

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
    tenants: Tenants,
}

impl TenantPools {
    pub(crate) fn new(policy: SnapshotPolicy, factory: PoolFactory, tenants: &Tenants) -> Self {
        let (cache, tenants) = (Arc::new(Cache::new(policy, factory)), tenants.clone());
        let (renewer, boots, first) = Default::default();
        let pools = Self { renewer, cache, boots, first, tenants };
        pools.note_tenants(&[]);
        pools
    }

    /// Call it whenever the tenants have changed, with the names that there were before.
    pub(crate) fn note_tenants(&self, before: &[String]) {
        let names = self.tenants.names();
        for removed in before.iter().filter(|name| !names.contains(name)) {
            self.cache.remove_tenant(removed);
        }
        let (count, max_count) = (self.declared().len(), self.cache.policy.max_count);
        if count > 0 {
            // Reserve the common snapshots for jobs without a tenant, which are the operator's own.
            self.first.get_or_init(String::new);
        }
        if count > max_count {
            (self.cache.factory.warn)(&format!(
                "there are {count} tenants, and max_tenant_snapshots is {max_count}, so requests \
                 will often wait for a boot; raise it, or choose share_snapshots"
            ));
        }
    }

    /// The tenants that have a quota, if there are several and each has its own snapshots.
    fn declared(&self) -> Vec<String> {
        let are_separate = self.tenants.are_several() && !self.cache.policy.is_shared;
        if are_separate { self.tenants.names() } else { Vec::new() }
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
        let find = || self.cache.find(tenant, &base.image, None);
        if let Some(pool) = find() {
            return Ok(pool);
        }
        let factory = &self.cache.factory;
        let spec = factory.tenant_spec(&base.image, None, tenant)?;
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

    /// The open pool of a resized image.
    pub(crate) fn find_resized(
        &self,
        tenant: &str,
        image: &Image,
        packages: Option<&Packages>,
    ) -> Option<Arc<Pool>> {
        self.cache.find(self.owner(tenant).unwrap_or_default(), image, packages)
    }

    /// The tenant's pool for a resized image, which keeps no VM waiting. Blocks while it boots.
    ///
    /// Its snapshot always belongs to a tenant, if only to the nameless one. So the bound on those
    /// snapshots and the queue for their boots hold for sizes too.
    pub(crate) fn resized_pool(
        &self,
        tenant: &str,
        image: &Image,
        packages: Option<(&Packages, &Volume)>,
    ) -> Result<Arc<Pool>, Error> {
        let (packages, volume) = packages.unzip();
        let find = || self.find_resized(tenant, image, packages);
        if let Some(pool) = find() {
            return Ok(pool);
        }
        let (factory, owner) = (&self.cache.factory, self.owner(tenant).unwrap_or_default());
        let spec = || factory.tenant_spec(image, volume, owner);
        let add = |pool| self.cache.add(owner, packages, pool);
        // Otherwise the spec builds a kernel, which takes a turn as a boot does.
        if factory.context.store.cached_kernel_for_vcpus(image.recipe().machine.vcpus)?.is_some() {
            let spec = spec()?;
            if let Ok(template) = spec.open() {
                return Ok(add(factory.pool(spec, template)));
            }
        }
        self.boots.run(tenant, find, || factory.open_or_build(spec()?, false).map(add))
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
        for tenant in self.declared().iter().filter(|tenant| may_use(tenant)) {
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
        pools.retain(|it| it.volume.is_none() && it.runs(&base.image));
        pools
    }
}
