//! Sandboxes: VMs that run many commands for one tenant.

mod activity;
mod archive;
mod baseline;
mod checkpoint;
mod commands;
mod files;
mod port;
pub(crate) mod process_output;
mod processes;
mod spec;
mod text_files;
mod users;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncevm_protocol::Request;

use self::activity::Activity;
use self::baseline::Baseline;
pub use self::checkpoint::Checkpoint;
use self::checkpoint::Saved;
pub use self::files::FileInfo;
pub use self::port::Port;
pub use self::process_output::{OutputOffset, ProcessOutput};
pub use self::processes::Process;
pub use self::spec::{SandboxRequest, SandboxSpec};
pub use self::text_files::{Edit, Lines};
use crate::admission::disk_shares::Reservation;
use crate::admission::queue::{Lock, Memory};
use crate::admission::sandbox_quota::SandboxPermit;
use crate::admission::volume_shares::VolumeUse;
use crate::guest::{DESTROYED, Deadline, Owner, Peer, Session, set_time};
use crate::job::grants::{self, Access};
use crate::job::plan;
use crate::pool::Pool;
use crate::scheduler::Scheduler;
use crate::shared::Shared;
use crate::vm::Instance;
use crate::{Ceilings, Error, Job, random};

const TOO_OLD: &str = "it reached its lifetime";

/// A VM that lasts for many commands. Any thread may use it.
///
/// It is destroyed when it is dropped, when it has been idle for too long, and at the end of its
/// lifetime. Every method then fails with [`Error::SandboxEnded`].
///
/// ```no_run
/// use oncevm_executor::{Executor, Job, SandboxSpec};
///
/// let executor = Executor::builder().start()?;
/// let sandbox = executor.sandbox(SandboxSpec::new("bash").file("count", "1"))?;
/// let copy = sandbox.fork()?;
/// sandbox.run(Job::exec(["rm", "count"]))?;
/// assert_eq!(copy.run(Job::exec(["cat", "count"]))?.stdout, "1");
/// # Ok::<(), oncevm_executor::Error>(())
/// ```
pub struct Sandbox {
    // Fields drop in order: the VM goes before its checkpoint and its pool.
    session: Owner,
    activity: Arc<Activity>,
    /// It is only held for a moment, so async code may take it.
    processes: Mutex<BTreeMap<u32, Process>>,
    /// Held from a spawn until `processes` has it, and during a save, so that a copy knows every process.
    spawning: Mutex<()>,
    _lifetime: Deadline,
    instance: Arc<Instance>,
    checkpoint: Option<Arc<Saved>>,
    baseline: Mutex<Baseline>,
    settings: Arc<SharedSettings>,
    id: String,
    started: Instant,
    /// Held while code runs, since its source, inputs and result use fixed paths in the guest.
    script: Lock,
    /// Held while a runner may be waiting for the host, which would never answer it in a copy.
    runner_lock: Lock,
}

/// What a sandbox and its copies have in common.
struct SharedSettings {
    pool: Arc<Pool>,
    shared: Arc<Shared>,
    tenant: String,
    env: BTreeMap<String, String>,
    user: Option<String>,
    cwd: Option<String>,
    labels: BTreeMap<String, String>,
    packages: Vec<String>,
    warnings: Vec<String>,
    grants: Vec<String>,
    lifetime: Duration,
    idle: Duration,
}

/// The quota and memory that a sandbox holds, reserved before its VM is restored.
struct Reserved {
    shares: (SandboxPermit, Option<Reservation>, Option<VolumeUse>),
    memory: Option<Memory>,
}

impl SharedSettings {
    /// Checks the spec. Blocks while its image, packages or snapshot are built.
    fn new(shared: Arc<Shared>, spec: &mut SandboxSpec) -> Result<Self, Error> {
        let Shared { admission, provider, services, .. } = &*shared;
        let (job, ceilings) = (&spec.job, &admission.tenants.ceilings(&spec.job.tenant));
        ceilings.check_contents(job)?;
        let (lifetime, idle) = spec.times(ceilings)?;
        let base = provider.base_pool(job)?;
        job.check_no_file_is_reserved(base.image.recipe())?;
        services.grants.admit(&mut spec.job, base.image.recipe())?;
        spec.job.keep_to_files(base.image.recipe());
        let job = &spec.job;
        let (packages, warnings) = provider.requested_packages(job, base.image.recipe())?;
        admission.spend(&job.tenant)?;
        Ok(Self {
            pool: provider.job_pool(&base, packages.as_ref(), job)?,
            shared,
            tenant: job.tenant.clone(),
            env: job.env.clone(),
            user: job.user.clone(),
            cwd: job.cwd.clone(),
            labels: job.labels.clone(),
            packages: job.packages.clone(),
            warnings,
            grants: job.grants.clone(),
            lifetime,
            idle,
        })
    }

    /// Waits in the queue for memory.
    async fn reserve(&self, scheduler: &Scheduler) -> Result<Reserved, Error> {
        let (admission, tenant) = (&self.shared.admission, &self.tenant);
        let machine = &self.pool.factory.guest;
        let memory_mib = machine.memory_mib.into();
        let shares = (
            admission.refund_on_error(tenant, admission.sandboxes.take(tenant, memory_mib))?,
            admission.reserve_scratch_disk(tenant, machine.scratch_mib)?,
            admission.volume_shares.begin_use(tenant, self.pool.volume.as_ref()),
        );
        // A sandbox keeps its memory, but does not count as a running job.
        let permit = admission.enter(scheduler, tenant, memory_mib, None, None).await?;
        Ok(Reserved { shares, memory: permit.map(|(_, memory)| memory) })
    }
}

impl Sandbox {
    pub(crate) async fn create(
        scheduler: &Scheduler,
        shared: Arc<Shared>,
        mut spec: SandboxSpec,
    ) -> Result<Self, Error> {
        let prepare = move || Ok((SharedSettings::new(shared, &mut spec)?, spec.job));
        let (settings, job) = scheduler.blocking(prepare).await?;
        let reserved = settings.reserve(scheduler).await?;
        scheduler.blocking(move || Self::start_new(&Arc::new(settings), reserved, &job)).await
    }

    fn start_new(
        settings: &Arc<SharedSettings>,
        reserved: Reserved,
        job: &Job,
    ) -> Result<Self, Error> {
        let pool = &settings.pool;
        let instance = settings.shared.provider.pools.take(pool, true)?;
        let keeps_runner = plan::suits_cells(job, pool.image.recipe(), pool.volume.as_ref());
        let sandbox = Self::start(settings, reserved, instance, 0, |instance, session| {
            instance.queue_seed(session)?;
            session.queue(set_time());
            session.queue(Request::OpenSandbox { keeps_runner });
            if !settings.grants.is_empty() {
                grants::listen(session);
            }
            Ok(())
        })?;
        let _active = sandbox.activity.begin()?;
        sandbox.set_user()?;
        if !job.files.is_empty() {
            let mut writer = sandbox.session.writer();
            match job.put_files(&mut writer).and_then(|()| writer.commit()) {
                Err(Error::Guest { problem, .. }) => return Err(Error::invalid("files", problem)),
                outcome => outcome?,
            }
            sandbox.session.call(Request::Rebase)?;
        }
        sandbox.check_cwd()?;
        sandbox.record_first_baseline(job);
        Ok(sandbox)
    }

    /// Starts the session with a restored VM, and sends it what `queue_first` queues.
    fn start(
        settings: &Arc<SharedSettings>,
        Reserved { shares, memory }: Reserved,
        instance: Instance,
        first_number: u32,
        queue_first: impl FnOnce(&Instance, &Session) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let (shared, tenant, instance) = (&*settings.shared, &settings.tenant, Arc::new(instance));
        let name = shared.name.as_ref().map(|name| format!("{name}.")).unwrap_or_default();
        let id = name + &random::new_id()?;
        let grants = &shared.services.grants;
        let access = grants.access(tenant, &settings.grants, |it| it.sandbox = Some(id.clone()));
        let gateway = access.as_ref().map(Access::gateway);
        let session =
            Session::new(instance.clone(), first_number).start_thread((memory, access))?;
        session.hold_until_end(shares);
        queue_first(&instance, &session)?;
        gateway.map(|gateway| grants::serve(&session, gateway)).transpose()?;
        session.flush();
        // A copy inherits its lifetime, and the ceiling may have been lowered since.
        let ceiling = Duration::from_millis(shared.admission.tenants.ceilings(tenant).lifetime_ms);
        Ok(Self {
            activity: Activity::new(&session, settings.idle),
            _lifetime: session.deadline(settings.lifetime.min(ceiling), TOO_OLD),
            session,
            processes: Mutex::default(),
            spawning: Mutex::default(),
            instance,
            checkpoint: None,
            baseline: Mutex::default(),
            settings: settings.clone(),
            id,
            started: Instant::now(),
            script: Lock::new(),
            runner_lock: Lock::new(),
        })
    }

    /// Its random id, prefixed with the [executor's name](crate::Builder::name) if there is one.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The digest of its image.
    pub fn image(&self) -> &str {
        self.settings.pool.image.digest()
    }

    /// The name of its image.
    pub fn image_name(&self) -> &str {
        self.settings.pool.image.name()
    }

    /// The size of its VM. Only `disk_mib` can be `None`, if it has no scratch disk.
    pub fn machine(&self) -> crate::Machine {
        crate::Machine::of(&self.settings.pool.image)
    }

    /// The packages that it was asked to have.
    pub fn packages(&self) -> &[String] {
        &self.settings.packages
    }

    /// What was passed over in its requirements, as in [`crate::Run::warnings`].
    pub fn warnings(&self) -> &[String] {
        &self.settings.warnings
    }

    /// The names of its grants, which all its programs share.
    pub fn grants(&self) -> &[String] {
        &self.settings.grants
    }

    /// Its labels.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.settings.labels
    }

    /// What remains of its lifetime.
    pub fn time_left(&self) -> Duration {
        self.settings.lifetime.saturating_sub(self.started.elapsed())
    }

    /// The host CPU time that its VM has used, whatever ran in it.
    pub fn cpu_time(&self) -> Duration {
        self.instance.cpu_time()
    }

    /// Why the sandbox ended, if it has. Calling this does not reset the idle timer.
    pub fn ending(&self) -> Option<&str> {
        self.session.ending()
    }

    /// Destroys the VM now, even if other threads are still using it.
    pub fn destroy(&self) {
        self.session.end(DESTROYED);
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.settings.shared
    }

    pub(crate) fn tenant(&self) -> &str {
        &self.settings.tenant
    }

    fn ceilings(&self) -> Ceilings {
        self.shared().admission.tenants.ceilings(&self.settings.tenant)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Sandbox").field("id", &self.id).finish_non_exhaustive()
    }
}
