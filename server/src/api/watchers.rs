//! Watches a sandbox's directories.

use oncevm_executor::{FileEvent, FileEventKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::files::USER;
use super::processes::{MAX_WAIT_MS, wait_time};
use super::sandboxes::Done;
use crate::access::SandboxAccess;
use crate::http::{JsonBody, JsonResult, Query};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WatchRequest {
    /// The directory, by default `/workspace`.
    path: Option<String>,
    /// Whether to watch the directories below it too.
    recursive: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Watcher {
    id: u32,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EventsRequest {
    /// How long to wait for the first, by default 0.
    #[schemars(range(max = MAX_WAIT_MS))]
    wait_ms: Option<u64>,
}

/// Oldest first.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "FileEvents")]
pub(super) struct Events {
    events: Vec<Event>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "FileEvent")]
struct Event {
    /// Relative to the watched directory.
    path: String,
    kind: FileEventKind,
}

pub(super) async fn create(
    access: SandboxAccess,
    query: Query,
    JsonBody(WatchRequest { path, recursive }): JsonBody<WatchRequest>,
) -> JsonResult<Watcher> {
    let (user, path) = (query.get(USER), path.unwrap_or_default());
    let watch = move |access: &SandboxAccess| {
        Ok(Watcher { id: access.sandbox().watch(user.as_deref(), path, recursive == Some(true))? })
    };
    access.blocking(watch).await
}

pub(super) async fn take(
    access: SandboxAccess,
    JsonBody(EventsRequest { wait_ms }): JsonBody<EventsRequest>,
) -> JsonResult<Events> {
    let timeout = wait_time(wait_ms)?;
    let describe = |it: FileEvent| Event { path: it.path.to_string_lossy().into(), kind: it.kind };
    let take = move |access: &SandboxAccess| {
        let events = access.sandbox().file_events(access.item(), timeout)?;
        Ok(Events { events: events.into_iter().map(describe).collect() })
    };
    access.blocking(take).await
}

pub(super) async fn remove(access: SandboxAccess) -> JsonResult<Done> {
    access.blocking(|it| Ok(it.sandbox().unwatch(it.item()).map(|()| Done {})?)).await
}
