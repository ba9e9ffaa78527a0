//! The three stages of a run in a fresh VM: prepare, wait in the queue, and execute.

use std::sync::Arc;
use std::time::Instant;

use crate::admission::queue::{Memory, Slot};
use crate::admission::volume_shares::VolumeUse;
use crate::guest::Peer;
use crate::job::execute::Execution;
use crate::job::plan::Plan;
use crate::job::{Limits, single_use};
use crate::pool::Pool;
use crate::result::run::milliseconds;
use crate::scheduler::Scheduler;
use crate::shared::Shared;
use crate::vm::Instance;
use crate::{Attach, Cancel, Ceilings, Error, Job, Machine, Run, Status, random};

/// A job that has passed its checks, and whose snapshot exists.
pub(crate) struct PreparedJob {
    pub(crate) job: Job,
    pub(crate) limits: Limits,
    pub(crate) plan: Plan,
    pub(crate) run: Run,
    _volume: Option<VolumeUse>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) shared: Arc<Shared>,
}

impl PreparedJob {
    /// Waits while the job's image, packages or snapshot are built. If `attach` is cancelled first,
    /// the inner error is the job's outcome.
    pub(crate) async fn prepare(
        scheduler: &Scheduler,
        shared: &Arc<Shared>,
        job: Job,
        (keeps_output, cancel): (bool, Option<&Cancel>),
    ) -> Result<Result<Self, Run>, Error> {
        let name = job.image_or_language().unwrap_or_default().to_owned();
        let (tenant, own) = (job.tenant.clone(), shared.clone());
        match scheduler.until_cancelled(move || Self::new(&own, job, keeps_output), cancel).await {
            Err(Error::Cancelled) => {
                shared.provider.check_name(&tenant, &name)?;
                let digest = shared.provider.describe(&name).ok().and_then(|image| image.digest);
                let run = Run::new(random::new_id()?, &digest.unwrap_or_default());
                Ok(Err(Run { status: Status::Cancelled, ..run }))
            }
            prepared => prepared.map(Ok),
        }
    }

    fn new(shared: &Arc<Shared>, mut job: Job, keeps_output: bool) -> Result<Self, Error> {
        let Shared { admission, provider, services, .. } = &**shared;
        if job.lacks_code() && provider.has_container(&job) {
            let has_files = !job.files.is_empty();
            job.fill_from_container(provider.base_pool(&job)?.image.recipe(), has_files);
        }
        let ceilings = admission.tenants.ceilings(&job.tenant);
        let limits = ceilings.admit(&job, keeps_output, services.backend)?;
        let base = provider.base_pool(&job)?;
        if let Some(mib) = job.limits.memory_mib {
            job.machine = job.machine.fit(mib, &ceilings, Machine::of(&base.image))?;
        }
        let recipe = base.image.recipe();
        services.grants.admit(&mut job, recipe)?;
        let (packages, warnings) = provider.requested_packages(&job, recipe)?;
        let mut plan = Plan::new(&job, recipe, None, true)?;
        admission.spend(&job.tenant)?;
        let pool = provider.job_pool(&base, packages.as_ref(), &job)?;
        if pool.volume.is_some() {
            plan = Plan::new(&job, recipe, pool.volume.as_ref(), true)?;
        }
        let run = Run { warnings, ..Run::new(random::new_id()?, pool.image.digest()) };
        let _volume = admission.volume_shares.begin_use(&job.tenant, pool.volume.as_ref());
        Ok(Self { job, limits, plan, run, _volume, pool, shared: shared.clone() })
    }

    /// Waits in the queue. Returns `None` if `cancel` fires first.
    pub(crate) async fn wait(
        &mut self,
        scheduler: &Scheduler,
        cancel: Option<&Cancel>,
    ) -> Result<Option<(Slot, Memory)>, Error> {
        let (admission, tenant) = (&self.shared.admission, &self.job.tenant);
        let (machine, started) = (&self.pool.factory.guest, Instant::now());
        let (memory_mib, scratch_mib) = (machine.memory_mib.into(), machine.scratch_mib);
        let permit = admission.enter(scheduler, tenant, memory_mib, scratch_mib, cancel).await?;
        self.run.usage.queue_ms = milliseconds(started.elapsed());
        Ok(permit)
    }

    pub(crate) fn cancelled(self) -> Run {
        Run { status: Status::Cancelled, ..self.run }
    }

    /// `job` is this one, or that of one of its cases.
    pub(crate) fn execution<'a>(
        &'a self,
        job: &'a Job,
        instance: &'a Instance,
        ceilings: &Ceilings,
    ) -> Execution<'a> {
        Execution {
            services: &self.shared.services,
            image: &self.pool.image,
            volume: self.pool.volume.as_ref(),
            instance,
            job,
            limits: self.limits.clone(),
            sandbox: None,
            diff_bytes: job.diff.then_some(ceilings.changes_bytes),
        }
    }

    pub(crate) fn execute(self, permit: (Slot, Memory), attach: Attach) -> Result<Run, Error> {
        let (Self { job, pool, .. }, plan, mut run) = (&self, self.plan.clone(), self.run.clone());
        let Shared { admission, provider, reaper, .. } = &*self.shared;
        let (slot, memory) = permit;
        let disk = admission.reserve_scratch_disk(&job.tenant, pool.factory.guest.scratch_mib)?;
        let started = Instant::now();
        // A job with no effects outside its VM can still be refused after it ran, if its launcher
        // turns out to have been killed. So it need not wait for that check first.
        let has_effects = !job.grants.is_empty() || attach.is_live();
        let instance = Arc::new(provider.pools.take(pool, has_effects)?);
        run.usage.restore_ms = milliseconds(started.elapsed());

        let ceilings = &admission.tenants.ceilings(&job.tenant);
        let execution = self.execution(job, &instance, ceilings);
        let finished = single_use::execute(&execution, &instance, ceilings, plan, attach, &mut run);
        let is_lost = !has_effects && run.status == Status::Crashed;
        let finished = if is_lost { finished.and(instance.check_launcher()) } else { finished };
        // Stop what the program left running now. Its memory is freed later.
        instance.kill();
        reaper.dispose(instance, memory);
        // In this order, since the job that gets the slot may need the disk.
        drop((disk, slot));
        provider.pools.request_refill(pool);
        finished.map(|()| run)
    }
}
