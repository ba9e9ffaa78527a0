use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use oncevm_image::{Progress, Store};
use oncevm_vmm::Host;

use crate::admission::Admission;
use crate::confinement::Isolation;
use crate::execution::Execution;
use crate::golden::Blueprint;
use crate::plan::{self, Plan};
use crate::pool::{Pool, Pools, Reaper};
use crate::programs::Programs;
use crate::run::milliseconds;
use crate::{Attach, Builder, Ceilings, Error, Job, Layer, Run, Status, catalog};

/// Runs jobs, each in a VM of its own. Clones share everything, and any thread may use one.
///
/// Dropping the last clone destroys every VM and worker.
#[derive(Clone)]
pub struct Executor(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) reaper: Reaper,
    pub(crate) pools: Pools,
    pub(crate) admission: Arc<Admission>,
    pub(crate) programs: Programs,
    pub(crate) host: Host,
    pub(crate) store: Store,
    pub(crate) isolation: Isolation,
    pub(crate) progress: Box<dyn Progress>,
    pub(crate) ceilings: Ceilings,
}

impl Executor {
    pub(crate) fn new(shared: Shared) -> Self {
        Self(Arc::new(shared))
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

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
    pub fn run_attached(&self, job: Job, attach: Attach<'_>) -> Result<Run, Error> {
        let limits = self.0.ceilings.admit(&job, !attach.discards_output)?;
        let name = job.image.as_deref().or(job.language.as_deref()).unwrap_or_default();
        let pool = self.pool(name)?;
        let recipe = pool.image.recipe();
        if let (Some(language), Some(_)) = (&job.language, &job.image)
            && !catalog::runs_language(recipe, language)
        {
            let problem = format!("image {} does not run {language:?}", recipe.name);
            return Err(Error::invalid("language", problem));
        }
        let plan = Plan::new(&job, recipe)?;
        let mut run = Run::new(plan::hex(&plan::entropy()?[..16]), pool.image.digest());

        let asked = Instant::now();
        let memory_mib = recipe.machine.memory_mib.into();
        let turn = self.0.admission.enter(&job.tenant, memory_mib, attach.cancel.as_ref())?;
        run.usage.queue_ms = milliseconds(asked.elapsed());
        let Some((slot, memory)) = turn else {
            return Ok(Run { status: Status::Cancelled, ..run });
        };

        let admitted = Instant::now();
        let instance = self.0.pools.take(&pool)?;
        run.usage.restore_ms = milliseconds(admitted.elapsed());

        let execution = Execution { shared: &self.0, instance: &instance, job: &job, limits };
        let finished = execution.carry_out(plan, attach, &mut run);
        self.0.reaper.dispose(instance, memory);
        drop(slot);
        finished.map(|()| run)
    }

    /// Makes whatever the image or language of this name still lacks, checks its snapshot in full,
    /// and returns the image's digest. From then on this executor runs that version of the image.
    pub fn prepare(&self, name: &str) -> Result<String, Error> {
        let pool = self.0.pools.replace(name, self.open(name, true)?);
        Ok(pool.image.digest().to_owned())
    }

    /// Keeps `count` VMs of an image or language restored and paused, and returns when they are.
    ///
    /// Each serves one job, and is replaced in the background. A job that finds none waiting
    /// restores its own. Waiting VMs use no CPU.
    pub fn keep_warm(&self, name: &str, count: usize) -> Result<(), Error> {
        self.0.pools.keep_warm(&*self.pool(name)?, count)
    }

    /// How many VMs of this image or language are waiting now.
    pub fn waiting(&self, name: &str) -> usize {
        self.0.pools.find(name).map_or(0, |pool| pool.waiting())
    }

    /// Starts a worker and reports its layers of confinement. None if VMs run in this process.
    ///
    /// It fails, as every run would, if this host lacks a layer that is required.
    pub fn confinement(&self) -> Result<Vec<Layer>, Error> {
        self.0.isolation.layers()
    }

    /// The language of a source file, by its extension or else by its shebang.
    pub fn language_of(&self, path: &Path, source: &[u8]) -> Result<Option<String>, Error> {
        catalog::language_of(&self.0.store, path, source)
    }

    fn pool(&self, name: &str) -> Result<Arc<Pool>, Error> {
        match self.0.pools.find(name) {
            Some(pool) => Ok(pool),
            // Builds take their own locks in the store, so other images stay usable meanwhile.
            None => Ok(self.0.pools.add(name, self.open(name, false)?)),
        }
    }

    fn open(&self, name: &str, verify: bool) -> Result<Pool, Error> {
        let Shared { host, store, progress, isolation, .. } = &*self.0;
        let image = catalog::find(store, &name.to_lowercase(), &**progress)?;
        let blueprint = Blueprint::new(host, store, image, &**progress)?;
        let template = blueprint.open_or_build(verify, &**progress)?;
        Ok(Pool::new(blueprint, template, isolation))
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Executor")
            .field("store", &self.0.store.path())
            .finish_non_exhaustive()
    }
}
