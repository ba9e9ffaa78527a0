//! Creating, listing, forking and deleting sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use oncevm_executor::{Machine, Sandbox, SandboxSpec};
use opentelemetry::Context;
use opentelemetry::context::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::extractor::SandboxAccess;
use crate::caller::Caller;
use crate::http::{Code, Json, JsonBody, JsonBytes, JsonResult, Problem};
use crate::sandboxes::Entry;
use crate::service::{Service, Shared};
use crate::task_context::with_guard;
use crate::telemetry::trace_context;

const MAX_COPIES: u32 = 256;

/// A sandbox.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Sandbox")]
pub(super) struct Description {
    /// If the executor has a name, the id begins with that name and a dot.
    id: String,
    /// The digest of its image.
    image: String,
    image_name: String,
    machine: Machine,
    /// The sandbox that it is a copy of.
    parent: Option<String>,
    grants: Vec<String>,
    labels: BTreeMap<String, String>,
    /// What was passed over in its requirements.
    warnings: Vec<String>,
    /// Its remaining lifetime.
    expires_in_ms: u64,
}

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

impl Description {
    fn of(entry: &Arc<Entry>) -> Self {
        let Entry { sandbox, parent, .. } = &**entry;
        Self {
            id: sandbox.id().into(),
            image: sandbox.image().into(),
            image_name: sandbox.image_name().into(),
            machine: sandbox.machine(),
            parent: parent.clone(),
            grants: sandbox.grants().into(),
            labels: sandbox.labels().clone(),
            warnings: sandbox.warnings().into(),
            expires_in_ms: sandbox.time_left().as_millis().try_into().unwrap_or(u64::MAX),
        }
    }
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
    let start = service.executor.sandbox_async(spec.tenant(caller.tenant_name()));
    let sandbox = with_guard(reservation, start).with_context(context.clone()).await?;
    Ok(Json::new(&register(service, caller, context, vec![sandbox], None).await?.claim()[0]))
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
        let parent = Some(access.sandbox().id().into());
        register(access.service.clone(), access.caller.clone(), context, copies, parent).await
    };
    Ok(Json::new(&Sandboxes { sandboxes: tokio::spawn(fork).await??.claim() }))
}

pub(super) async fn list(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
) -> Json<Sandboxes> {
    let sandboxes = service.sandboxes.list(&caller).iter().map(Description::of).collect();
    Json::new(&Sandboxes { sandboxes })
}

pub(super) async fn describe(access: SandboxAccess) -> Json<Description> {
    Json::new(&Description::of(&access.entry))
}

pub(super) async fn destroy(access: SandboxAccess) -> JsonResult<Done> {
    let destroy = |access: &SandboxAccess| {
        access.sandbox().destroy();
        access.service.sandboxes.remove_ended();
        Ok(Done {})
    };
    access.blocking(destroy).await
}

async fn register(
    service: Arc<Service>,
    caller: Caller,
    context: Context,
    sandboxes: Vec<Arc<Sandbox>>,
    parent: Option<String>,
) -> Result<Unclaimed, Problem> {
    let insert = move || {
        let _entered = context.attach();
        service.sandboxes.insert_all(&caller, &sandboxes, parent.as_deref()).map(Unclaimed)
    };
    let inserted = spawn_blocking(insert).await?;
    inserted.map_err(|error| Problem::audit_failure("the start of a sandbox", &error))
}

/// New sandboxes whose ids no client has yet. If the client has left, they are destroyed with this.
struct Unclaimed(Vec<Arc<Entry>>);

impl Unclaimed {
    fn claim(mut self) -> Vec<Description> {
        std::mem::take(&mut self.0).iter().map(Description::of).collect()
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        for entry in &self.0 {
            entry.sandbox.destroy();
        }
    }
}

fn reject_if_draining(service: &Service) -> Result<(), Problem> {
    if service.is_draining() {
        return Err(Problem::new(Code::NotReady, "the service is draining, and starts no sandbox"));
    }
    Ok(())
}
