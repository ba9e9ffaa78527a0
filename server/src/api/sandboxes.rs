//! Creating, listing, changing, forking and deleting sandboxes.

use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use oncevm_executor::{SandboxSpec, SandboxUsage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::description::Description;
use crate::access::SandboxAccess;
use crate::caller::Caller;
use crate::http::{Json, JsonBody, JsonBytes, JsonResult};
use crate::lifecycle::{self, MAX_COPIES, SandboxId};
use crate::service::Shared;
use crate::task_context::with_guard;
use crate::telemetry::trace_context;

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
    let (spec, reservation) = body.parse(SandboxSpec::from_json)?;
    let start = lifecycle::start(&service, &caller, spec, trace_context(&headers));
    Ok(Json::new(&Description::of(&with_guard(reservation, start).await?.claim()[0])))
}

pub(super) async fn fork(
    access: SandboxAccess,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ForkRequest>,
) -> JsonResult<Sandboxes> {
    let copies = access.fork(request.count.unwrap_or(1), trace_context(&headers)).await?.claim();
    Ok(Json::new(&Sandboxes { sandboxes: copies.iter().map(|it| Description::of(it)).collect() }))
}

pub(super) async fn list(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
) -> JsonResult<Sandboxes> {
    let all = lifecycle::list(service, caller).await?;
    Ok(Json::new(&Sandboxes { sandboxes: all.into_iter().map(Description::from).collect() }))
}

pub(super) async fn describe(named: SandboxId) -> JsonResult<Description> {
    Ok(Json::new(&named.find().await?.into()))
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
    named.destroy().await.map(|()| Json::new(&Done {}))
}

pub(super) async fn usage(access: SandboxAccess) -> JsonResult<SandboxUsage> {
    access.blocking(|it| Ok(it.sandbox().usage()?)).await
}
