//! Creating, listing, changing, forking and deleting sandboxes.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use oncevm_executor::{Error, Sandbox, SandboxSpec};
use opentelemetry::Context;
use opentelemetry::context::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::description::Description;
use super::extractor::{Found, SandboxAccess, SandboxId};
use crate::audit::Origin;
use crate::caller::Caller;
use crate::http::{Code, Json, JsonBody, JsonBytes, JsonResult, Problem};
use crate::sandboxes::Entry;
use crate::service::{Service, Shared};
use crate::task_context::with_guard;
use crate::telemetry::trace_context;

const MAX_COPIES: u32 = 256;

#[derive(Serialize, JsonSchema)]
pub(super) struct Sandboxes {
    sandboxes: Vec<Description>,
}

/// An empty response.
#[derive(Serialize, JsonSchema)]
pub(super) struct Done {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ForkRequest {
    /// The number of copies, by default 1.
    #[schemars(range(min = 1, max = MAX_COPIES))]
    count: Option<u32>,
}

/// What is left out stays as it is.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct UpdateRequest {
    /// Its maximum lifetime, counted from now.
    #[schemars(range(min = 1))]
    lifetime_ms: Option<u64>,
    /// How long it lasts without a request, from now on.
    #[schemars(range(min = 1))]
    idle_ms: Option<u64>,
    /// The grants that it keeps, of those that it has. It loses the others for good, and their
    /// connections are cut.
    grants: Option<Vec<String>>,
}

pub(super) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: JsonBytes,
) -> JsonResult<Description> {
    reject_if_draining(&service)?;
    let (spec, reservation) = body.parse(SandboxSpec::from_json)?;
    let context = trace_context(&headers);
    let origin = spec.snapshot_name().map_or(Origin::Image, |name| Origin::Snapshot(name.into()));
    let start = service.executor.sandbox_async(spec.tenant(caller.tenant_name()));
    let sandbox = with_guard(reservation, start).with_context(context.clone()).await?;
    Ok(Json::new(&register(service, caller, context, vec![sandbox], origin).await?.claim()[0]))
}

pub(super) async fn fork(
    access: SandboxAccess,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ForkRequest>,
) -> JsonResult<Sandboxes> {
    reject_if_draining(&access.service)?;
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_COPIES).contains(&count) {
        return Err(Problem::invalid("count", format!("it must be from 1 to {MAX_COPIES}")));
    }
    // A copy runs its processes at once, so it gets its audit records even if the client has left.
    // Then the server drops this future, and so the receiver.
    let (context, (client, _waiting)) = (trace_context(&headers), oneshot::channel::<()>());
    let fork = async move {
        let copies = access.sandbox().forks_async(count as usize, || !client.is_closed()).await?;
        let origin = Origin::Fork(access.sandbox().id().into());
        register(access.service.clone(), access.caller.clone(), context, copies, origin).await
    };
    Ok(Json::new(&Sandboxes { sandboxes: tokio::spawn(fork).await??.claim() }))
}

pub(super) async fn list(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
) -> JsonResult<Sandboxes> {
    let list = move || {
        let running = service.sandboxes.list(&caller);
        let mut paused = service.executor.paused_sandboxes(caller.tenant_name())?;
        paused.retain(|saved| running.iter().all(|it| it.sandbox.id() != saved.name));
        let running = running.iter().map(|entry| Description::of(entry));
        let sandboxes = running.chain(paused.into_iter().map(Description::from)).collect();
        Ok(Json::new(&Sandboxes { sandboxes }))
    };
    spawn_blocking(list).await?
}

pub(super) async fn describe(named: SandboxId) -> JsonResult<Description> {
    Ok(Json::new(&match named.find().await? {
        Found::Running(entry) => Description::of(&entry),
        Found::Paused(saved) => (*saved).into(),
    }))
}

pub(super) async fn update(
    access: SandboxAccess,
    JsonBody(request): JsonBody<UpdateRequest>,
) -> JsonResult<Description> {
    let update = move |access: &SandboxAccess| {
        let [lifetime, idle] =
            [request.lifetime_ms, request.idle_ms].map(|it| it.map(Duration::from_millis));
        let sandbox = access.sandbox();
        // A request with one bad field changes nothing.
        let kept = request.grants.map(|names| sandbox.select_grants(names)).transpose()?;
        sandbox.extend(lifetime, idle)?;
        if let Some(kept) = kept {
            sandbox.narrow_grants(kept)?;
        }
        Ok(Description::of(&access.entry))
    };
    access.blocking(update).await
}

pub(super) async fn destroy(named: SandboxId) -> JsonResult<Done> {
    let destroy = move || {
        let SandboxId { service, caller, id, .. } = &named;
        let running = service.sandboxes.find(caller, id).map(|entry| entry.sandbox.destroy());
        service.sandboxes.remove_ended();
        // It may have been paused just now.
        match (remove_paused(&named)?, running) {
            (false, Err(missing)) => Err(Problem::from(missing)),
            _ => Ok(Json::new(&Done {})),
        }
    };
    spawn_blocking(destroy).await?
}

/// Returns false if there is no such paused sandbox. One that cannot be read is removed too.
fn remove_paused(named: &SandboxId) -> Result<bool, Problem> {
    let SandboxId { service, caller, id, .. } = named;
    match service.executor.remove_paused_sandbox(caller.tenant_name(), id) {
        Err(Error::UnknownSandbox { .. }) => return Ok(false),
        removed => removed?,
    }
    service.sandboxes.note_removal(caller, id);
    record(service, caller, "pause_end", Some(id), None).map(|()| true)
}

pub(super) async fn register(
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

/// New sandboxes whose ids no client has yet. If the client has left, they are destroyed with this.
pub(super) struct Unclaimed(Vec<Arc<Entry>>);

impl Unclaimed {
    pub(super) fn claim(mut self) -> Vec<Description> {
        std::mem::take(&mut self.0).iter().map(|entry| Description::of(entry)).collect()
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

pub(super) fn reject_if_draining(service: &Service) -> Result<(), Problem> {
    if service.is_draining() {
        return Err(Problem::new(Code::NotReady, "the service is draining, and starts no sandbox"));
    }
    Ok(())
}

pub(super) fn record(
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
