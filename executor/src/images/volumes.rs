//! From a job's packages to the pool whose VMs have them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use oncevm_image::{Packages, Recipe};

use crate::images::golden::SnapshotSpec;
use crate::pool::Pool;
use crate::{Error, Executor, Job, lock};

/// Each downloads, and takes a VM or two.
const MAX_RESOLVING: usize = 4;
/// For one request of one tenant.
const MAX_WAITING: usize = 64;

/// A tenant, and what it asks for.
type Key = (String, Packages);

/// The requests that are being resolved, and how many jobs wait for each.
#[derive(Default)]
pub(crate) struct Volumes(Mutex<HashMap<Key, usize>>);

struct Resolving<'a>(&'a Volumes, Key);

impl Executor {
    /// Checks what the job asks for. Where packages are not allowed, a PEP 723 block is a comment.
    pub(crate) fn packages_of(
        &self,
        job: &Job,
        recipe: &Recipe,
    ) -> Result<Option<Packages>, Error> {
        let account = self.0.tenants.get(&job.tenant);
        if account.and_then(|it| it.quota.allows_packages).unwrap_or(self.0.allows_packages) {
            let (requirements, code) = (job.requirements.as_deref(), job.code.as_deref());
            return Packages::new(recipe, &job.packages, requirements, code).map_err(blame);
        }
        match job.package_field() {
            Some(field) => {
                Err(Error::invalid(field, "packages are off; allow_packages turns them on"))
            }
            None => Ok(None),
        }
    }

    /// Waits for whatever must be downloaded, installed and booted.
    pub(crate) fn pool_with(
        &self,
        base: &Pool,
        packages: &Packages,
        tenant: &str,
    ) -> Result<Arc<Pool>, Error> {
        let shared = &*self.0;
        let owner = shared.pools.tenants.owner(tenant);
        if let Some(pool) = shared.pools.find_with(base, packages, owner) {
            return Ok(pool);
        }
        let _resolving =
            shared.volumes.enter((tenant.into(), packages.clone()), shared.tenants.len() > 1)?;
        let (image, progress) = (&base.image, &*shared.progress);
        if shared.store.cached_volume(image, packages)?.is_none() {
            shared.volume_shares.check_room(tenant)?;
        }
        let volume = shared.store.volume(image, packages, self, progress).map_err(blame)?;
        let common = || {
            let spec = SnapshotSpec::new(&shared.host, &shared.store, image.clone(), progress)?;
            Ok::<_, Error>(spec.with_volume(volume.clone()))
        };
        let mut spec = common()?.for_tenant(owner);
        if let Some(owner) = owner.filter(|_| spec.open().is_err()) {
            let common = common()?;
            if common.open().is_ok() && shared.pools.tenants.may_borrow(owner, &common.slot) {
                spec = common;
            }
        }
        let open = || spec.open_or_build(false, &shared.isolation, progress);
        let release = |folder: &Path| shared.pools.forget_volume(folder);
        let template = match shared.volume_shares.admit(tenant, &volume, open, release) {
            Err(Error::Boot { problem, .. }) => {
                return Err(Error::invalid(
                    "packages",
                    format!("importing them failed: {problem}"),
                ));
            }
            outcome => outcome?,
        };
        Ok(shared.pools.add_with(packages, Pool::new(spec, template, shared), owner))
    }
}

impl Job {
    /// The field that asks for packages, if one does.
    pub(crate) fn package_field(&self) -> Option<&'static str> {
        let has_file = self.requirements.as_ref().is_some_and(|text| !text.trim().is_empty());
        (!self.packages.is_empty()).then_some("packages").or(has_file.then_some("requirements"))
    }
}

fn blame(error: oncevm_image::Error) -> Error {
    match error {
        oncevm_image::Error::Packages { field, problem } => Error::invalid(field, problem),
        other => other.into(),
    }
}

impl Volumes {
    /// Where there are several tenants, one gets half.
    fn enter(&self, key: Key, is_shared: bool) -> Result<Resolving<'_>, Error> {
        let mut all = lock(&self.0);
        let own = all.keys().filter(|other| other.0 == key.0).count();
        let is_full = all.len() >= MAX_RESOLVING || (is_shared && own >= MAX_RESOLVING / 2);
        if all.get(&key).map_or(is_full, |waiting| *waiting >= MAX_WAITING) {
            return Err(Error::Overloaded { reason: "it is installing packages" });
        }
        *all.entry(key.clone()).or_default() += 1;
        Ok(Resolving(self, key))
    }
}

impl Drop for Resolving<'_> {
    fn drop(&mut self) {
        let mut all = lock(&self.0.0);
        all.get_mut(&self.1).into_iter().for_each(|count| *count -= 1);
        all.retain(|_, count| *count > 0);
    }
}
