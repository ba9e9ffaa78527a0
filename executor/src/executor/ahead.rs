//! Builds what a job would wait for, ahead of the job.

use std::sync::Arc;

use crate::progress::{reporting_to, tell_caller};
use crate::scheduler::{Scheduler, block_on};
use crate::shared::Shared;
use crate::{Cancel, Error, Executor, ImageInfo, Job, Progress};

impl Executor {
    /// Builds all that `job` would wait for: its image, its packages, and the snapshot of its tenant and
    /// size. It runs none of the job's code, and counts as one job against the tenant's rate.
    ///
    /// If `cancel` fires, this returns [`Error::Cancelled`] at once. The build goes on, so that a
    /// later job or call finds it done.
    ///
    /// ```no_run
    /// use oncevm_executor::{Executor, Job, Silent};
    ///
    /// let executor = Executor::builder().allow_packages(true).start()?;
    /// executor.prepare_for(Job::new("python", "").packages(["numpy"]), Silent, None)?;
    /// # Ok::<(), oncevm_executor::Error>(())
    /// ```
    pub fn prepare_for(
        &self,
        job: Job,
        progress: impl Progress + 'static,
        cancel: Option<&Cancel>,
    ) -> Result<ImageInfo, Error> {
        block_on(prepare(&Scheduler::Thread, self.0.clone(), job, progress, cancel))
    }
}

pub(crate) async fn prepare(
    scheduler: &Scheduler,
    shared: Arc<Shared>,
    job: Job,
    progress: impl Progress + 'static,
    cancel: Option<&Cancel>,
) -> Result<ImageInfo, Error> {
    scheduler.until_cancelled(move || reporting_to(progress, || build(&shared, &job)), cancel).await
}

fn build(Shared { admission, provider, .. }: &Shared, job: &Job) -> Result<ImageInfo, Error> {
    admission.tenants.ceilings(&job.tenant).check_contents(job)?;
    admission.spend(&job.tenant)?;
    let base = provider.built_base_pool(job)?;
    let (packages, warnings) = provider.requested_packages(job, base.image.recipe())?;
    for warning in &warnings {
        tell_caller(warning);
    }
    let image = &provider.job_pool(&base, packages.as_ref(), job)?.image;
    Ok(ImageInfo::new(image.recipe(), Some(image.digest()), true))
}
