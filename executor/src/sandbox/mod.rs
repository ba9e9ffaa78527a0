//! Sandboxes: VMs that run many commands for one tenant.

mod activity;
mod archive;
mod attachment;
mod baseline;
mod checkpoint;
mod commands;
mod contexts;
mod files;
mod install;
mod lifetime;
mod live_grants;
mod paths;
mod port;
pub(crate) mod process_output;
mod processes;
mod resume;
mod spec;
mod store;
mod text_files;
mod usage;
mod users;
mod watchers;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use oncevm_image::{Image, SavedGuard, Volume};
use oncevm_protocol::Request;
use oncevm_worker::Guest;

use self::activity::Activity;
pub use self::attachment::Attachment;
use self::baseline::Baseline;
pub use self::checkpoint::Checkpoint;
use self::checkpoint::Saved;
use self::contexts::Contexts;
pub use self::contexts::{Context, ContextSpec};
pub use self::files::FileInfo;
pub use self::install::PackageManager;
use self::lifetime::Lifetime;
use self::live_grants::LiveGrants;
pub use self::paths::FileDetails;
pub use self::port::Port;
pub use self::process_output::{OutputOffset, ProcessOutput};
pub use self::processes::Process;
pub use self::spec::{SandboxRequest, SandboxSpec};
pub use self::store::PAUSED;
#[cfg(feature = "tokio")]
pub(crate) use self::store::Target;
pub use self::text_files::{Edit, Lines};
pub use self::usage::SandboxUsage;
pub use self::watchers::{FileEvent, FileEventKind};
use crate::admission::disk_shares::Reservation;
use crate::admission::queue::{Lock, Memory};
use crate::admission::sandbox_quota::SandboxPermit;
use crate::admission::volume_shares::VolumeUse;
use crate::guest::{Owner, Peer, Session, set_time};
use crate::job::grants::{self, Access};
use crate::job::plan;
use crate::pool::Pool;
use crate::saved::{Lifecycle, SandboxSecret};
use crate::scheduler::Scheduler;
use crate::shared::Shared;
use crate::vm::Instance;
use crate::{Ceilings, Error, Job, random};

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
    lifetime: Mutex<Lifetime>,
    instance: Arc<Instance>,
    checkpoint: Option<Arc<Saved>>,
    baseline: Mutex<Baseline>,
    settings: Arc<SharedSettings>,
    grants: LiveGrants,
    identity: Identity,
    contexts: Contexts,
    warnings: Vec<String>,
    has_lost_processes: bool,
    /// If it was resumed, what its last pause saved. That stays until the next, for a crash.
    stored: Mutex<Option<SavedGuard>>,
    /// Held while code runs, since its source, inputs and result use fixed paths in the guest.
    script: Lock,
    /// Held while a runner may be waiting for the host, which would never answer it in a copy.
    runner_lock: Lock,
}

/// What a sandbox keeps through a pause, and a copy does not inherit.
struct Identity {
    id: String,
    secret: SandboxSecret,
    started_at: SystemTime,
}

impl Identity {
    fn new(shared: &Shared) -> Result<Self, Error> {
        let name = shared.name.as_ref().map(|name| format!("{name}.")).unwrap_or_default();
        let (id, secret) = (name + &random::new_id()?, SandboxSecret(random::new_id()?));
        Ok(Self { id, secret, started_at: SystemTime::now() })
    }
}

/// What a sandbox and its copies have in common.
struct SharedSettings {
    base: Base,
    shared: Arc<Shared>,
    tenant: String,
    env: BTreeMap<String, String>,
    /// The same without what its grants add.
    given_env: BTreeMap<String, String>,
    user: Option<String>,
    cwd: Option<String>,
    labels: BTreeMap<String, String>,
    packages: Vec<String>,
    lifecycle: Lifecycle,
    warnings: Vec<String>,
}

/// The read-only disks that a sandbox runs on, and the size of its VM.
struct Base {
    image: Image,
    volume: Option<Volume>,
    guest: Guest,
    /// The pool or the saved sandbox that keeps their files in the store.
    _keeper: Arc<dyn Send + Sync>,
}

/// What each sandbox has of its own from its start.
struct Start<'a> {
    settings: &'a Arc<SharedSettings>,
    reserved: Reserved,
    /// By default a new one.
    identity: Option<Identity>,
    grants: &'a [String],
    /// Its lifetime and its idle timeout.
    times: (Duration, Duration),
}

/// The quota and memory that a sandbox holds, reserved before its VM is restored.
struct Reserved {
    shares: (SandboxPermit, Option<Reservation>, Option<VolumeUse>),
    memory: Option<Memory>,
}

impl SharedSettings {
    /// Checks the spec. Blocks while its image, packages or snapshot are built.
    fn new(shared: Arc<Shared>, spec: &mut SandboxSpec) -> Result<(Self, Arc<Pool>), Error> {
        let Shared { admission, provider, services, .. } = &*shared;
        let (job, ceilings) = (&spec.job, &admission.tenants.ceilings(&spec.job.tenant));
        ceilings.check_contents(job)?;
        if spec.reboots {
            return Err(Error::invalid("reboot", "it needs a snapshot"));
        }
        let given_env = job.env.clone();
        let base = provider.base_pool(job)?;
        job.check_no_file_is_reserved(base.image.recipe())?;
        services.grants.admit(&mut spec.job, base.image.recipe())?;
        spec.job.keep_to_files(base.image.recipe());
        let job = &spec.job;
        let (packages, warnings) = provider.requested_packages(job, base.image.recipe())?;
        admission.spend(&job.tenant)?;
        let pool = provider.job_pool(&base, packages.as_ref(), job)?;
        let settings = Self {
            base: Base {
                image: pool.image.clone(),
                volume: pool.volume.clone(),
                guest: pool.factory.guest.clone(),
                _keeper: pool.clone(),
            },
            shared,
            tenant: job.tenant.clone(),
            env: job.env.clone(),
            user: job.user.clone(),
            cwd: job.cwd.clone(),
            labels: job.labels.clone(),
            packages: job.packages.clone(),
            lifecycle: spec.lifecycle,
            warnings,
            given_env,
        };
        Ok((settings, pool))
    }

    /// Waits in the queue for memory.
    async fn reserve(&self, scheduler: &Scheduler) -> Result<Reserved, Error> {
        let (admission, tenant) = (&self.shared.admission, &self.tenant);
        let machine = &self.base.guest;
        let memory_mib = machine.memory_mib.into();
        let shares = (
            admission.refund_on_error(tenant, admission.sandboxes.take(tenant, memory_mib))?,
            admission.reserve_scratch_disk(tenant, machine.scratch_mib)?,
            admission.volume_shares.begin_use(tenant, self.base.volume.as_ref()),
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
        if let Some(source) = spec.saved.take() {
            return Self::create_from_saved(scheduler, shared, spec, source).await;
        }
        let times = spec.times(&shared.admission.tenants.ceilings(&spec.job.tenant))?;
        let prepare = move || Ok((SharedSettings::new(shared, &mut spec)?, spec.job));
        let ((settings, pool), job) = scheduler.blocking(prepare).await?;
        let reserved = settings.reserve(scheduler).await?;
        let start = move || {
            let start = Start {
                settings: &Arc::new(settings),
                reserved,
                identity: None,
                grants: &job.grants,
                times,
            };
            Self::start_new(start, &pool, &job)
        };
        scheduler.blocking(start).await
    }

    fn start_new(start: Start, pool: &Arc<Pool>, job: &Job) -> Result<Self, Error> {
        let instance = start.settings.shared.provider.pools.take(pool, true)?;
        let keeps_runner = plan::suits_cells(job, pool.image.recipe(), pool.volume.as_ref());
        let sandbox = Self::start(start, instance, 0, |instance, session| {
            instance.queue_seed(session)?;
            session.queue(set_time());
            session.queue(Request::OpenSandbox { keeps_runner });
            Ok(())
        })?;
        let _active = sandbox.activity.begin()?;
        sandbox.set_user()?;
        if !job.files.is_empty() {
            sandbox.put_first_files(job)?;
            sandbox.session.call(Request::Rebase)?;
        }
        sandbox.check_cwd()?;
        sandbox.record_first_baseline(job);
        Ok(sandbox)
    }

    fn put_first_files(&self, job: &Job) -> Result<(), Error> {
        let mut writer = self.session.writer();
        match job.put_files(&mut writer).and_then(|()| writer.commit()) {
            Err(Error::Guest { problem, .. }) => Err(Error::invalid("files", problem)),
            outcome => outcome,
        }
    }

    /// Starts the session with a restored VM, and sends it what `queue_first` queues.
    fn start(
        start: Start,
        instance: Instance,
        first_number: u32,
        queue_first: impl FnOnce(&Instance, &Session) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let Start { settings, reserved: Reserved { shares, memory }, identity, times, .. } = start;
        let (shared, tenant, instance) = (&*settings.shared, &settings.tenant, Arc::new(instance));
        let identity = identity.map_or_else(|| Identity::new(shared), Ok)?;
        let grants = &shared.services.grants;
        let access =
            grants.access(tenant, start.grants, |it| it.sandbox = Some(identity.id.clone()));
        let gateway = access.as_ref().map(Access::gateway);
        let session =
            Session::new(instance.clone(), first_number).start_thread((memory, access))?;
        session.hold_until_end(shares);
        queue_first(&instance, &session)?;
        match gateway.clone() {
            Some(gateway) => grants::serve(&session, gateway)?,
            // The sandbox that was saved may have had some.
            None => session.queue(Request::StopListening),
        }
        session.flush();
        // A copy inherits its lifetime, and the ceiling may have been lowered since.
        let ceiling = Duration::from_millis(shared.admission.tenants.ceilings(tenant).lifetime_ms);
        let sandbox = Self {
            activity: Activity::new(&session, times.1, settings.time_to_pause()),
            lifetime: Lifetime::new(times.0.min(ceiling)).into(),
            session,
            processes: Mutex::default(),
            spawning: Mutex::default(),
            instance,
            checkpoint: None,
            baseline: Mutex::default(),
            settings: settings.clone(),
            grants: LiveGrants::new(start.grants, gateway),
            identity,
            contexts: Contexts::new(),
            warnings: settings.warnings.clone(),
            has_lost_processes: false,
            stored: Mutex::default(),
            script: Lock::new(),
            runner_lock: Lock::new(),
        };
        sandbox.update_lifetime(|_| {});
        Ok(sandbox)
    }

    /// Its random id, prefixed with the [executor's name](crate::Builder::name) if there is one.
    pub fn id(&self) -> &str {
        &self.identity.id
    }

    /// When it first started. A pause does not change this.
    pub fn started_at(&self) -> SystemTime {
        self.identity.started_at
    }

    #[doc(hidden)]
    pub fn secret(&self) -> &SandboxSecret {
        &self.identity.secret
    }

    /// The digest of its image.
    pub fn image(&self) -> &str {
        self.settings.base.image.digest()
    }

    /// The name of its image.
    pub fn image_name(&self) -> &str {
        self.settings.base.image.name()
    }

    /// The size of its VM. Only `disk_mib` can be `None`, if it has no scratch disk.
    pub fn machine(&self) -> crate::Machine {
        crate::Machine::of(&self.settings.base.image)
    }

    /// The packages that it was asked to have.
    pub fn packages(&self) -> &[String] {
        &self.settings.packages
    }

    /// What was passed over in its requirements, as in [`crate::Run::warnings`], and what it
    /// has lost since it was saved.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Its labels.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.settings.labels
    }

    /// The host CPU time that its VM has used, whatever ran in it.
    pub fn cpu_time(&self) -> Duration {
        self.instance.cpu_time()
    }

    /// Why the sandbox ended, if it has. Calling this does not reset the idle timer.
    pub fn ending(&self) -> Option<&str> {
        self.session.ending()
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
        formatter.debug_struct("Sandbox").field("id", &self.id()).finish_non_exhaustive()
    }
}
