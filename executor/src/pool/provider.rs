//! Finds the pool for an image name or a job, and builds whatever is missing.

use std::sync::Arc;

use oncevm_image::{Image, Packages, Recipe, Reference};

use super::{Pool, PoolFactory, Pools};
use crate::admission::Admission;
use crate::admission::ledger::Ledger;
use crate::images::build_steps::BuildVms;
use crate::images::builds::Builds;
use crate::images::catalog::{self, Found};
use crate::images::{allowlist, owned};
use crate::{Error, ImageInfo, Job};

pub(crate) struct PoolProvider {
    pub(crate) pools: Pools,
    pub(crate) factory: PoolFactory,
    pub(crate) admission: Arc<Admission>,
    /// `None` if jobs wait for builds.
    pub(crate) background: Option<Builds>,
    /// How many jobs wait for each installation in progress, by tenant.
    pub(crate) installations: Ledger<(String, Installation)>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Installation {
    Volume(Packages),
    /// For a running sandbox, with a random id.
    Unpacking(String),
}

impl PoolProvider {
    /// The common pool of the job's image, without its packages.
    pub(crate) fn base_pool(&self, job: &Job) -> Result<Arc<Pool>, Error> {
        self.base_pool_with(job, false)
    }

    /// Like [`Self::base_pool`], but always waits for a build.
    pub(crate) fn built_base_pool(&self, job: &Job) -> Result<Arc<Pool>, Error> {
        self.base_pool_with(job, true)
    }

    fn base_pool_with(&self, job: &Job, waits: bool) -> Result<Arc<Pool>, Error> {
        let name = job.image_or_language();
        let name = name.ok_or_else(|| Error::invalid("language", "give a language or an image"))?;
        self.check_name(&job.tenant, name)?;
        let pool = self.named(name, self.background.as_ref(), waits)?;
        self.check_pool(&job.tenant, name, &pool)?;
        if job.image.is_some() {
            job.check_language(pool.image.recipe())?;
        }
        Ok(pool)
    }

    /// Builds and verifies the store's current version of an image, and switches to it.
    pub(crate) fn reload(&self, name: &str) -> Result<Arc<Pool>, Error> {
        let found = catalog::find(&self.factory.context.store, name)?;
        Ok(self.pools.replace(name, build(&self.factory, &self.admission, found, true)?))
    }

    /// Follows the store, if it now has another version of this image or none. Says if it had.
    pub(crate) fn refresh(&self, name: &str) -> Result<bool, Error> {
        let Some(pool) = self.pools.find(name) else { return Ok(false) };
        match catalog::find(&self.factory.context.store, name) {
            Ok(Found::Stored(image)) if image.digest() == pool.image.digest() => return Ok(false),
            Ok(Found::Stored(image)) if image.name() == pool.image.name() => {
                _ = self.reload(name)?
            }
            Ok(_) | Err(Error::UnknownImage { .. }) => self.pools.forget_image(pool.image.name()),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    pub(crate) fn keep_warm(&self, name: &str, count: usize) -> Result<(), Error> {
        let pool = self.named(name, None, true)?;
        self.pools.keep_warm(&pool, count)?;
        self.pools.tenants.keep_warm(&pool, |tenant| self.check_pool(tenant, name, &pool).is_ok())
    }

    /// Whether the job's image is a container image. If there is none, a later check says why.
    pub(crate) fn has_container(&self, job: &Job) -> bool {
        let Some(name) = job.image_or_language() else { return false };
        let is_container = |recipe: &Recipe| recipe.container.is_some();
        // A tenant must not learn of an image that it may not use.
        Reference::without_scheme(name).is_some()
            || self.check_name(&job.tenant, name).is_ok()
                && match self.pools.find(name) {
                    Some(pool) => is_container(pool.image.recipe()),
                    None => catalog::find(&self.factory.context.store, name)
                        .is_ok_and(|found| is_container(found.recipe())),
                }
    }

    /// Builds nothing.
    pub(crate) fn describe(&self, name: &str) -> Result<ImageInfo, Error> {
        if let Some(pool) = self.pools.find(name) {
            return Ok(ImageInfo::new(pool.image.recipe(), Some(pool.image.digest()), true));
        }
        let found = catalog::find(&self.factory.context.store, name)?;
        let digest = if let Found::Stored(image) = &found { Some(image.digest()) } else { None };
        Ok(ImageInfo::new(found.recipe(), digest, self.open_if_built(&found)?.is_some()))
    }

    /// Checks that the tenant may use an image. Call it before the name can start a build.
    pub(crate) fn check_name(&self, tenant: &str, name: &str) -> Result<(), Error> {
        if let Some(outcome) = owned::check(tenant, name) {
            return outcome;
        } else if let Some(reference) = catalog::reference(name)?
            && !self.admission.tenants.may_download(&reference)
        {
            let problem =
                format!("{reference} is not among those that allow_registry_images allows");
            return Err(Error::invalid("image", problem));
        }
        let Some(list) = self.admission.tenants.allowed_images(tenant) else { return Ok(()) };
        match self.pools.find(name) {
            Some(pool) => allowlist::check(&list, name, &pool.image),
            None => allowlist::check_name(&list, name, &self.factory.context.store),
        }
    }

    pub(crate) fn check_pool(&self, tenant: &str, name: &str, pool: &Pool) -> Result<(), Error> {
        self.check_image(tenant, name, &pool.image)
    }

    pub(crate) fn check_image(&self, tenant: &str, name: &str, image: &Image) -> Result<(), Error> {
        owned::check(tenant, image.name()).unwrap_or_else(|| {
            let list = self.admission.tenants.allowed_images(tenant);
            list.map_or(Ok(()), |list| allowlist::check(&list, name, image))
        })
    }

    /// It blocks while the image is built, unless there is a `background` and `waits` is false.
    fn named(
        &self,
        name: &str,
        background: Option<&Builds>,
        waits: bool,
    ) -> Result<Arc<Pool>, Error> {
        if let Some(pool) = self.pools.find(name) {
            return Ok(pool);
        }
        let found = catalog::find(&self.factory.context.store, name)?;
        let built = background.map(|_| self.open_if_built(&found)).transpose()?.flatten();
        let image = found.recipe().name.clone();
        let (factory, admission) = (self.factory.clone(), self.admission.clone());
        let build = move || build(&factory, &admission, found, false);
        let pool = match (built, background) {
            (Some(pool), _) => pool,
            // Builds take their own locks in the store, so other images stay usable meanwhile.
            (None, None) => build()?,
            (None, Some(builds)) if waits => builds.run_here(&image, build)?,
            (None, Some(builds)) => return Err(builds.request(&image, || build().map(drop))),
        };
        Ok(self.pools.add(name, pool))
    }

    fn open_if_built(&self, found: &Found) -> Result<Option<Pool>, Error> {
        let context = &self.factory.context;
        let kernel = context.store.cached_kernel_for_vcpus(found.recipe().machine.vcpus)?;
        let (Found::Stored(image), Some(_)) = (found, kernel) else { return Ok(None) };
        let spec = context.snapshot_spec((**image).clone())?;
        Ok(spec.open().ok().map(|template| self.factory.pool(spec, template)))
    }
}

fn build(
    factory: &PoolFactory,
    admission: &Admission,
    found: Found,
    verify: bool,
) -> Result<Pool, Error> {
    let context = &factory.context;
    let image = found.build(context, &BuildVms { context, admission })?;
    factory.open_or_build(context.snapshot_spec(image)?, verify)
}
