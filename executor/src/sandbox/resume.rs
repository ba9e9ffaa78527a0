//! Resuming a paused sandbox, and starting one from a named snapshot.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use oncevm_image::{SavedGuard, SavedKind};
use oncevm_protocol::Request;
use serde::de::DeserializeOwned;

use super::checkpoint::HostState;
use super::spec::SavedSource;
use super::{Base, Baseline, Identity, Reserved, Sandbox, SandboxSpec, SharedSettings, Start};
use crate::error::Context;
use crate::guest::set_time;
use crate::saved::{self, Key, Manifest, Opened};
use crate::scheduler::Scheduler;
use crate::shared::Shared;
use crate::vm::VmFactory;
use crate::{Error, Job, Machine, lock};

/// A saved sandbox that has passed its checks.
struct Resumption {
    settings: Arc<SharedSettings>,
    opened: Arc<Opened>,
    /// Only a paused sandbox has one.
    guard: Option<SavedGuard>,
    job: Job,
    times: (Duration, Duration),
    reboots: bool,
}

impl Sandbox {
    pub(super) async fn create_from_saved(
        scheduler: &Scheduler,
        shared: Arc<Shared>,
        spec: SandboxSpec,
        source: SavedSource,
    ) -> Result<Self, Error> {
        let resumption = scheduler.blocking(move || Resumption::new(shared, spec, &source)).await?;
        let reserved = resumption.settings.reserve(scheduler).await?;
        scheduler.blocking(move || resumption.start(reserved)).await
    }

    /// Whether it had to boot from its saved files, so that the processes and the cells' variables
    /// that it was saved with are gone. Its [warnings](Self::warnings) say why.
    pub fn has_lost_processes(&self) -> bool {
        self.has_lost_processes
    }
}

impl Resumption {
    fn new(shared: Arc<Shared>, spec: SandboxSpec, source: &SavedSource) -> Result<Self, Error> {
        let Shared { admission, provider, services, saved, .. } = &*shared;
        let (tenant, kind) = (&spec.job.tenant.clone(), source.kind);
        let ceilings = &admission.tenants.ceilings(tenant);
        refuse_fixed_fields(&spec, kind)?;
        ceilings.check_contents(&spec.job)?;
        let (lifetime, idle) = spec.given_times(ceilings)?;
        let (opened, guard) = saved.open(Key { tenant, kind, name: &source.name })?;
        let Opened { manifest, image, .. } = &*opened;
        provider.check_image(tenant, image.name(), image)?;
        let (mut job, mut warnings) = (spec.job, Vec::new());
        job.check_no_file_is_reserved(image.recipe())?;
        let adds = !job.env.is_empty() || !job.labels.is_empty();
        job.env = manifest.env.clone().into_iter().chain(job.env).collect();
        if !spec.replaces_labels {
            job.labels = manifest.labels.clone().into_iter().chain(job.labels).collect();
        }
        // Ceilings that were lowered since must not put what was saved out of reach.
        if adds {
            ceilings.check_contents(&job)?;
        }
        if !spec.names_grants {
            // Its files must stay within reach.
            let is_allowed = |name: &String| services.grants.is_allowed(tenant, name);
            let lost: Vec<_>;
            (job.grants, lost) = manifest.grants.iter().cloned().partition(is_allowed);
            warnings.extend(lost.iter().map(|name| format!("it has lost the grant {name:?}")));
        }
        if guard.as_ref().is_some_and(|guard| guard.slot().was_resumed()) {
            warnings
                .push("it lost its VM after its last pause, and is as it was at that pause".into());
        }
        let given_env = job.env.clone();
        services.grants.admit(&mut job, image.recipe())?;
        admission.spend(tenant)?;
        let Manifest { lifetime_ms, idle_ms, .. } = *manifest;
        let times = (
            lifetime.unwrap_or(Duration::from_millis(lifetime_ms)),
            idle.unwrap_or(Duration::from_millis(idle_ms)),
        );
        let settings = Arc::new(SharedSettings {
            base: Base {
                image: image.clone(),
                volume: opened.volume.clone(),
                guest: opened.guest(),
                _keeper: opened.clone(),
            },
            tenant: tenant.clone(),
            env: job.env.clone(),
            given_env,
            user: manifest.user.clone(),
            cwd: job.cwd.clone().or_else(|| manifest.cwd.clone()),
            labels: job.labels.clone(),
            packages: manifest.packages.clone(),
            lifecycle: if guard.is_some() { manifest.lifecycle } else { spec.lifecycle },
            warnings,
            shared,
        });
        let reboots = spec.reboots || manifest.files_only;
        Ok(Self { settings, opened, guard, job, times, reboots })
    }

    fn start(self, reserved: Reserved) -> Result<Sandbox, Error> {
        let Self { settings, opened, guard, job, times, reboots } = self;
        let (manifest, shared) = (&opened.manifest, &settings.shared);
        let baseline = match (&manifest.baseline_lost, opened.path(saved::BASELINE)) {
            (Some(reason), _) => Baseline::Lost(reason.clone()),
            (None, path) if path.exists() => Baseline::adopt(shared, &settings.tenant, &path)?,
            (None, _) => Baseline::Empty,
        };
        let source = opened.source(&shared.context, reboots)?;
        let mut identity = Identity::new(shared)?;
        if let Some(guard) = &guard {
            (identity.id, identity.started_at) = (guard.slot().name(), manifest.started_at());
            identity.secret = manifest.secret.clone().unwrap_or(identity.secret);
        }
        let start = Start {
            settings: &settings,
            reserved,
            identity: Some(identity),
            grants: &job.grants,
            times,
        };
        let (processes, contexts) = Default::default();
        let mut state =
            HostState { processes, contexts, last_number: manifest.last_process, baseline };
        let sandbox = match &source.boot {
            Some((reason, _)) => Sandbox::start_booted(start, &source.factory, state, reason)?,
            None => {
                state.processes = read_json(&opened, saved::PROCESSES)?;
                state.contexts = read_json(&opened, saved::CONTEXTS)?;
                Sandbox::start_copy(start, &source.factory, &state)?
            }
        };
        let _active = sandbox.activity.begin()?;
        if !job.files.is_empty() {
            sandbox.put_first_files(&job)?;
            sandbox.reset_diff()?;
        }
        if job.cwd.is_some() {
            sandbox.check_cwd()?;
        }
        guard.iter().try_for_each(SavedGuard::record_resumption)?;
        *lock(&sandbox.stored) = guard;
        Ok(sandbox)
    }
}

impl Sandbox {
    fn start_booted(
        start: Start,
        factory: &VmFactory,
        state: HostState,
        reason: &str,
    ) -> Result<Self, Error> {
        let mut sandbox =
            Self::start(start, factory.restore()?, state.last_number, |instance, session| {
                instance.queue_seed(session)?;
                session.queue(set_time());
                session.queue(Request::OpenSandbox { keeps_runner: false });
                Ok(())
            })?;
        let _active = sandbox.activity.begin()?;
        sandbox.has_lost_processes = true;
        sandbox
            .warnings
            .push(format!("it booted from its files, and its processes are gone: {reason}"));
        // The account may have been removed, and another user can still reach the files.
        if let Err(error @ Error::InvalidRequest { .. }) = sandbox.set_user() {
            sandbox.warnings.push(error.to_string());
        }
        sandbox.set_baseline(state.baseline);
        sandbox.remove_source();
        sandbox.session.check().map(|()| sandbox)
    }
}

fn read_json<T: DeserializeOwned>(opened: &Opened, name: &str) -> Result<T, Error> {
    let read = fs::read(opened.path(name)).and_then(|json| Ok(serde_json::from_slice(&json)?));
    read.context("read a saved sandbox's processes")
}

fn refuse_fixed_fields(spec: &SandboxSpec, kind: SavedKind) -> Result<(), Error> {
    let (job, is_paused) = (&spec.job, kind == SavedKind::Sandbox);
    let given = [
        ("language", job.language.is_some()),
        ("image", job.image.is_some()),
        ("machine", job.machine != Machine::new()),
        (job.package_field().unwrap_or_default(), job.package_field().is_some()),
        ("user", job.user.is_some()),
        ("files", is_paused && !job.files.is_empty()),
        ("history", job.has_history()),
        ("grants", is_paused && spec.names_grants),
    ];
    match given.into_iter().find(|(_, is_given)| *is_given) {
        Some((field, _)) => {
            Err(Error::invalid(field, "it stays as it was saved, so leave this out"))
        }
        None => Ok(()),
    }
}
