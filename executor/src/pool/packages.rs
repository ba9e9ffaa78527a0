//! Installs a job's packages, and finds or makes the pool whose VMs have them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use oncevm_image::{Packages, Recipe};

use super::{Pool, PoolFactory, Pools};
use crate::admission::Admission;
use crate::images::build_steps::BuildVms;
use crate::{Error, Job, lock};

/// Each installation downloads, and uses one or two VMs.
const MAX_INSTALLATIONS: usize = 4;
/// The limit on jobs that wait for one installation.
const MAX_WAITING: usize = 64;

/// A tenant, and the packages that it asks for.
type Key = (String, Packages);

pub(crate) struct Installer {
    factory: PoolFactory,
    admission: Arc<Admission>,
    /// Whether tenants may have packages, unless their quota says otherwise.
    is_allowed: bool,
    /// How many jobs wait for each installation in progress.
    waiting: Mutex<HashMap<Key, usize>>,
}

/// Counts a job as waiting until it is dropped.
struct Waiting<'a>(&'a Installer, Key);

impl Installer {
    pub(super) fn new(factory: PoolFactory, admission: Arc<Admission>, is_allowed: bool) -> Self {
        Self { factory, admission, is_allowed, waiting: Mutex::default() }
    }

    /// Checks the job's packages. Where packages are not allowed, a PEP 723 block is ignored.
    pub(crate) fn requested(&self, job: &Job, recipe: &Recipe) -> Result<Option<Packages>, Error> {
        let quota = self.admission.quota(&job.tenant);
        if quota.and_then(|it| it.allows_packages).unwrap_or(self.is_allowed) {
            let (requirements, code) = (job.requirements.as_deref(), job.code.as_deref());
            return Packages::new(recipe, &job.packages, requirements, code).map_err(classify);
        }
        match job.package_field() {
            Some(field) => {
                Err(Error::invalid(field, "packages are off; allow_packages turns them on"))
            }
            None => Ok(None),
        }
    }

    /// Blocks while anything is downloaded, installed or booted.
    pub(super) fn pool(
        &self,
        pools: &Pools,
        base: &Pool,
        packages: &Packages,
        tenant: &str,
    ) -> Result<Arc<Pool>, Error> {
        let owner = pools.tenants.owner(tenant);
        if let Some(pool) = pools.find_with(base, packages, owner) {
            return Ok(pool);
        }
        let _waiting = self.enter((tenant.into(), packages.clone()))?;
        let (context, admission, image) = (&self.factory.context, &*self.admission, &base.image);
        if context.store.cached_volume(image, packages)?.is_none() {
            admission.volume_shares.check_room(tenant)?;
        }
        let vms = BuildVms { context, admission };
        let volume =
            context.store.volume(image, packages, &vms, &*context.progress).map_err(classify)?;
        let common =
            || context.snapshot_spec(image.clone()).map(|spec| spec.with_volume(volume.clone()));
        let mut spec = common()?.for_tenant(owner);
        if let Some(owner) = owner.filter(|_| spec.open().is_err()) {
            let common = common()?;
            if common.open().is_ok() && pools.tenants.may_borrow(owner, &common.slot) {
                spec = common;
            }
        }
        let open = || self.factory.open_or_build(spec, false);
        let release = |directory: &Path| pools.forget_volume(directory);
        match admission.volume_shares.admit(tenant, &volume, open, release) {
            Ok(pool) => Ok(pools.add_with(packages, pool, owner)),
            Err(Error::Boot { problem, .. }) => {
                Err(Error::invalid("packages", format!("importing them failed: {problem}")))
            }
            Err(error) => Err(error),
        }
    }

    /// One tenant of several gets at most half of the installations.
    fn enter(&self, key: Key) -> Result<Waiting<'_>, Error> {
        let mut all = lock(&self.waiting);
        let own = all.keys().filter(|other| other.0 == key.0).count();
        let is_full = all.len() >= MAX_INSTALLATIONS
            || (self.admission.has_several_tenants() && own >= MAX_INSTALLATIONS / 2);
        if all.get(&key).map_or(is_full, |waiting| *waiting >= MAX_WAITING) {
            return Err(Error::Overloaded { reason: "it is installing packages" });
        }
        *all.entry(key.clone()).or_default() += 1;
        Ok(Waiting(self, key))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut all = lock(&self.0.waiting);
        if let Some(count) = all.get_mut(&self.1) {
            *count -= 1;
        }
        all.retain(|_, count| *count > 0);
    }
}

/// A problem with the packages themselves is the request's fault.
fn classify(error: oncevm_image::Error) -> Error {
    match error {
        oncevm_image::Error::Packages { field, problem } => Error::invalid(field, problem),
        other => other.into(),
    }
}
