//! Pausing and resuming sandboxes, and named snapshots.

use std::time::Duration;

use axum::Extension;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::description::{Description, Snapshot};
use super::sandboxes::Done;
use crate::access::SandboxAccess;
use crate::caller::Caller;
use crate::http::{Code, Json, JsonBody, JsonResult, Problem};
use crate::lifecycle::{Found, Resumption, SandboxId, record};
use crate::service::Shared;
use crate::telemetry::trace_context;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PauseRequest {
    /// If false, it will boot from its files, without its processes.
    keep_memory: Option<bool>,
}

/// What is left out stays as it was.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ResumeRequest {
    /// Its maximum lifetime from now on.
    #[schemars(range(min = 1))]
    lifetime_ms: Option<u64>,
    /// How long it lasts without a request.
    #[schemars(range(min = 1))]
    idle_ms: Option<u64>,
    /// Whether to boot it from its files, without its processes.
    reboot: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SnapshotRequest {
    /// Up to 64 letters, digits and `-_.`, in any letter case.
    #[schemars(length(min = 1, max = 64))]
    name: String,
    /// Whether it takes the place of a snapshot of that name.
    replace: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Snapshots {
    snapshots: Vec<Snapshot>,
}

/// A sandbox that is paused already stays so, which makes a retry safe.
pub(super) async fn pause(
    named: SandboxId,
    JsonBody(request): JsonBody<PauseRequest>,
) -> JsonResult<Description> {
    Ok(Json::new(&named.pause(request.keep_memory != Some(false)).await?.into()))
}

/// A sandbox that is running already only gets the new times, which makes a retry safe.
pub(super) async fn resume(
    named: SandboxId,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ResumeRequest>,
) -> JsonResult<Description> {
    let [lifetime, idle] =
        [request.lifetime_ms, request.idle_ms].map(|it| it.map(Duration::from_millis));
    if let Found::Running(entry) = named.find().await? {
        if request.reboot == Some(true) {
            return Err(Problem::invalid("reboot", "the sandbox is running; pause it first"));
        }
        entry.sandbox.extend(lifetime, idle)?;
        return Ok(Json::new(&Description::of(&entry)));
    }
    let resumption = Resumption { lifetime, idle, reboots: request.reboot == Some(true) };
    Ok(Json::new(&Description::of(&*named.resume(resumption, trace_context(&headers)).await?)))
}

pub(super) async fn save_snapshot(
    access: SandboxAccess,
    JsonBody(SnapshotRequest { name, replace }): JsonBody<SnapshotRequest>,
) -> JsonResult<Snapshot> {
    let save = move |access: &SandboxAccess| {
        let sandbox = access.sandbox();
        record(&access.service, &access.caller, "snapshot", Some(sandbox.id()), Some(&name))?;
        let is_replacement = replace == Some(true);
        let saved = if is_replacement {
            sandbox.replace_snapshot(&name)
        } else {
            sandbox.save_snapshot(&name)
        };
        Ok(saved?.into())
    };
    access.blocking(save).await
}

pub(super) async fn list_snapshots(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
) -> JsonResult<Snapshots> {
    let found = spawn_blocking(move || service.executor.snapshots(caller.tenant_name())).await??;
    Ok(Json::new(&Snapshots { snapshots: found.into_iter().map(Snapshot::from).collect() }))
}

pub(super) async fn describe_snapshot(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    name: Result<Path<String>, PathRejection>,
) -> JsonResult<Snapshot> {
    let name = snapshot_name(name)?;
    let found = spawn_blocking(move || service.executor.snapshot(caller.tenant_name(), &name));
    Ok(Json::new(&found.await??.into()))
}

pub(super) async fn remove_snapshot(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    name: Result<Path<String>, PathRejection>,
) -> JsonResult<Done> {
    let name = snapshot_name(name)?;
    let remove = move || {
        service.executor.remove_snapshot(caller.tenant_name(), &name)?;
        record(&service, &caller, "snapshot_end", None, Some(&name))
    };
    spawn_blocking(remove).await?.map(|()| Json::new(&Done {}))
}

fn snapshot_name(name: Result<Path<String>, PathRejection>) -> Result<String, Problem> {
    name.map(|it| it.0)
        .map_err(|_| Problem::new(Code::UnknownSnapshot, "there is no such snapshot"))
}
