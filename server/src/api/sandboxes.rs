//! Creating, listing, forking and deleting sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use oncevm_executor::{Sandbox, SandboxSpec};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::extractor::SandboxAccess;
use crate::caller::Caller;
use crate::http::body::{JsonBody, JsonBytes};
use crate::http::json::Json;
use crate::http::problem::{Code, Problem};
use crate::sandboxes::Entry;
use crate::service::{Service, Shared};
use crate::telemetry::TraceContext;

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
    /// The sandbox that it is a copy of.
    parent: Option<String>,
    grants: Vec<String>,
    labels: BTreeMap<String, String>,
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
            parent: parent.clone(),
            grants: sandbox.grants().into(),
            labels: sandbox.labels().clone(),
            expires_in_ms: sandbox.time_left().as_millis().try_into().unwrap_or(u64::MAX),
        }
    }
}

pub(super) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    JsonBytes { bytes, reservation }: JsonBytes,
) -> Result<Json<Description>, Problem> {
    reject_if_draining(&service)?;
    let start = move || {
        let _guards = (reservation, TraceContext::from_headers(&headers).enter());
        let spec = SandboxSpec::from_json(&{ bytes })?.tenant(caller.tenant_name());
        NewSandboxes::register(&service, &caller, vec![service.executor.sandbox(spec)?], None)
    };
    Ok(Json::new(&spawn_blocking(start).await??.commit()[0]))
}

pub(super) async fn fork(
    access: SandboxAccess,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ForkRequest>,
) -> Result<Json<Sandboxes>, Problem> {
    reject_if_draining(&access.service)?;
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_COPIES).contains(&count) {
        return Err(Problem::invalid("count", format!("it must be from 1 to {MAX_COPIES}")));
    }
    // hyper drops this future, and so the receiver, when the client disconnects.
    let (client, _receiver) = oneshot::channel::<()>();
    let fork = move || {
        let _entered = TraceContext::from_headers(&headers).enter();
        let copies = access.sandbox().forks(count as usize)?.take_while(|_| !client.is_closed());
        // If one fails to start, the others are dropped, which destroys them.
        let copies = copies.collect::<Result<_, _>>()?;
        NewSandboxes::register(&access.service, &access.caller, copies, Some(access.sandbox().id()))
    };
    Ok(Json::new(&Sandboxes { sandboxes: spawn_blocking(fork).await??.commit() }))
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

pub(super) async fn destroy(access: SandboxAccess) -> Result<Json<Done>, Problem> {
    let destroy = |access: &SandboxAccess| {
        access.sandbox().destroy();
        access.service.sandboxes.remove_ended();
        Ok(Done {})
    };
    access.blocking(destroy).await
}

/// Sandboxes whose ids the client has not been told. Dropping this without `commit` destroys them.
struct NewSandboxes(Vec<Arc<Entry>>);

impl NewSandboxes {
    fn register(
        service: &Service,
        caller: &Caller,
        sandboxes: Vec<Sandbox>,
        parent: Option<&str>,
    ) -> Result<Self, Problem> {
        let mut registered = Self(Vec::new());
        for sandbox in sandboxes {
            let entry = (service.sandboxes.insert(caller, sandbox, parent))
                .map_err(|error| Problem::audit_failure("the start of a sandbox", &error))?;
            registered.0.push(entry);
        }
        Ok(registered)
    }

    fn commit(mut self) -> Vec<Description> {
        std::mem::take(&mut self.0).iter().map(Description::of).collect()
    }
}

impl Drop for NewSandboxes {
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
