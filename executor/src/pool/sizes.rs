//! Chooses a job's pool by its machine size. A size is an image whose recipe has another machine.

use std::sync::Arc;

use oncevm_image::{Image, Packages};

use super::{Pool, PoolProvider};
use crate::{Error, Job, Machine};

impl PoolProvider {
    /// The pool that serves this job. Blocks while anything is downloaded, installed or booted.
    pub(crate) fn job_pool(
        &self,
        base: &Arc<Pool>,
        packages: Option<&Packages>,
        job: &Job,
    ) -> Result<Arc<Pool>, Error> {
        let resized = self.admission.refund_on_error(&job.tenant, self.resize(&base.image, job))?;
        let pool = match (&resized, packages) {
            (_, Some(packages)) => self.package_pool(base, resized.as_ref(), packages, &job.tenant),
            (Some(image), None) => self.pools.tenants.resized_pool(&job.tenant, image, None),
            (None, None) => self.pools.tenants.pool(&job.tenant, base),
        };
        let is_smaller = |mib: &u32| *mib < base.image.recipe().machine.memory_mib;
        pool.map_err(|error| match (error, job.machine.memory_mib.filter(is_smaller)) {
            (Error::Boot { image, problem }, Some(mib)) => Error::invalid(
                "machine.memory_mib",
                format!("image {image} does not start in {mib} MiB: {problem}"),
            ),
            (error, _) => error,
        })
    }

    /// `None` if the job wants the image's own size. A size that could never be admitted is refused
    /// here, before it is booted.
    fn resize(&self, image: &Image, job: &Job) -> Result<Option<Image>, Error> {
        let (asked, own) = (job.machine, Machine::of(image));
        if asked.or(own) == own {
            return Ok(None);
        }
        asked.check_ceilings(&self.admission.tenants.ceilings(&job.tenant), own)?;
        let total_mib = self.admission.queue.stats().max_memory_mib;
        if let Some(mib) = asked.memory_mib.filter(|mib| u64::from(*mib) > total_mib) {
            let problem = format!("it is {mib} MiB, but all VMs together get {total_mib}");
            return Err(Error::invalid("machine.memory_mib", problem));
        }
        if let Some(mib) = asked.disk_mib
            && let Some(share) = self.admission.disk_shares.share_mib(&job.tenant)
            && u64::from(mib) > share
        {
            let problem = format!("it is {mib} MiB, and the tenant's disk_mib is {share}");
            return Err(Error::invalid("machine.disk_mib", problem));
        }
        Ok(Some(image.resized(asked.memory_mib, asked.vcpus, asked.disk_mib)?))
    }
}
