//! The executor's public methods.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use oncevm_image::{Changed, Guests, Task};

use crate::guest::watchdog::Guest;
use crate::images::build_steps::BuildVms;
use crate::images::catalog;
use crate::job::execute::Execution;
use crate::job::plan::Plan;
use crate::job::single_use;
use crate::result::run::milliseconds;
use crate::shared::Shared;
use crate::{
    Attach, Error, ImageInfo, Job, Layer, Run, Sandbox, SandboxSpec, Stats, Status, random,
};

/// Runs jobs, each in a VM of its own. Clones share everything, and any thread may use one.
///
/// Dropping the last clone, and the last [`crate::Sandbox`], destroys every VM and worker.
#[derive(Clone)]
pub struct Executor(pub(crate) Arc<Shared>);

impl Executor {
    /// Runs a job and waits for its end.
    pub fn run(&self, job: Job) -> Result<Run, Error> {
        self.run_attached(job, Attach::new())
    }

    /// Runs a job with live input, live output or a way to cancel it.
    ///
    /// ```
    /// use oncevm_executor::{Attach, Cancel, Executor, Job, Status};
    ///
    /// let cancel = Cancel::new()?;
    /// let attach = Attach::new().cancel(&cancel).on_output(|_| cancel.cancel());
    /// let job = Job::new("python", "while True: print('more')");
    /// let run = Executor::builder().start()?.run_attached(job, attach)?;
    /// assert_eq!(run.status, Status::Cancelled);
    /// # Ok::<(), oncevm_executor::Error>(())
    /// ```
    pub fn run_attached(&self, mut job: Job, attach: Attach<'_>) -> Result<Run, Error> {
        let Shared { admission, provider, services, reaper, .. } = &*self.0;
        let ceilings = admission.ceilings(&job.tenant);
        let limits = ceilings.admit(&job, !attach.discards_output, services.backend)?;
        let base = provider.base_pool(&job)?;
        let (recipe, quota) = (base.image.recipe(), admission.quota(&job.tenant));
        services.grants.admit(&mut job, quota, recipe)?;
        let packages = provider.installer.requested(&job, recipe)?;
        let mut plan = Plan::new(&job, recipe, None, true)?;
        admission.spend(&job.tenant)?;
        let pool = provider.tenant_pool(&base, packages.as_ref(), &job.tenant)?;
        if pool.volume.is_some() {
            plan = Plan::new(&job, recipe, pool.volume.as_ref(), true)?;
        }
        let mut run = Run::new(random::new_id()?, pool.image.digest());

        let asked = Instant::now();
        let memory_mib = recipe.machine.memory_mib.into();
        let _volume = admission.volume_shares.begin_use(&job.tenant, pool.volume.as_ref());
        let scratch_mib = recipe.machine.scratch_mib;
        let turn = admission.enter(&job.tenant, memory_mib, scratch_mib, attach.cancel.as_ref())?;
        run.usage.queue_ms = milliseconds(asked.elapsed());
        let Some((slot, memory)) = turn else {
            return Ok(Run { status: Status::Cancelled, ..run });
        };

        let disk = admission.reserve_scratch_disk(&job.tenant, scratch_mib)?;
        let admitted = Instant::now();
        // A job with no effects outside its VM can still be refused after it ran, if its launcher
        // turns out to have been killed. So it need not wait for that check first.
        let has_effects = !job.grants.is_empty() || attach.is_live();
        let instance = Arc::new(provider.pools.take(&pool, has_effects)?);
        run.usage.restore_ms = milliseconds(admitted.elapsed());

        let execution = Execution {
            services,
            image: &pool.image,
            volume: pool.volume.as_ref(),
            instance: &instance,
            job: &job,
            limits,
            sandbox: None,
        };
        let finished = single_use::execute(&execution, &instance, ceilings, plan, attach, &mut run);
        let is_lost = !has_effects && run.status == Status::Crashed;
        let finished = if is_lost { finished.and(instance.check_launcher()) } else { finished };
        // Stop what the program left running now. Its memory is freed later.
        instance.kill();
        reaper.dispose(instance, memory);
        // In this order, since the job that gets the slot may need the disk.
        drop((disk, slot));
        provider.pools.report_if_short(&pool);
        finished.map(|()| run)
    }

    /// Starts a sandbox, and returns once it has its files.
    pub fn sandbox(&self, spec: SandboxSpec) -> Result<Sandbox, Error> {
        Sandbox::create(&self.0, spec)
    }

    /// Builds whatever the image or language of this name still lacks, verifies its snapshot, and
    /// returns the image's digest. From then on this executor runs that version of the image.
    pub fn prepare(&self, name: &str) -> Result<String, Error> {
        Ok(self.0.provider.reload(name)?.image.digest().to_owned())
    }

    /// Keeps `count` VMs of an image or language restored and paused. Returns once they are ready.
    ///
    /// Each serves one job, and is replaced in the background. A job that finds none waiting
    /// restores its own. Waiting VMs use no CPU.
    ///
    /// Each tenant with a [snapshot of its own](crate::Builder::share_snapshots) gets `count` VMs.
    /// For tenants that have a [quota](crate::Builder::tenant), those snapshots are made now.
    pub fn keep_warm(&self, name: &str, count: usize) -> Result<(), Error> {
        self.0.provider.keep_warm(name, count)
    }

    /// How many VMs of this image or language are waiting now, for all tenants together.
    pub fn waiting(&self, name: &str) -> usize {
        let pools = &self.0.provider.pools;
        pools.find(name).map_or(0, |pool| pools.describe(&pool).waiting)
    }

    /// The current load, and the state of the pools.
    pub fn stats(&self) -> Stats {
        Stats {
            pools: self.0.provider.pools.stats(),
            sandboxes: self.0.admission.sandboxes.taken(),
            ..self.0.admission.queue.stats()
        }
    }

    /// Lists every stored or built-in image, sorted by name. It builds nothing.
    pub fn images(&self) -> Result<Vec<ImageInfo>, Error> {
        catalog::names(&self.0.context.store)?.iter().map(|name| self.image(name)).collect()
    }

    /// Like [`Self::images`], but only those that the tenant [may use](crate::Quota::images).
    pub fn images_for(&self, tenant: &str) -> Result<Vec<ImageInfo>, Error> {
        let Some(list) = self.0.admission.allowed_images(tenant) else { return self.images() };
        let mut images = Vec::new();
        for entry in list {
            match self.image_for(tenant, entry) {
                // It has been removed from the store.
                Err(Error::UnknownImage { .. }) => {}
                found => images.push(found?),
            }
        }
        images.sort_by(|a, b| (&a.name, &a.digest).cmp(&(&b.name, &b.digest)));
        images.dedup();
        Ok(images)
    }

    /// Looks up an image by name, alias or digest. It builds nothing.
    pub fn image(&self, name: &str) -> Result<ImageInfo, Error> {
        self.0.provider.describe(name)
    }

    /// Like [`Self::image`], but an image that the tenant [may not use](crate::Quota::images) is
    /// unknown.
    pub fn image_for(&self, tenant: &str, name: &str) -> Result<ImageInfo, Error> {
        self.0.provider.check_name(tenant, name)?;
        self.image(name)
    }

    /// Starts a worker and lists its layers of confinement. The list is empty if VMs run in this
    /// process.
    ///
    /// It fails, as every run would, if this host lacks a required layer.
    pub fn confinement(&self) -> Result<Vec<Layer>, Error> {
        self.0.context.isolation.layers()
    }

    /// Detects the language of a source file from its extension, or else from its shebang.
    pub fn language_of(&self, path: &Path, source: &[u8]) -> Result<Option<String>, Error> {
        catalog::language_of(&self.0.context.store, path, source)
    }

    fn build_vms(&self) -> BuildVms<'_> {
        BuildVms { context: &self.0.context, admission: &self.0.admission }
    }
}

/// Lets `oncevm image build` run a recipe's steps.
#[doc(hidden)]
impl Guests for Executor {
    fn run(
        &self,
        task: &Task<'_>,
        apply: &mut dyn FnMut(&Path, Changed<'_>) -> io::Result<()>,
    ) -> Result<(), oncevm_image::Error> {
        self.build_vms().run(task, apply)
    }

    fn working_space_mib(&self) -> u64 {
        self.build_vms().working_space_mib()
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Executor")
            .field("store", &self.0.context.store.path())
            .finish_non_exhaustive()
    }
}
