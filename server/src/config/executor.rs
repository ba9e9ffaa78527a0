//! Turns the configuration into the settings of an executor.

use std::num::NonZero;
use std::time::Duration;

use anyhow::{Context, Result};
use oncevm_executor::{Builder, Ceilings, Executor, Quota};
use toml::Spanned;

use super::{Config, Rate, Tenant};
use crate::util::set;

const DEFAULT_WARM_ON_USE: usize = 2;
/// About as many images as come with oncevm.
const IMAGES_IN_USE: usize = 8;
/// The most pools with packages that the executor keeps, and the most with other machine sizes.
const POOLS_WITH_PACKAGES: usize = 16;

impl Config {
    /// The size of each pool that the service may have, apart from the tenants' own.
    pub(crate) fn pool_sizes(&self) -> impl Iterator<Item = usize> {
        let with_packages =
            if self.separate_tenants() > 0 { 0 } else { self.pools_with_packages() };
        let on_use = std::iter::repeat_n(self.warm_on_use(), IMAGES_IN_USE + with_packages);
        let of_sizes = if self.separate_tenants() > 0 { 0 } else { POOLS_WITH_PACKAGES };
        self.pools.values().copied().chain(on_use).chain(std::iter::repeat_n(0, of_sizes))
    }

    /// How many tenants have snapshots and pools of their own.
    pub(crate) fn separate_tenants(&self) -> usize {
        let is_shared = self.executor.share_snapshots == Some(true);
        if is_shared || self.tenants.len() < 2 { 0 } else { self.tenants.len() }
    }

    /// How many pools each such tenant may have.
    pub(crate) fn pools_per_tenant(&self) -> usize {
        self.pools.len() + IMAGES_IN_USE + POOLS_WITH_PACKAGES
    }

    pub(crate) fn warm_on_use(&self) -> usize {
        self.executor.warm_on_use.unwrap_or(DEFAULT_WARM_ON_USE)
    }

    fn pools_with_packages(&self) -> usize {
        let own = self.tenants.values().map(|tenant| tenant.allow_packages);
        let has_packages = own.chain([self.executor.allow_packages]).any(|it| it == Some(true));
        if has_packages { POOLS_WITH_PACKAGES } else { 0 }
    }

    /// Checks that the images named by pools and by tenants' lists exist.
    pub(crate) fn check_images(&self, executor: &Executor) -> Result<()> {
        let listed = self.tenants.values().flat_map(|tenant| tenant.images.iter().flatten());
        // The executor checks patterns of references.
        let listed =
            listed.filter(|name| !name.get_ref().ends_with('*') || !name.get_ref().contains("://"));
        for name in self.pools.keys().chain(listed) {
            executor.image(name.get_ref()).with_context(|| self.source.location(name.span()))?;
        }
        Ok(())
    }

    pub(crate) fn executor_builder(&self) -> Result<Builder> {
        let section = &self.executor;
        let mut builder = Executor::builder().ceilings(self.ceilings(None));
        builder = builder.warm_on_use(self.warm_on_use());
        builder = set(builder, section.max_running.map(NonZero::get), Builder::max_running);
        builder = set(builder, section.max_queued, Builder::max_queued);
        builder = set(builder, section.memory_mib.map(NonZero::get), Builder::memory_mib);
        let timeout = section.queue_timeout_ms.map(Duration::from_millis);
        builder = set(builder, section.waiting_memory_kib, Builder::waiting_memory_kib);
        builder = set(builder, timeout, Builder::queue_timeout);
        builder =
            set(builder, section.program_cache_mib.map(u64::from), Builder::program_cache_mib);
        builder = set(builder, section.max_sandboxes, Builder::max_sandboxes);
        builder = set(builder, section.max_grant_connections, Builder::max_grant_connections);
        builder = set(builder, section.share_snapshots, Builder::share_snapshots);
        let max_snapshots = section.max_tenant_snapshots.map(NonZero::get);
        builder = set(builder, max_snapshots, Builder::max_tenant_snapshots);
        let age = section.renew_snapshots_after_ms.map(|ms| Duration::from_millis(ms.get()));
        builder = set(builder, age, Builder::renew_snapshots_after);
        let retention = section.keep_saved_for_ms.map(|ms| Duration::from_millis(ms.get()));
        builder = set(builder, retention, Builder::keep_saved_for);
        builder = set(builder, section.allow_packages, Builder::allow_packages);
        builder = builder.allow_registry_images(&section.allow_registry_images);
        builder = set(builder, section.name.as_ref(), Builder::name);
        builder = self.define_grants(builder, |_| true)?;
        Ok(self.tenants.iter().fold(builder, |builder, (name, tenant)| {
            let mut quota = Quota::new().ceilings(self.ceilings(Some(tenant)));
            quota = quota.grants(tenant.grants.iter().map(Spanned::get_ref));
            let images = tenant.images.as_ref().map(|names| names.iter().map(Spanned::get_ref));
            quota = set(quota, images, Quota::images);
            quota = set(quota, tenant.max_running, Quota::max_running);
            quota = set(quota, tenant.max_sandboxes, Quota::max_sandboxes);
            quota = set(quota, tenant.disk_mib, Quota::disk_mib);
            quota = set(quota, tenant.volumes_mib, Quota::volumes_mib);
            quota = set(quota, tenant.max_saved, Quota::max_saved);
            quota = set(quota, tenant.saved_mib, Quota::saved_mib);
            quota = set(quota, tenant.program_cache_mib, Quota::program_cache_mib);
            quota = set(quota, tenant.allow_packages, Quota::allow_packages);
            quota = set(quota, tenant.runs_per_second, |quota, Rate(rate)| {
                let one_second = NonZero::new(rate.ceil() as u32).unwrap_or(NonZero::<u32>::MIN);
                let burst = tenant.burst.as_ref().map_or(one_second, |burst| *burst.get_ref());
                quota.rate(Duration::from_secs_f64(rate.recip()), burst)
            });
            builder.tenant(name.get_ref(), quota)
        }))
    }

    pub(crate) fn ceilings(&self, tenant: Option<&Tenant>) -> Ceilings {
        let mut ceilings = Ceilings::default();
        for given in [&self.ceilings].into_iter().chain(tenant.map(|tenant| &tenant.ceilings)) {
            ceilings.code_bytes = given.code_bytes.unwrap_or(ceilings.code_bytes);
            ceilings.request_bytes = given.request_bytes.unwrap_or(ceilings.request_bytes);
            ceilings.time_ms = given.time_ms.map_or(ceilings.time_ms, NonZero::get);
            ceilings.output_bytes = given.output_bytes.unwrap_or(ceilings.output_bytes);
            ceilings.result_bytes = given.result_bytes.unwrap_or(ceilings.result_bytes);
            ceilings.files = given.files.unwrap_or(ceilings.files);
            ceilings.cases = given.cases.unwrap_or(ceilings.cases);
            ceilings.changes = given.changes.unwrap_or(ceilings.changes);
            ceilings.changes_bytes = given.changes_bytes.unwrap_or(ceilings.changes_bytes);
            ceilings.lifetime_ms = given.lifetime_ms.map_or(ceilings.lifetime_ms, NonZero::get);
            ceilings.memory_mib = given.memory_mib.unwrap_or(ceilings.memory_mib);
            ceilings.vcpus = given.vcpus.unwrap_or(ceilings.vcpus);
            ceilings.disk_mib = given.disk_mib.unwrap_or(ceilings.disk_mib);
        }
        ceilings
    }
}
