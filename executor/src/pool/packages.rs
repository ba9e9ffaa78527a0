//! Installs a job's packages, and finds or makes the pool whose VMs have them.

use std::path::Path;
use std::sync::Arc;

use oncevm_image::{Image, Packages, Recipe, Runtime, Unpacked};

use super::provider::Installation;
use super::{Pool, PoolProvider};
use crate::admission::ledger::Claim;
use crate::images::build_steps::BuildVms;
use crate::{Error, Job, random};

/// Each installation downloads, and uses one or two VMs.
const MAX_INSTALLATIONS: usize = 4;
/// The limit on jobs that wait for one installation.
const MAX_WAITING: u64 = 64;

impl PoolProvider {
    /// Checks the job's packages, and warns of what was passed over. Where packages are not allowed,
    /// a PEP 723 block is ignored.
    pub(crate) fn requested_packages(
        &self,
        job: &Job,
        recipe: &Recipe,
    ) -> Result<(Option<Packages>, Vec<String>), Error> {
        if self.admission.tenants.may_have_packages(&job.tenant) {
            return job.read_packages(recipe).map_err(classify);
        }
        match job.package_field() {
            Some(field) => {
                Err(Error::invalid(field, "packages are off; allow_packages turns them on"))
            }
            None => Ok((None, Vec::new())),
        }
    }

    /// The tenant's pool with these packages. Every size of an image has the same volume.
    pub(super) fn package_pool(
        &self,
        base: &Arc<Pool>,
        resized: Option<&Image>,
        packages: &Packages,
        tenant: &str,
    ) -> Result<Arc<Pool>, Error> {
        let (pools, owner) = (&self.pools, self.pools.tenants.owner(tenant));
        let found = match resized {
            Some(image) => pools.tenants.find_resized(tenant, image, Some(packages)),
            None => pools.find_with(base, packages, owner),
        };
        if let Some(pool) = found {
            return Ok(pool);
        }
        let _waiting = self.join_installation(tenant, Installation::Volume(packages.clone()))?;
        let (context, admission, image) = (&self.factory.context, &*self.admission, &base.image);
        if context.store.cached_volume(image, packages)?.is_none() {
            admission.volume_shares.check_room(tenant)?;
        }
        let vms = BuildVms { context, admission };
        let volume =
            context.store.volume(image, packages, &vms, &*context.progress).map_err(classify)?;
        let release = |directory: &Path| pools.forget_volume(directory);
        if let Some(image) = resized {
            let open = || pools.tenants.resized_pool(tenant, image, Some((packages, &volume)));
            return admission.volume_shares.admit(tenant, &volume, open, release).map_err(blame);
        }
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
        let pool = admission.volume_shares.admit(tenant, &volume, open, release).map_err(blame)?;
        Ok(pools.add_with(packages, pool, owner))
    }

    /// Installs packages on the host, for a running sandbox of `image` that has this runtime.
    pub(crate) fn unpack_packages(
        &self,
        tenant: &str,
        image: &Image,
        runtime: Runtime,
        names: &[String],
        work: &Path,
    ) -> Result<Unpacked, Error> {
        let image = image.with_runtime(runtime).map_err(classify)?;
        let packages = Packages::new(image.recipe(), names, None, None, &mut Vec::new());
        let none = || Error::invalid("packages", "none of them is for this sandbox");
        let packages = packages.map_err(classify)?.ok_or_else(none)?;
        // Nothing is kept, so two equal requests are two installations.
        let _installing =
            self.join_installation(tenant, Installation::Unpacking(random::new_id()?))?;
        let (context, admission) = (&self.factory.context, &*self.admission);
        let vms = BuildVms { context, admission };
        context
            .store
            .unpack_packages(&image, &packages, work, &vms, &*context.progress)
            .map_err(classify)
    }

    /// One tenant of several gets at most half of the installations.
    fn join_installation(
        &self,
        tenant: &str,
        installation: Installation,
    ) -> Result<Claim<(String, Installation)>, Error> {
        let key = (tenant.to_owned(), installation);
        self.installations.claim(key.clone(), 1, |all| {
            let own = all.keys().filter(|other| other.0 == tenant).count();
            let is_full = all.len() >= MAX_INSTALLATIONS
                || (self.admission.tenants.are_several() && own >= MAX_INSTALLATIONS / 2);
            let is_refused = all.get(&key).map_or(is_full, |waiting| *waiting >= MAX_WAITING);
            is_refused.then_some("it is installing packages")
        })
    }
}

/// A problem with the packages themselves is the request's fault.
fn classify(error: oncevm_image::Error) -> Error {
    match error {
        oncevm_image::Error::Packages { field, problem } => Error::invalid(field, problem),
        other => other.into(),
    }
}

/// The image boots without them, so a failed boot is the packages' fault.
fn blame(error: Error) -> Error {
    match error {
        Error::Boot { problem, .. } => {
            Error::invalid("packages", format!("importing them failed: {problem}"))
        }
        other => other,
    }
}
