//! Starts, finds, pauses, resumes, forks and destroys a caller's sandboxes, with their records.

use std::sync::Arc;
use std::time::Duration;

use oncevm_executor::unstable::OnTimeout;
use oncevm_executor::{Error, Sandbox, SandboxSpec, SavedSandbox};
use opentelemetry::Context;
use opentelemetry::context::FutureExt;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::audit::Origin;
use crate::caller::Caller;
use crate::http::{Code, Problem};
use crate::log::log;
use crate::sandboxes::{Entry, MAX_REQUESTS, NotFound};
use crate::service::Service;
use crate::text::error_message;
use crate::util::set;

pub(crate) const MAX_COPIES: u32 = 256;
/// A sandbox that a request has resumed lives at least this long, so that it can answer.
const MIN_RESUMED: Duration = Duration::from_secs(300);

/// A sandbox that a caller has named, which may be running, paused or neither.
#[derive(Clone)]
pub(crate) struct SandboxId {
    pub(crate) service: Arc<Service>,
    pub(crate) caller: Caller,
    pub(crate) id: String,
}

pub(crate) enum Found {
    Running(Arc<Entry>),
    Paused(Box<SavedSandbox>),
}

/// What a resume changes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Resumption {
    pub(crate) lifetime: Option<Duration>,
    pub(crate) idle: Option<Duration>,
    pub(crate) reboots: bool,
}

/// New sandboxes whose ids no client has yet. If the client has left, they are destroyed with this.
pub(crate) struct Unclaimed(Vec<Arc<Entry>>);

impl From<NotFound> for Problem {
    fn from(missing: NotFound) -> Self {
        match missing {
            NotFound::Unknown => Self::new(Code::UnknownSandbox, "there is no such sandbox"),
            NotFound::Ended(reason) => {
                Self::new(Code::SandboxEnded, format!("the sandbox has ended: {reason}"))
            }
        }
    }
}

pub(crate) fn too_many_requests() -> Problem {
    Problem::new(Code::Overloaded, format!("the sandbox has {MAX_REQUESTS} requests in progress"))
}

impl SandboxId {
    pub(crate) async fn find(&self) -> Result<Found, Problem> {
        if let Ok(entry) = self.service.sandboxes.find(&self.caller, &self.id)
            && !entry.is_overdue()
        {
            return Ok(Found::Running(entry));
        }
        let _turn = self.service.sandboxes.turn(&self.id).await;
        self.find_in_turn().await
    }

    async fn find_in_turn(&self) -> Result<Found, Problem> {
        let missing = match self.service.sandboxes.find(&self.caller, &self.id) {
            Ok(entry) => return Ok(Found::Running(entry)),
            Err(missing) => missing,
        };
        let Self { service, caller, id } = self.clone();
        let has_ended = matches!(missing, NotFound::Ended(_));
        let paused = spawn_blocking(move || {
            if has_ended {
                // Until then it holds on to its last pause.
                service.sandboxes.remove_ended();
            }
            service.executor.paused_sandbox(caller.tenant_name(), &id)
        });
        match paused.await? {
            Err(Error::UnknownSandbox { .. }) => Err(missing.into()),
            paused => Ok(Found::Paused(paused?.into())),
        }
    }

    /// Resumes a paused one only if it was started with that wish.
    pub(crate) async fn running(&self) -> Result<Arc<Entry>, Problem> {
        match self.find().await? {
            Found::Running(entry) => Ok(entry),
            Found::Paused(saved) if saved.lifecycle.auto_resume => {
                let ceiling = self.service.ceilings(self.caller.tenant_name()).lifetime_ms;
                let lifetime = saved.lifetime.max(MIN_RESUMED).min(Duration::from_millis(ceiling));
                let resumption = Resumption { lifetime: Some(lifetime), ..Resumption::default() };
                self.resume(resumption, Context::current()).await
            }
            Found::Paused(_) => Err(Problem::paused()),
        }
    }

    /// One that is paused already stays so.
    pub(crate) async fn pause(&self, keeps_memory: bool) -> Result<SavedSandbox, Problem> {
        let named = self.clone();
        // It goes on if the client leaves, so that the end of the sandbox is recorded at once.
        let pause = async move {
            let entry = match named.find().await? {
                Found::Running(entry) => entry,
                Found::Paused(saved) => return Ok(*saved),
            };
            let _permit =
                entry.requests.clone().try_acquire_owned().map_err(|_| too_many_requests())?;
            let outcome = match keeps_memory {
                true => entry.sandbox.pause_async().await,
                false => entry.sandbox.pause_files_async().await,
            };
            let is_paused = entry.sandbox.is_paused();
            spawn_blocking(move || {
                // The last reference frees its VM, which blocks.
                drop(entry);
                named.service.sandboxes.remove_ended();
                let (executor, tenant) = (&named.service.executor, named.caller.tenant_name());
                outcome.or_else(|error| match is_paused {
                    true => executor.paused_sandbox(tenant, &named.id),
                    false => Err(error),
                })
            })
            .await?
            .map_err(Problem::from)
        };
        tokio::spawn(pause).await?
    }

    /// One that another request has resumed meanwhile is returned as it is.
    pub(crate) async fn resume(
        &self,
        Resumption { lifetime, idle, reboots }: Resumption,
        context: Context,
    ) -> Result<Arc<Entry>, Problem> {
        reject_if_draining(&self.service)?;
        let mut spec = SandboxSpec::resume(&self.id).tenant(self.caller.tenant_name());
        spec = set(set(spec, lifetime, SandboxSpec::lifetime), idle, SandboxSpec::idle_timeout);
        let (named, spec) = (self.clone(), if reboots { spec.reboot() } else { spec });
        // Its processes run at once, so it is registered even if the client has left. That has its id.
        let resume = async move {
            let _turn = named.service.sandboxes.turn(&named.id).await;
            if let Found::Running(entry) = named.find_in_turn().await? {
                return Ok(entry);
            }
            let Self { service, caller, .. } = named;
            let sandbox =
                service.executor.sandbox_async(spec).with_context(context.clone()).await?;
            let registered = register(service, caller, context, vec![sandbox], Origin::Resumed);
            Ok(registered.await?.claim().remove(0))
        };
        tokio::spawn(resume).await?
    }

    pub(crate) async fn destroy(self) -> Result<(), Problem> {
        // A running one is destroyed at once, even if its guest is drawing out a pause.
        let _turn = match self.service.sandboxes.find(&self.caller, &self.id) {
            Ok(_) => None,
            Err(_) => Some(self.service.sandboxes.turn(&self.id).await),
        };
        let destroy = move || {
            let Self { service, caller, id } = &self;
            let running = service.sandboxes.find(caller, id).map(|entry| entry.sandbox.destroy());
            service.sandboxes.remove_ended();
            // It may have been paused just now.
            match (self.remove_paused()?, running) {
                (false, Err(missing)) => Err(missing.into()),
                _ => Ok(()),
            }
        };
        spawn_blocking(destroy).await?
    }

    /// Returns false if there is no such paused sandbox. One that cannot be read is removed too.
    fn remove_paused(&self) -> Result<bool, Problem> {
        let Self { service, caller, id } = self;
        match service.executor.remove_paused_sandbox(caller.tenant_name(), id) {
            Err(Error::UnknownSandbox { .. }) => return Ok(false),
            removed => removed?,
        }
        service.sandboxes.note_removal(caller, id);
        record(service, caller, "pause_end", Some(id), None).map(|()| true)
    }
}

pub(crate) async fn start(
    service: &Arc<Service>,
    caller: &Caller,
    spec: SandboxSpec,
    context: Context,
) -> Result<Unclaimed, Problem> {
    reject_if_draining(service)?;
    let origin = spec.snapshot_name().map_or(Origin::Image, |name| Origin::Snapshot(name.into()));
    let start = service.executor.sandbox_async(spec.tenant(caller.tenant_name()));
    let sandbox = start.with_context(context.clone()).await?;
    register(service.clone(), caller.clone(), context, vec![sandbox], origin).await
}

/// `guard` is kept until the work has ended.
pub(crate) async fn fork(
    (service, caller): (Arc<Service>, Caller),
    (original, guard): (Arc<Sandbox>, impl Send + 'static),
    count: u32,
    context: Context,
) -> Result<Unclaimed, Problem> {
    reject_if_draining(&service)?;
    if !(1..=MAX_COPIES).contains(&count) {
        return Err(Problem::invalid("count", format!("it must be from 1 to {MAX_COPIES}")));
    }
    // A copy runs its processes at once, so it gets its audit records even if the client has left.
    // Then the server drops this future, and so the receiver.
    let (client, _waiting) = oneshot::channel::<()>();
    let fork = async move {
        let _guard = guard;
        let copies = original.forks_async(count as usize, || !client.is_closed()).await?;
        register(service, caller, context, copies, Origin::Fork(original.id().into())).await
    };
    tokio::spawn(fork).await?
}

/// The caller's running sandboxes, and then its paused ones.
pub(crate) async fn list(service: Arc<Service>, caller: Caller) -> Result<Vec<Found>, Problem> {
    let list = move || {
        let running = service.sandboxes.list(&caller);
        let mut paused = service.executor.paused_sandboxes(caller.tenant_name())?;
        paused.retain(|saved| running.iter().all(|it| it.sandbox.id() != saved.name));
        let paused = paused.into_iter().map(|saved| Found::Paused(saved.into()));
        Ok(running.into_iter().map(Found::Running).chain(paused).collect())
    };
    spawn_blocking(list).await?
}

/// Begins to pause those whose time is up, and that were started with that wish.
pub(crate) fn pause_overdue(service: &Arc<Service>) {
    for entry in service.sandboxes.take_overdue() {
        let service = service.clone();
        tokio::spawn(async move {
            let sandbox = &entry.sandbox;
            let files_only = sandbox.lifecycle().on_timeout == OnTimeout::PauseFiles;
            let is_idle = !sandbox.time_left().is_zero();
            // A client may have given it more time while a cell delayed this.
            let confirm = async {
                let turn = service.sandboxes.turn(sandbox.id()).await;
                (is_idle || sandbox.time_left().is_zero()).then_some(turn)
            };
            match sandbox.pause_if_async(files_only, confirm).await {
                Ok(Some(_)) | Err(Error::SandboxEnded { .. }) => {}
                Ok(None) | Err(Error::RateLimited { .. }) => entry.retry_pause(),
                Err(error) => {
                    let cause = error_message(&error);
                    log(format_args!("cannot pause sandbox {}: {cause}", sandbox.id()));
                    sandbox.stop();
                }
            }
            spawn_blocking(move || {
                drop(entry);
                service.sandboxes.remove_ended();
            });
        });
    }
}

async fn register(
    service: Arc<Service>,
    caller: Caller,
    context: Context,
    sandboxes: Vec<Arc<Sandbox>>,
    origin: Origin,
) -> Result<Unclaimed, Problem> {
    let insert = move || {
        let _entered = context.attach();
        service.sandboxes.insert_all(&caller, &sandboxes, &origin).map(Unclaimed)
    };
    let inserted = spawn_blocking(insert).await?;
    inserted.map_err(|error| Problem::audit_failure("the start of a sandbox", &error))
}

impl Unclaimed {
    pub(crate) fn entries(&self) -> &[Arc<Entry>] {
        &self.0
    }

    pub(crate) fn claim(mut self) -> Vec<Arc<Entry>> {
        std::mem::take(&mut self.0)
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        for entry in &self.0 {
            // What a resumed one has saved stays.
            entry.sandbox.stop();
        }
    }
}

pub(crate) fn reject_if_draining(service: &Service) -> Result<(), Problem> {
    if service.is_draining() {
        return Err(Problem::new(Code::NotReady, "the service is draining, and starts no sandbox"));
    }
    Ok(())
}

/// Records a change to the caller's paused sandboxes or snapshots.
pub(crate) fn record(
    service: &Service,
    caller: &Caller,
    event: &str,
    sandbox: Option<&str>,
    snapshot: Option<&str>,
) -> Result<(), Problem> {
    let Some(audit) = &service.audit else { return Ok(()) };
    let recorded = audit.saved(caller, event, sandbox, snapshot);
    recorded.map_err(|error| Problem::audit_failure("a change to what is saved", &error))
}
