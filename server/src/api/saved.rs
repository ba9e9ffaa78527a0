//! Pausing and resuming sandboxes, and named snapshots.

use std::time::Duration;

use axum::Extension;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use oncevm_executor::SandboxSpec;
use opentelemetry::context::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::description::{Description, Snapshot};
use super::extractor::{Found, SandboxAccess, SandboxId, too_many_requests};
use super::sandboxes::{Done, record, register, reject_if_draining};
use crate::audit::Origin;
use crate::caller::Caller;
use crate::http::{Code, Json, JsonBody, JsonResult, Problem};
use crate::service::Shared;
use crate::telemetry::trace_context;
use crate::util::set;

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
pub(super) async fn pause(named: SandboxId) -> JsonResult<Description> {
    // It goes on if the client leaves, so that the end of the sandbox is recorded at once.
    let pause = async move {
        let entry = match named.find().await? {
            Found::Running(entry) => entry,
            Found::Paused(saved) => return Ok(*saved),
        };
        let _permit =
            entry.requests.clone().try_acquire_owned().map_err(|_| too_many_requests())?;
        let outcome = entry.sandbox.pause_async().await;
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
    Ok(Json::new(&tokio::spawn(pause).await??.into()))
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
    let SandboxId { service, caller, id, .. } = named;
    reject_if_draining(&service)?;
    let mut spec = SandboxSpec::resume(id).tenant(caller.tenant_name());
    spec = set(set(spec, lifetime, SandboxSpec::lifetime), idle, SandboxSpec::idle_timeout);
    spec = if request.reboot == Some(true) { spec.reboot() } else { spec };
    // Its processes run at once, so it is registered even if the client has left. That has its id.
    let context = trace_context(&headers);
    let resume = async move {
        let sandbox = service.executor.sandbox_async(spec).with_context(context.clone()).await?;
        let registered = register(service, caller, context, vec![sandbox], Origin::Resumed).await?;
        Ok::<_, Problem>(registered.claim())
    };
    Ok(Json::new(&tokio::spawn(resume).await??[0]))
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
