//! The settings of an executor.

use std::io::Write;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;
use std::{env, fmt, fs, io, thread};

use oncevm_grants::Broker;
use oncevm_image::{Progress, Silent, Store};
use oncevm_vmm::{Backend, Host};

use crate::admission::Admission;
use crate::admission::ledger::Ledger;
use crate::admission::queue::Bounds;
use crate::admission::tenants::{Policy, Tenants};
use crate::error::WarningHook;
use crate::images::allowlist;
use crate::images::builds::Builds;
use crate::images::golden::BuildContext;
use crate::images::program_cache::ProgramCache;
use crate::job::execute::Services;
use crate::job::grants::Grants;
use crate::pool::{PoolFactory, PoolProvider, Pools, Reaper, SnapshotPolicy, TenantPools};
use crate::progress::Reporter;
use crate::saved::Catalog;
#[cfg(feature = "tokio")]
use crate::scheduler::on_tokio::ContextHook;
use crate::shared::Shared;
use crate::vm::confinement::Isolation;
use crate::{Ceilings, Error, Executor, Grant, Network, Proxy, Quota, Use};

/// The warning that a process's first executor gives on a host with software KVM.
pub const SOFTWARE_KVM_WARNING: &str =
    "this host has software KVM, which is not hardware isolation; run no hostile code on it";

/// Settings for an [`Executor`].
#[must_use]
pub struct Builder {
    store: Option<PathBuf>,
    progress: Arc<dyn Progress>,
    warn: WarningHook,
    policy: Policy,
    warm: Vec<(String, usize)>,
    warm_on_use: usize,
    waiting_memory_kib: Option<u64>,
    builds_in_background: bool,
    snapshots: SnapshotPolicy,
    bounds: Bounds,
    program_cache_mib: u64,
    broker: Broker,
    max_grant_connections: usize,
    max_sandboxes: usize,
    retention: Duration,
    name: Option<String>,
    in_process: bool,
    worker: Option<PathBuf>,
    cgroup: Option<PathBuf>,
    #[cfg(feature = "tokio")]
    task_context: Option<ContextHook>,
}

impl Executor {
    /// Returns a builder with the default settings.
    pub fn builder() -> Builder {
        let path_in = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        Builder {
            store: None,
            progress: Arc::new(Silent),
            warn: Arc::new(|text| _ = writeln!(io::stderr(), "oncevm: warning: {text}")),
            policy: Policy::default(),
            warm: Vec::new(),
            warm_on_use: 0,
            waiting_memory_kib: None,
            builds_in_background: false,
            snapshots: SnapshotPolicy {
                is_shared: false,
                max_count: 64,
                max_age: Duration::from_secs(24 * 3600),
            },
            bounds: Bounds {
                running: 4 * thread::available_parallelism().map_or(1, NonZero::get),
                memory_mib: available_memory_mib() / 4 * 3,
                queued: 256,
                timeout: Duration::from_secs(60),
            },
            program_cache_mib: 512,
            broker: Broker::default(),
            max_grant_connections: 1024,
            max_sandboxes: 64,
            retention: Duration::from_secs(30 * 24 * 3600),
            name: None,
            in_process: false,
            worker: path_in("ONCEVM_WORKER"),
            cgroup: path_in("ONCEVM_CGROUP"),
            #[cfg(feature = "tokio")]
            task_context: None,
        }
    }
}

impl Executor {
    /// Takes the tenants, ceilings, grants, proxy, and the allowed packages and registry images of
    /// `settings` in place of its own, and ignores the rest of them. If it fails, nothing has changed.
    ///
    /// No job or sandbox ends. Those that have grants get the new definitions, and lose any that
    /// their tenant may no longer have.
    pub fn reconfigure(&self, mut settings: Builder) -> Result<(), Error> {
        settings.check()?;
        settings.resolve_image_lists(&self.0.context.store)?;
        let before = self.0.admission.tenants.names();
        self.0.admission.tenants.replace(settings.policy);
        self.0.services.grants.redefine(settings.broker);
        self.0.provider.pools.tenants.note_tenants(&before);
        Ok(())
    }
}

impl Builder {
    /// Sets the store's directory: by default `$ONCEVM_HOME`, or `oncevm` in the XDG data
    /// directory.
    pub fn store(self, path: impl Into<PathBuf>) -> Self {
        Self { store: Some(path.into()), ..self }
    }

    /// Receives the progress of builds. A missing kernel, image or snapshot is built when it is
    /// first needed.
    pub fn progress(self, progress: impl Progress + 'static) -> Self {
        Self { progress: Arc::new(progress), ..self }
    }

    /// Receives warnings for the operator that no call returns, such as that this host's KVM is not
    /// hardware isolation. By default each is printed to standard error.
    pub fn on_warning(self, hook: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { warn: Arc::new(hook), ..self }
    }

    /// Sets the upper bounds on what a job may ask for.
    pub fn ceilings(mut self, ceilings: Ceilings) -> Self {
        self.policy.ceilings = ceilings;
        self
    }

    /// Keeps `count` VMs of an image or language restored and paused. See [`Executor::keep_warm`].
    pub fn warm(mut self, name: impl Into<String>, count: usize) -> Self {
        self.warm.push((name.into(), count));
        self
    }

    /// Keeps `count` VMs of every other image warm too, from its first job on. The default is 0.
    pub fn warm_on_use(self, count: usize) -> Self {
        Self { warm_on_use: count, ..self }
    }

    /// Limits the private memory of a waiting VM and its worker. Pages are copied ahead of the job,
    /// up to this limit, to save it page faults. The default is 2,048 KiB, or 8,192 with packages.
    /// With 0 nothing is copied, and a VM takes about 400 KiB.
    pub fn waiting_memory_kib(self, kib: u64) -> Self {
        Self { waiting_memory_kib: Some(kib), ..self }
    }

    /// Makes a job whose image or snapshot is missing start the build and fail with
    /// [`Error::ImageNotReady`], instead of waiting for it.
    pub fn build_in_background(self) -> Self {
        Self { builds_in_background: true, ..self }
    }

    /// Gives a [tenant](crate::Job::tenant) its own limits and permissions.
    pub fn tenant(mut self, name: impl Into<String>, quota: Quota) -> Self {
        self.policy.quotas.insert(name.into(), quota);
        self
    }

    /// Lets all [tenants](crate::Job::tenant) run from the same snapshots. Each can then learn the
    /// memory addresses and hash seeds of the others' jobs.
    ///
    /// By default each tenant has its own snapshot of an image, and its first job waits for that to
    /// boot. An executor with only one tenant needs no extra boot.
    pub fn share_snapshots(mut self, is_shared: bool) -> Self {
        self.snapshots.is_shared = is_shared;
        self
    }

    /// Limits how many tenant snapshots the store keeps, by default 64. Over the limit, the tenant
    /// with the most snapshots loses its least recently used. Those of [machine sizes](crate::Machine)
    /// count, even where tenants share snapshots.
    pub fn max_tenant_snapshots(mut self, count: usize) -> Self {
        self.snapshots.max_count = count;
        self
    }

    /// Sets the age at which a tenant's snapshot is rebuilt in the background, by default a day.
    /// The old one is used meanwhile. An executor with one tenant renews nothing.
    pub fn renew_snapshots_after(mut self, age: Duration) -> Self {
        self.snapshots.max_age = age;
        self
    }

    /// Limits how many jobs run at once, by default four per CPU. Others wait in the queue.
    pub fn max_running(mut self, count: usize) -> Self {
        self.bounds.running = count;
        self
    }

    /// Limits the total guest memory of VMs that are running or being torn down. The default is
    /// three quarters of the host's memory, or of this process's cgroup limit. A job that does not
    /// fit waits.
    pub fn memory_mib(mut self, mib: u64) -> Self {
        self.bounds.memory_mib = mib;
        self
    }

    /// Limits the queue's length, by default 256. Further jobs fail with [`Error::Overloaded`].
    pub fn max_queued(mut self, count: usize) -> Self {
        self.bounds.queued = count;
        self
    }

    /// Sets how long a job may be queued before it fails with [`Error::Overloaded`], by default a
    /// minute.
    pub fn queue_timeout(mut self, limit: Duration) -> Self {
        self.bounds.timeout = limit;
        self
    }

    /// Sets the size of the cache of compiled programs, by default 512 MiB. 0 turns it off.
    pub fn program_cache_mib(self, mib: u64) -> Self {
        Self { program_cache_mib: mib, ..self }
    }

    /// Lets jobs have [packages](crate::Job::packages) downloaded and stored. It is off by default.
    pub fn allow_packages(mut self, is_allowed: bool) -> Self {
        self.policy.allows_packages = is_allowed;
        self
    }

    /// Lets jobs and builds name these images of registries as `docker://REFERENCE`, which this host
    /// then downloads with its own logins. By default there are none.
    ///
    /// A pattern is a reference, or `*`, or ends in `*` in its tag or after a slash, as `python:3.*`
    /// and `HOST/TEAM/*` do. A tenant with a [list of images](Quota::images) also needs one there.
    pub fn allow_registry_images(
        mut self,
        patterns: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        self.policy.registry_images.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Defines a grant. A job gets it only if it [asks for it](crate::Job::grants) by name, in any
    /// letter case. A job that names a tenant can have only the grants in that tenant's
    /// [quota](Quota::grants).
    pub fn grant(mut self, name: impl AsRef<str>, grant: Grant) -> Self {
        self.broker.grants.insert(name.as_ref().to_ascii_lowercase(), grant);
        self
    }

    /// Calls `hook` for each use of a grant, allowed or refused. If it fails, the use is refused.
    pub fn on_use(
        mut self,
        hook: impl Fn(&Use<'_>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.broker.recorder = Arc::new(hook);
        self
    }

    /// Limits guests' connections to their grants, not counting each VM's first. The default is
    /// 1,024. One tenant of several gets at most half of what the others leave. Further connections
    /// wait.
    pub fn max_grant_connections(self, count: usize) -> Self {
        Self { max_grant_connections: count, ..self }
    }

    /// The limits on running jobs, sandboxes, tenant snapshots and grant connections. The service
    /// budgets its file descriptors with them.
    #[doc(hidden)]
    pub fn counts(&self) -> [usize; 4] {
        let Self { bounds, snapshots, .. } = self;
        [bounds.running, self.max_sandboxes, snapshots.max_count, self.max_grant_connections]
    }

    /// Reaches the servers of every grant through this proxy.
    pub fn proxy(mut self, proxy: Proxy) -> Self {
        self.broker.proxy = Some(proxy.into());
        self
    }

    /// Replaces the system's name resolution and connections for every grant.
    pub fn network(mut self, network: impl Network + 'static) -> Self {
        self.broker.network = Arc::new(network);
        self
    }

    /// Limits the number of sandboxes, by default 64. Together they also get at most half of
    /// [`Self::memory_mib`]. Further sandboxes fail with [`Error::Overloaded`].
    pub fn max_sandboxes(self, count: usize) -> Self {
        Self { max_sandboxes: count, ..self }
    }

    /// Sets how long a paused sandbox or a named snapshot is kept after it was saved or last used,
    /// by default 30 days. It holds for those that are saved from now on.
    pub fn keep_saved_for(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Prefixes each sandbox's id with this name and a dot, so that a load balancer can route by
    /// it.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Starts workers from this `oncevm-worker` program instead of the copy embedded in the
    /// library. The default is `$ONCEVM_WORKER`, if that is set.
    pub fn worker(self, path: impl Into<PathBuf>) -> Self {
        Self { worker: Some(path.into()), ..self }
    }

    /// Gives each worker its own cgroup in this delegated cgroup v2 directory. If that fails, no
    /// job runs. The default is `$ONCEVM_CGROUP`, if that is set.
    pub fn cgroup(self, path: impl Into<PathBuf>) -> Self {
        Self { cgroup: Some(path.into()), ..self }
    }

    /// Runs VMs on threads of this process, **unconfined**: a guest that escaped through a device
    /// would have all of this process's access.
    pub fn in_process(self) -> Self {
        Self { in_process: true, ..self }
    }

    /// Carries a task's thread-local context, such as its tracing span, to the threads on which
    /// the async methods call hooks and listeners. `capture` runs in the task. `enter` runs on the
    /// other thread, and what it returns is dropped when the work there is done.
    #[cfg(feature = "tokio")]
    pub fn propagate_context<C: Send + 'static, G: 'static>(
        self,
        capture: fn() -> C,
        enter: fn(C) -> G,
    ) -> Self {
        let hook: ContextHook = Arc::new(move || {
            let context = capture();
            Box::new(move || Box::new(enter(context)))
        });
        Self { task_context: Some(hook), ..self }
    }

    /// Opens KVM and the store, and returns once the pools requested with [`Self::warm`] are full.
    pub fn start(mut self) -> Result<Executor, Error> {
        self.check()?;
        let host = Host::open()?;
        if host.backend() == Backend::Software {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| (self.warn)(SOFTWARE_KVM_WARNING));
        }
        let store = Store::open(self.store.clone().map_or_else(Store::default_path, Ok)?)?;
        // Remove what a killed executor left. This fails on a read-only store, which is still
        // usable.
        let _ = store.sweep();
        self.resolve_image_lists(&store)?;
        let isolation = match self.in_process {
            true => Isolation::InProcess,
            false => Isolation::workers(self.worker, self.cgroup, self.warn.clone())?,
        };
        let (tenants, progress) = (Tenants::new(self.policy), Arc::new(Reporter(self.progress)));
        let services = Services {
            programs: ProgramCache::new(store.path(), self.program_cache_mib << 20, &tenants),
            grants: Grants::new(self.broker, self.max_grant_connections, &tenants),
            progress: progress.clone(),
            backend: host.backend(),
        };
        let context = BuildContext { host, store, isolation, progress };
        let factory = PoolFactory {
            context: context.clone(),
            warn: self.warn,
            waiting_memory_kib: self.waiting_memory_kib,
        };
        let tenant_pools = TenantPools::new(self.snapshots, factory.clone(), &tenants);
        let saved = Catalog::new(&context.store, &tenants, self.retention);
        let admission =
            Arc::new(Admission::new(tenants, self.bounds, self.max_sandboxes, &context.store));
        let provider = PoolProvider {
            pools: Pools::start(self.warm_on_use, tenant_pools)?,
            factory,
            admission: admission.clone(),
            background: self.builds_in_background.then(Builds::default),
            installations: Ledger::new(),
        };
        let executor = Executor(Arc::new(Shared {
            reaper: Reaper::start()?,
            provider,
            admission,
            services,
            saved,
            context,
            name: self.name,
            #[cfg(feature = "tokio")]
            task_context: self.task_context,
        }));
        for (name, count) in &self.warm {
            executor.keep_warm(name, *count)?;
        }
        Ok(executor)
    }

    fn resolve_image_lists(&mut self, store: &Store) -> Result<(), Error> {
        let mut lists = self.policy.quotas.values_mut().filter_map(|it| it.images.as_mut());
        lists.try_for_each(|list| allowlist::resolve(list, store))
    }

    fn check(&self) -> Result<(), Error> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let is_name = |name: &str| (1..=63).contains(&name.len()) && name.chars().all(is_plain);
        if self.bounds.running == 0 {
            return Err(Error::invalid("max_running", "it must be at least 1"));
        } else if self.snapshots.max_count == 0 {
            return Err(Error::invalid("max_tenant_snapshots", "it must be at least 1"));
        } else if self.snapshots.max_age.is_zero() {
            return Err(Error::invalid("renew_snapshots_after", "it must be more than zero"));
        } else if self.retention.is_zero() {
            return Err(Error::invalid("keep_saved_for", "it must be more than zero"));
        } else if !self.name.as_deref().is_none_or(is_name) {
            let problem = "it must be 1 to 63 letters, digits, \"-\" and \"_\"";
            return Err(Error::invalid("name", problem));
        }
        for pattern in &self.policy.registry_images {
            allowlist::check_pattern("allow_registry_images", pattern)?;
        }
        for (name, grant) in &self.broker.grants {
            Broker::check(name, grant)
                .map_err(|why| Error::invalid(format!("grants.{name}"), why))?;
        }
        let mut given = self.policy.quotas.values().flat_map(|quota| &quota.grants);
        let Some(name) = given.find(|name| !self.broker.grants.contains_key(*name)) else {
            return Ok(());
        };
        Err(Error::invalid("grants", format!("a tenant has {name:?}, which is not defined")))
    }
}

fn available_memory_mib() -> u64 {
    let host = rustix::system::sysinfo();
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let limit = |directory: &Path| {
        let file = PathBuf::from("/sys/fs/cgroup").join(directory).join("memory.max");
        fs::read_to_string(file).ok()?.trim().parse().ok()
    };
    let limits = Path::new(own).ancestors().filter_map(limit);
    limits.fold(host.totalram * u64::from(host.mem_unit), u64::min) >> 20
}

impl fmt::Debug for Builder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Builder").field("store", &self.store).finish_non_exhaustive()
    }
}
