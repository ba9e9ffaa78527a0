//! The executor's public methods.

pub(crate) mod ahead;
pub(crate) mod builder;
mod saved;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use oncevm_image::{Changed, Guests, Task};

use crate::batch::AdmittedBatch;
use crate::images::build_steps::BuildVms;
use crate::images::catalog;
use crate::prepared::PreparedJob;
use crate::scheduler::{Scheduler, block_on};
use crate::shared::Shared;
use crate::{
    Attach, Batch, BatchAttach, BatchRun, Error, ImageInfo, Job, Layer, Run, Sandbox, SandboxSpec,
    Stats,
};

/// Runs jobs, each in its own VM. Clones share their state, and any thread may use one.
///
/// Dropping the last clone, and the last [`crate::Sandbox`], destroys every VM and worker.
#[derive(Clone)]
pub struct Executor(pub(crate) Arc<Shared>);

impl Executor {
    /// Runs a job and waits for it to end.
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
    pub fn run_attached(&self, job: Job, attach: Attach<'_>) -> Result<Run, Error> {
        let options = (!attach.discards_output, attach.cancel.as_ref());
        let mut job =
            match block_on(PreparedJob::prepare(&Scheduler::Thread, &self.0, job, options))? {
                Ok(job) => job,
                Err(cancelled) => return Ok(cancelled),
            };
        match block_on(job.wait(&Scheduler::Thread, attach.cancel.as_ref()))? {
            Some(permit) => job.execute(permit, attach),
            None => Ok(job.cancelled()),
        }
    }

    /// Runs one program on many cases, each in a fresh VM, and judges them. See [`Batch`].
    pub fn run_batch(&self, batch: Batch) -> Result<BatchRun, Error> {
        self.run_batch_attached(batch, BatchAttach::new())
    }

    /// Runs a batch with a listener for each case's result, or a way to cancel it.
    pub fn run_batch_attached(
        &self,
        batch: Batch,
        attach: BatchAttach<'_>,
    ) -> Result<BatchRun, Error> {
        let cancel = attach.run.cancel.as_ref();
        block_on(AdmittedBatch::wait(&Scheduler::Thread, &self.0, batch, cancel))?.execute(attach)
    }

    /// Starts a sandbox, and returns once it has its files.
    pub fn sandbox(&self, spec: SandboxSpec) -> Result<Sandbox, Error> {
        block_on(Sandbox::create(&Scheduler::Thread, self.0.clone(), spec))
    }

    /// Builds whatever the image or language of this name still lacks, verifies its snapshot, and
    /// returns the image's digest. From then on this executor runs that version of the image.
    pub fn prepare(&self, name: &str) -> Result<String, Error> {
        Ok(self.0.provider.reload(name)?.image.digest().to_owned())
    }

    /// Follows the store, if it now has another version of an image that is in use, or has none.
    /// Returns whether that was so. Jobs get the old version until the new one's snapshot is made,
    /// and running jobs and sandboxes keep it.
    pub fn refresh(&self, name: &str) -> Result<bool, Error> {
        self.0.provider.refresh(name)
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
        let Some(list) = self.0.admission.tenants.allowed_images(tenant) else {
            return self.images();
        };
        let mut images = Vec::new();
        let (patterns, names): (Vec<_>, _) = list.into_iter().partition(|it| it.contains("://"));
        if !patterns.is_empty() {
            images = self.images()?;
            images.retain(|image| self.0.provider.check_name(tenant, &image.name).is_ok());
        }
        for entry in &names {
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

    /// Whether code for this image must say which of the image's interpreters it is for.
    #[doc(hidden)]
    pub fn has_only_interpreters(&self, image: &str) -> bool {
        let found = catalog::find(&self.0.context.store, image);
        found.is_ok_and(|it| it.recipe().container.is_some() && it.recipe().language.is_none())
    }

    /// Ends the waiting VMs of the images that a tenant has built for itself, and takes out of the
    /// store those that none of its snapshots has. Sandboxes and what was saved of them keep theirs.
    #[doc(hidden)]
    pub fn remove_unused_images(&self, tenant: &str) -> Result<(), Error> {
        let (store, snapshots) = (&self.0.context.store, self.snapshots(tenant)?);
        for name in catalog::owned_by(store, tenant)? {
            self.0.provider.pools.forget_image(&name);
            if snapshots.iter().all(|it| it.image_name != name) {
                store.remove(&name)?;
            }
        }
        Ok(())
    }

    /// A directory on the store's disk, which is removed when it is dropped, or after a crash.
    #[doc(hidden)]
    pub fn temp_dir(&self) -> Result<oncevm_image::TempDir, Error> {
        Ok(self.0.context.store.temp_dir()?)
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
