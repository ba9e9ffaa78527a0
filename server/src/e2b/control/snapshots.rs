//! Snapshots, whose ids serve as templates.

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use oncevm_executor::SavedSandbox;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::page::{page, parameter};
use super::sandboxes::Named;
use crate::access::SandboxAccess;
use crate::caller::Caller;
use crate::e2b::wire::{Answer, unsupported, with_status};
use crate::e2b::{ids, labels};
use crate::http::{JsonBody, Query};
use crate::lifecycle::record;
use crate::service::Shared;

pub(super) const PARAMETERS: [&str; 4] = ["sandboxID", "name", "limit", "nextToken"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

fn describe(saved: &SavedSandbox) -> Value {
    json!({"snapshotID": saved.name, "names": [saved.name]})
}

/// As with E2B, a name then stands for the newest snapshot that was given it.
pub(super) async fn create(
    Named(access): Named<SandboxAccess>,
    JsonBody(request): JsonBody<NewSnapshot>,
) -> Answer {
    if request.memory == Some(false) {
        return Err(unsupported("a snapshot without memory"));
    }
    let name = request.name.map_or_else(ids::random, |name| ids::snapshot_of(&name))?;
    let save = move || {
        let sandbox = access.sandbox();
        record(&access.service, &access.caller, "snapshot", Some(sandbox.id()), Some(&name))?;
        with_status(StatusCode::CREATED, &describe(&sandbox.replace_snapshot(&name)?))
    };
    spawn_blocking(save).await?
}

pub(super) async fn list(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Answer {
    let sandbox = parameter(&query, "sandboxID");
    let name = parameter(&query, "name").map(|name| ids::snapshot_of(&name).ok());
    let is_wanted = |it: &SavedSandbox| {
        !it.labels.contains_key(labels::BUILD)
            && sandbox.as_ref().is_none_or(|id| *id == ids::outer(&it.sandbox))
            && name.as_ref().is_none_or(|name| name.as_ref() == Some(&it.name))
    };
    let tenant = caller.tenant_name().to_owned();
    let all = spawn_blocking(move || service.executor.snapshots(&tenant)).await??;
    let items = all.iter().filter(|it| is_wanted(it));
    page(&caller, &query, items.map(|it| (it.saved_at, it.name.clone(), describe(it))))
}
