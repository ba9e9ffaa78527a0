use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use oncevm_grants::Broker;
use oncevm_image::{Packages, Progress, Store};
use oncevm_vmm::{Host, Template};

use crate::admission::disk_shares::{DiskShares, Reservation};
use crate::admission::queue::{Admission, Allowance, Memory, Slot};
use crate::admission::quota::Account;
use crate::admission::sandbox_quota::SandboxQuota;
use crate::admission::shares::Shares;
use crate::admission::volume_shares::VolumeShares;
use crate::guest::watchdog::Guest;
use crate::images::builds::Builds;
use crate::images::catalog::{self, Found};
use crate::images::golden::SnapshotSpec;
use crate::images::program_cache::ProgramCache;
use crate::images::volumes::Volumes;
use crate::job::execute::Execution;
use crate::job::plan::Plan;
use crate::job::single_use;
use crate::pool::{Pool, Pools, Reaper};
use crate::result::run::milliseconds;
use crate::vm::confinement::Isolation;
use crate::{
    Attach, Builder, Cancel, Ceilings, Error, ImageInfo, Job, Layer, Run, Stats, Status, random,
};

/// Runs jobs, each in a VM of its own. Clones share everything, and any thread may use one.
///
/// Dropping the last clone, and the last [`crate::Sandbox`], destroys every VM and worker.
#[derive(Clone)]
pub struct Executor(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) reaper: Reaper,
    pub(crate) pools: Pools,
    pub(crate) admission: Arc<Admission>,
    pub(crate) programs: ProgramCache,
    pub(crate) disk_shares: Arc<DiskShares>,
    pub(crate) volume_shares: Arc<VolumeShares>,
    pub(crate) host: Host,
    pub(crate) store: Store,
    pub(crate) isolation: Isolation,
    pub(crate) progress: Arc<dyn Progress>,
    pub(crate) builds: Option<Builds>,
    pub(crate) tenants: HashMap<String, Account>,
    pub(crate) ceilings: Ceilings,
    pub(crate) waiting_memory_kib: Option<u64>,
    pub(crate) allows_packages: bool,
    pub(crate) volumes: Volumes,
    pub(crate) broker: Arc<Broker>,
    pub(crate) grant_connections: Arc<Shares>,
    pub(crate) sandbox_quota: Arc<SandboxQuota>,
    pub(crate) name: Option<String>,
}

impl Shared {
    pub(crate) fn ceilings_of(&self, tenant: &str) -> &Ceilings {
        self.tenants.get(tenant).and_then(|it| it.quota.ceilings.as_ref()).unwrap_or(&self.ceilings)
    }

    /// Counts against the tenant's rate. Refund it if the executor then has no room.
    pub(crate) fn spend(&self, tenant: &str) -> Result<(), Error> {
        self.tenants.get(tenant).map_or(Ok(()), |account| account.spend(Instant::now()))
    }

    /// Counts a VM's scratch disk against the tenant's share. A refusal costs none of its rate.
    pub(crate) fn reserve_scratch_disk(
        &self,
        tenant: &str,
        pool: &Pool,
    ) -> Result<Option<Reservation>, Error> {
        let reserved =
            self.disk_shares.reserve_scratch_disk(tenant, pool.factory.guest.scratch_mib);
        if let (Err(_), Some(account)) = (&reserved, self.tenants.get(tenant)) {
            account.refund();
        }
        reserved
    }

    /// Waits for the tenant's turn. `None` if it is cancelled first.
    pub(crate) fn enter(
        &self,
        tenant: &str,
        memory_mib: u64,
        scratch_mib: Option<u32>,
        cancel: Option<&Cancel>,
    ) -> Result<Option<(Slot, Memory)>, Error> {
        let account = self.tenants.get(tenant);
        let allowance = match account.and_then(|account| account.quota.max_running) {
            None if self.tenants.len() > 1 => self.admission.default_allowance(),
            None => Allowance::UNLIMITED,
            Some(own) => Allowance { running: own.get(), ..Allowance::UNLIMITED },
        };
        let running =
            allowance.running.min(self.disk_shares.max_scratch_disks(tenant, scratch_mib));
        (self.admission.enter((tenant, Allowance { running, ..allowance }), memory_mib, cancel))
            .inspect_err(|_| account.into_iter().for_each(Account::refund))
    }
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
    pub fn run_attached(&self, mut job: Job, attach: Attach<'_>) -> Result<Run, Error> {
        let ceilings = self.0.ceilings_of(&job.tenant);
        let limits = ceilings.admit(&job, !attach.discards_output, self.0.host.backend())?;
        let base = self.base_pool(&job)?;
        let recipe = base.image.recipe();
        self.0.admit_grants(&mut job, recipe)?;
        let packages = self.packages_of(&job, recipe)?;
        let mut plan = Plan::new(&job, recipe, None, true)?;
        self.0.spend(&job.tenant)?;
        let pool = self.tenant_pool(&base, packages.as_ref(), &job.tenant)?;
        if pool.volume.is_some() {
            plan = Plan::new(&job, recipe, pool.volume.as_ref(), true)?;
        }
        let mut run = Run::new(random::new_id()?, pool.image.digest());

        let asked = Instant::now();
        let memory_mib = recipe.machine.memory_mib.into();
        let _volume = self.0.volume_shares.begin_use(&job.tenant, pool.volume.as_ref());
        let scratch_mib = recipe.machine.scratch_mib;
        let turn = self.0.enter(&job.tenant, memory_mib, scratch_mib, attach.cancel.as_ref())?;
        run.usage.queue_ms = milliseconds(asked.elapsed());
        let Some((slot, memory)) = turn else {
            return Ok(Run { status: Status::Cancelled, ..run });
        };

        let disk = self.0.reserve_scratch_disk(&job.tenant, &pool)?;
        let admitted = Instant::now();
        // A job that leaves no trace outside its VM can be refused afterwards, should the launcher
        // turn out to have been killed. That spares it the wait for the launcher's answer.
        let leaves_traces = !job.grants.is_empty() || attach.is_live();
        let instance = Arc::new(self.0.pools.take(&pool, leaves_traces)?);
        run.usage.restore_ms = milliseconds(admitted.elapsed());

        let (shared, job) = (&*self.0, &job);
        let execution =
            Execution { shared, pool: &pool, instance: &instance, job, limits, sandbox: None };
        let finished = single_use::execute(&execution, &instance, ceilings, plan, attach, &mut run);
        let is_lost = !leaves_traces && run.status == Status::Crashed;
        let finished = if is_lost { finished.and(instance.check_launcher()) } else { finished };
        // What the program left running stops now, though its memory is freed later.
        instance.kill();
        self.0.reaper.dispose(instance, memory);
        // In this order, since the job that gets the slot may need the disk.
        drop((disk, slot));
        self.0.pools.report_if_short(&pool);
        finished.map(|()| run)
    }

    /// The pool of the job's image, without its packages.
    pub(crate) fn base_pool(&self, job: &Job) -> Result<Arc<Pool>, Error> {
        let name = job.image.as_deref().or(job.language.as_deref());
        let name = name.ok_or_else(|| Error::invalid("language", "give a language or an image"))?;
        self.0.check_image_name(&job.tenant, name)?;
        let pool = self.pool(name, self.0.builds.as_ref())?;
        self.0.check_image(&job.tenant, name, &pool.image)?;
        if job.image.is_some() {
            catalog::check_language(job, pool.image.recipe())?;
        }
        Ok(pool)
    }

    /// The pool that serves this tenant's jobs. It waits for whatever must be made.
    pub(crate) fn tenant_pool(
        &self,
        base: &Arc<Pool>,
        packages: Option<&Packages>,
        tenant: &str,
    ) -> Result<Arc<Pool>, Error> {
        match packages {
            Some(packages) => self.pool_with(base, packages, tenant),
            None => self.0.pools.tenants.pool(tenant, base),
        }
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
    ///
    /// Each tenant with a [snapshot of its own](Builder::share_snapshots) has as many. For tenants
    /// that have a [quota](Builder::tenant), those snapshots are made now.
    pub fn keep_warm(&self, name: &str, count: usize) -> Result<(), Error> {
        let pool = self.pool(name, None)?;
        self.0.pools.keep_warm(&pool, count)?;
        let may_use = |tenant: &str| self.0.check_image(tenant, name, &pool.image).is_ok();
        self.0.pools.tenants.keep_warm(&pool, may_use)
    }

    /// How many VMs of this image or language are waiting now, for all tenants together.
    pub fn waiting(&self, name: &str) -> usize {
        self.0.pools.find(name).map_or(0, |pool| self.0.pools.describe(&pool).waiting)
    }

    /// The load and the pools, now.
    pub fn stats(&self) -> Stats {
        Stats {
            pools: self.0.pools.stats(),
            sandboxes: self.0.sandbox_quota.taken(),
            ..self.0.admission.stats()
        }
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
                let isolation = self.0.isolation.clone();
                builds.request(&found.recipe().name.clone(), move || {
                    build(&host, &store, found, false, &isolation, &*progress).map(drop)
                })
            })?,
        };
        Ok(self.0.pools.add(name, pool))
    }

    fn open(&self, found: Found, verify: bool) -> Result<Pool, Error> {
        let Shared { host, store, progress, .. } = &*self.0;
        let (spec, template) = build(host, store, found, verify, &self.0.isolation, &**progress)?;
        Ok(Pool::new(spec, template, &self.0))
    }

    fn open_if_built(&self, found: &Found) -> Result<Option<Pool>, Error> {
        let Shared { host, store, progress, .. } = &*self.0;
        let kernel = store.cached_kernel_for_vcpus(found.recipe().machine.vcpus)?;
        let (Found::Stored(image), Some(_)) = (found, kernel) else {
            return Ok(None);
        };
        let spec = SnapshotSpec::new(host, store, (**image).clone(), &**progress)?;
        Ok(spec.open().ok().map(|template| Pool::new(spec, template, &self.0)))
    }
}

fn build(
    host: &Host,
    store: &Store,
    found: Found,
    verify: bool,
    isolation: &Isolation,
    progress: &dyn Progress,
) -> Result<(SnapshotSpec, Template), Error> {
    let spec = SnapshotSpec::new(host, store, found.build(store, progress)?, progress)?;
    let template = spec.open_or_build(verify, isolation, progress)?;
    Ok((spec, template))
}

impl fmt::Debug for Executor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Executor")
            .field("store", &self.0.store.path())
            .finish_non_exhaustive()
    }
}
