use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use oncevm_image::{Progress, Store};
use oncevm_vmm::{Host, Template};

use crate::admission::Admission;
use crate::builds::Builds;
use crate::catalog::{self, Found};
use crate::confinement::Isolation;
use crate::execution::Execution;
use crate::golden::Blueprint;
use crate::plan::{self, Plan};
use crate::pool::{Pool, Pools, Reaper};
use crate::programs::Programs;
use crate::quota::Account;
use crate::run::milliseconds;
use crate::watch::Guest;
use crate::{Attach, Builder, Ceilings, Error, ImageInfo, Job, Layer, Run, Stats, Status};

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
    pub(crate) progress: Arc<dyn Progress>,
    pub(crate) builds: Option<Builds>,
    pub(crate) tenants: HashMap<String, Account>,
    pub(crate) ceilings: Ceilings,
    pub(crate) waiting_memory_kib: u64,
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
        let account = self.0.tenants.get(&job.tenant);
        let ceilings =
            account.and_then(|it| it.quota.ceilings.as_ref()).unwrap_or(&self.0.ceilings);
        let limits = ceilings.admit(&job, !attach.discards_output)?;
        let name = job.image.as_deref().or(job.language.as_deref()).unwrap_or_default();
        let pool = self.pool(name, self.0.builds.as_ref())?;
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
        account.map(|account| account.spend(asked)).transpose()?;
        let memory_mib = recipe.machine.memory_mib.into();
        let most_running = match account.and_then(|account| account.quota.max_running) {
            Some(own) => own.get(),
            None if self.0.tenants.len() > 1 => self.0.admission.greatest_share(memory_mib),
            None => usize::MAX,
        };
        let turn = (self.0.admission.enter(
            (&job.tenant, most_running),
            memory_mib,
            attach.cancel.as_ref(),
        ))
        .inspect_err(|_| account.into_iter().for_each(Account::refund))?;
        run.usage.queue_ms = milliseconds(asked.elapsed());
        let Some((slot, memory)) = turn else {
            return Ok(Run { status: Status::Cancelled, ..run });
        };

        let admitted = Instant::now();
        let instance = self.0.pools.take(&pool)?;
        run.usage.restore_ms = milliseconds(admitted.elapsed());

        let execution = Execution {
            shared: &self.0,
            instance: &instance,
            job: &job,
            image_name: &recipe.name,
            limits,
        };
        let finished = execution.carry_out(plan, attach, &mut run);
        // What the program left running stops now, though its memory is freed later.
        instance.kill();
        self.0.reaper.dispose(instance, memory);
        drop(slot);
        self.0.pools.report_if_short(&pool);
        finished.map(|()| run)
    }

    /// Makes whatever the image or language of this name still lacks, checks its snapshot in full,
    /// and returns the image's digest. From then on this executor runs that version of the image.
    pub fn prepare(&self, name: &str) -> Result<String, Error> {
        let pool =
            self.0.pools.replace(name, self.open(catalog::find(&self.0.store, name)?, true)?);
        Ok(pool.image.digest().to_owned())
    }

    /// Keeps `count` VMs of an image or language restored and paused, and returns when they are.
    ///
    /// Each serves one job, and is replaced in the background. A job that finds none waiting
    /// restores its own. Waiting VMs use no CPU.
    pub fn keep_warm(&self, name: &str, count: usize) -> Result<(), Error> {
        self.0.pools.keep_warm(&*self.pool(name, None)?, count)
    }

    /// How many VMs of this image or language are waiting now.
    pub fn waiting(&self, name: &str) -> usize {
        self.0.pools.find(name).map_or(0, |pool| pool.waiting())
    }

    /// The load and the pools, now.
    pub fn stats(&self) -> Stats {
        Stats { pools: self.0.pools.stats(), ..self.0.admission.stats() }
    }

    /// Every stored or built-in image, by name. It builds nothing.
    pub fn images(&self) -> Result<Vec<ImageInfo>, Error> {
        catalog::names(&self.0.store)?.iter().map(|name| self.image(name)).collect()
    }

    /// The image that a name, an alias or a digest means. It builds nothing.
    pub fn image(&self, name: &str) -> Result<ImageInfo, Error> {
        if let Some(pool) = self.0.pools.find(name) {
            return Ok(ImageInfo::new(pool.image.recipe(), Some(pool.image.digest()), true));
        }
        let found = catalog::find(&self.0.store, name)?;
        let digest = if let Found::Stored(image) = &found { Some(image.digest()) } else { None };
        Ok(ImageInfo::new(found.recipe(), digest, self.open_if_built(&found)?.is_some()))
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

    /// Without `background`, it waits for whatever must be built.
    fn pool(&self, name: &str, background: Option<&Builds>) -> Result<Arc<Pool>, Error> {
        if let Some(pool) = self.0.pools.find(name) {
            return Ok(pool);
        }
        let found = catalog::find(&self.0.store, name)?;
        let pool = match background {
            // Builds take their own locks in the store, so other images stay usable meanwhile.
            None => self.open(found, false)?,
            Some(builds) => self.open_if_built(&found)?.ok_or_else(|| {
                let Shared { host, store, progress, .. } = &*self.0;
                let (host, store, progress) = (host.clone(), store.clone(), progress.clone());
                builds.request(&found.recipe().name.clone(), move || {
                    build(&host, &store, found, false, &*progress).map(drop)
                })
            })?,
        };
        Ok(self.0.pools.add(name, pool))
    }

    fn open(&self, found: Found, verify: bool) -> Result<Pool, Error> {
        let Shared { host, store, progress, .. } = &*self.0;
        let (blueprint, template) = build(host, store, found, verify, &**progress)?;
        Ok(Pool::new(blueprint, template, &self.0))
    }

    fn open_if_built(&self, found: &Found) -> Result<Option<Pool>, Error> {
        let Shared { host, store, progress, .. } = &*self.0;
        let kernel = store.cached_kernel_for_vcpus(found.recipe().machine.vcpus)?;
        let (Found::Stored(image), Some(_)) = (found, kernel) else {
            return Ok(None);
        };
        let blueprint = Blueprint::new(host, store, (**image).clone(), &**progress)?;
        Ok(blueprint.open().ok().map(|template| Pool::new(blueprint, template, &self.0)))
    }
}

fn build(
    host: &Host,
    store: &Store,
    found: Found,
    verify: bool,
    progress: &dyn Progress,
) -> Result<(Blueprint, Template), Error> {
    let blueprint = Blueprint::new(host, store, found.build(store, progress)?, progress)?;
    let template = blueprint.open_or_build(verify, progress)?;
    Ok((blueprint, template))
}

impl fmt::Debug for Executor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Executor")
            .field("store", &self.0.store.path())
            .finish_non_exhaustive()
    }
}
