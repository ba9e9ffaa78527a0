//! One VM for one tenant, for many commands.

mod activity;
mod archive;
mod checkpoint;
mod commands;
mod files;
mod port;
mod process_output;
mod processes;
mod spec;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oncevm_protocol::session::Request;

use self::activity::Activity;
pub use self::checkpoint::Checkpoint;
use self::checkpoint::Saved;
pub use self::files::FileInfo;
pub use self::port::Port;
pub use self::process_output::{OutputOffset, ProcessOutput};
pub use self::processes::Process;
pub use self::spec::{SandboxRequest, SandboxSpec};
use crate::admission::quota::Account;
use crate::executor::Shared;
use crate::guest::{DESTROYED, Deadline, Owner, Session, frames};
use crate::job::grants::{self, Access};
use crate::job::plan;
use crate::pool::Pool;
use crate::vm::Instance;
use crate::{Ceilings, Error, Executor, random};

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
    // Fields drop in order: the VM goes before what it was made from.
    session: Owner,
    activity: Arc<Activity>,
    processes: Mutex<BTreeMap<u32, Process>>,
    _lifetime: Deadline,
    instance: Arc<Instance>,
    checkpoint: Option<Arc<Saved>>,
    settings: Arc<SharedSettings>,
    id: String,
    started: Instant,
    /// Held while code runs, since its source, inputs and result each have one place.
    script: Mutex<()>,
    /// Held while a runner may wait for its caller, which a copy of the sandbox would lack.
    dialogue: Mutex<()>,
}

/// What a sandbox and its copies have in common.
struct SharedSettings {
    pool: Arc<Pool>,
    executor: Executor,
    tenant: String,
    env: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
    packages: Vec<String>,
    grants: Vec<String>,
    lifetime: Duration,
    idle: Duration,
}

impl Executor {
    /// Starts a sandbox, and returns when it has its files.
    pub fn sandbox(&self, mut spec: SandboxSpec) -> Result<Sandbox, Error> {
        let (job, ceilings) = (&spec.job, self.0.ceilings_of(&spec.job.tenant));
        ceilings.check_contents(job)?;
        let (lifetime, idle) = spec.times(ceilings)?;
        let base = self.base_pool(job)?;
        job.check_no_file_is_reserved(base.image.recipe())?;
        self.0.admit_grants(&mut spec.job, base.image.recipe())?;
        let job = &spec.job;
        let packages = self.packages_of(job, base.image.recipe())?;
        self.0.spend(&job.tenant)?;
        let settings = Arc::new(SharedSettings {
            pool: self.tenant_pool(&base, packages.as_ref(), &job.tenant)?,
            executor: self.clone(),
            tenant: job.tenant.clone(),
            env: job.env.clone(),
            labels: job.labels.clone(),
            packages: job.packages.clone(),
            grants: job.grants.clone(),
            lifetime,
            idle,
        });
        let open = |instance: &Instance| {
            let mut frames = instance.seed_frame()?;
            let (recipe, volume) = (settings.pool.image.recipe(), settings.pool.volume.as_ref());
            frames::open_session(plan::suits_cells(job, recipe, volume), false, &mut frames);
            if !settings.grants.is_empty() {
                Access::listen(&mut frames);
            }
            Ok(frames)
        };
        let sandbox =
            Sandbox::start(&settings, 0, || self.0.pools.take(&settings.pool, true), open)?;
        let _active = sandbox.activity.begin()?;
        if !job.files.is_empty() {
            job.send_files(&sandbox.session).map_err(|error| match error {
                Error::Guest { problem, .. } => Error::invalid("files", problem),
                other => other,
            })?;
            sandbox.session.call(Request::Rebase)?;
        }
        Ok(sandbox)
    }
}

impl Sandbox {
    fn start(
        settings: &Arc<SharedSettings>,
        first_number: u32,
        restore: impl FnOnce() -> Result<Instance, Error>,
        first_frames: impl FnOnce(&Instance) -> Result<Vec<u8>, Error>,
    ) -> Result<Self, Error> {
        let (shared, tenant) = (&*settings.executor.0, &settings.tenant);
        let memory_mib = settings.pool.factory.guest.memory_mib.into();
        let refund = |_: &Error| shared.tenants.get(tenant).into_iter().for_each(Account::refund);
        let permit = shared.sandbox_quota.take(shared, tenant, memory_mib).inspect_err(refund)?;
        let disk = shared.reserve_scratch_disk(tenant, &settings.pool)?;
        let volume = shared.volume_shares.begin_use(tenant, settings.pool.volume.as_ref());
        // It keeps the memory, but does not count as a running job.
        let memory = shared.enter(tenant, memory_mib, None, None)?.map(|(_, memory)| memory);
        let instance = Arc::new(restore()?);
        let name = shared.name.as_ref().map(|name| format!("{name}.")).unwrap_or_default();
        let id = name + &random::new_id()?;
        let access = shared.access(tenant, &settings.grants, |it| it.sandbox = Some(id.clone()));
        let gateway = access.as_ref().map(Access::gateway);
        let session = Session::start(instance.clone(), first_number, (memory, access))?;
        session.hold_until_end((permit, disk, volume));
        session.send_frames(&first_frames(&instance)?)?;
        gateway.map(|gateway| grants::serve(&session, gateway)).transpose()?;
        Ok(Self {
            activity: Activity::new(&session, settings.idle),
            _lifetime: session.deadline(settings.lifetime, TOO_OLD),
            session,
            processes: Mutex::default(),
            instance,
            checkpoint: None,
            settings: settings.clone(),
            id,
            started: Instant::now(),
            script: Mutex::default(),
            dialogue: Mutex::default(),
        })
    }

    /// Random, after the [executor's name](crate::Builder::name) if it has one.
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

    /// The packages that it was asked to have.
    pub fn packages(&self) -> &[String] {
        &self.settings.packages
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

    /// Why it is gone, once it is. Asking does not count as using it.
    pub fn ending(&self) -> Option<&str> {
        self.session.ending()
    }

    /// Destroys the VM now, though other threads still use it.
    pub fn destroy(&self) {
        self.session.end(DESTROYED);
    }

    fn shared(&self) -> &Shared {
        &self.settings.executor.0
    }

    fn ceilings(&self) -> &Ceilings {
        self.shared().ceilings_of(&self.settings.tenant)
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Sandbox").field("id", &self.id).finish_non_exhaustive()
    }
}
