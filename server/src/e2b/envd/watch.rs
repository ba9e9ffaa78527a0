//! Watches directories, by a stream or by polling.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::{StreamExt, stream};
use oncevm_executor::{FileEvent, FileEventKind, Sandbox};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;

use super::entries;
use super::rpc::{Call, blocking, time_to_wait};
use super::user::User;
use crate::access::SandboxAccess;
use crate::caller::Caller;
use crate::e2b::wire::Answer;
use crate::http::{Code, JsonBody, Problem, json_line};

/// In one batch of events. Later ones lack their entries, as those of removed paths do.
const MAX_ENTRIES_BYTES: usize = 2 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct WatchRequest {
    path: String,
    recursive: bool,
    include_entry: bool,
    /// A guest has none.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct WatcherRequest {
    watcher_id: String,
}

/// A client's id for a watcher is all of this, so the service keeps nothing, even through a pause.
#[derive(Clone, Serialize, Deserialize)]
struct Watcher {
    id: u32,
    /// If events are to describe their paths, the directory that these are in.
    directory: Option<PathBuf>,
}

/// Stops the watcher when its stream ends.
struct Streamed(Arc<Held>, Handle);

/// A thread that waits for the guest has this, so that it counts even after its client has left.
struct Held {
    sandbox: Arc<Sandbox>,
    watcher: Watcher,
    _guards: (Caller, OwnedSemaphorePermit),
}

impl Watcher {
    fn start(sandbox: &Sandbox, user: &User, request: &WatchRequest) -> Result<Self, Problem> {
        let path = user.resolve(sandbox, &request.path)?;
        let id = sandbox.watch(Some(&user.privileged()), &path, request.recursive)?;
        Ok(Self { id, directory: request.include_entry.then_some(path) })
    }

    fn named(WatcherRequest { watcher_id }: WatcherRequest) -> Result<Self, Problem> {
        let json = BASE64_URL_SAFE_NO_PAD.decode(watcher_id).unwrap_or_default();
        serde_json::from_slice(&json)
            .map_err(|_| Problem::new(Code::NotFound, "there is no such watcher"))
    }

    fn events(&self, sandbox: &Sandbox, timeout: Duration) -> Result<Vec<Value>, Problem> {
        let events = sandbox.file_events(self.id, timeout)?;
        let (user, mut room) = (User(None).privileged(), MAX_ENTRIES_BYTES);
        let describe = |FileEvent { path, kind, .. }: FileEvent| {
            let (name, exists) = match kind {
                FileEventKind::Created => ("EVENT_TYPE_CREATE", true),
                FileEventKind::Written => ("EVENT_TYPE_WRITE", true),
                FileEventKind::Attributes => ("EVENT_TYPE_CHMOD", true),
                FileEventKind::Removed => ("EVENT_TYPE_REMOVE", false),
                FileEventKind::Renamed => ("EVENT_TYPE_RENAME", false),
            };
            let directory = self.directory.as_ref().filter(|_| exists && room > 0);
            let details =
                directory.and_then(|it| sandbox.details(Some(&user), it.join(&path)).ok());
            let entry = details.as_ref().map(entries::describe);
            room = room.saturating_sub(entry.as_ref().map_or(0, |it| json_line(it).len()));
            json!({"name": path.to_string_lossy(), "type": name, "entry": entry})
        };
        Ok(events.into_iter().map(describe).collect())
    }
}

impl Drop for Streamed {
    fn drop(&mut self) {
        let held = self.0.clone();
        self.1.spawn_blocking(move || held.sandbox.unwatch(held.watcher.id));
    }
}

pub(super) async fn stream(access: SandboxAccess, user: User, mut call: Call) -> Answer {
    let (request, permit) = (call.only_message().await?, access.connection_permit()?);
    let start = move || {
        let (sandbox, _guards) = (access.sandbox().clone(), (access.caller.clone(), permit));
        let watcher = Watcher::start(&sandbox, &user, &request)?;
        Ok::<_, Problem>(Streamed(Arc::new(Held { sandbox, watcher, _guards }), Handle::current()))
    };
    let (streamed, deadline) = (spawn_blocking(start).await??, call.deadline);
    let events = stream::try_unfold(streamed, move |streamed| async move {
        let (held, timeout) = (streamed.0.clone(), time_to_wait(deadline)?);
        let events = spawn_blocking(move || held.watcher.events(&held.sandbox, timeout)).await??;
        let messages = match events.is_empty() {
            true => vec![json!({"keepalive": {}})],
            false => events.into_iter().map(|event| json!({"filesystem": event})).collect(),
        };
        Ok(Some((messages, streamed)))
    });
    Ok(call.respond(stream::iter([Ok(vec![json!({"start": {}})])]).chain(events)))
}

pub(super) async fn create(
    access: SandboxAccess,
    user: User,
    JsonBody(request): JsonBody<WatchRequest>,
) -> Answer {
    let create = move |access: &SandboxAccess| {
        let Watcher { id, directory } = Watcher::start(access.sandbox(), &user, &request)?;
        let directory = directory.map(|it| it.to_string_lossy().into_owned().into());
        Ok(
            json!({"watcherId": BASE64_URL_SAFE_NO_PAD.encode(json_line(&Watcher { id, directory }))}),
        )
    };
    blocking(access, create).await
}

pub(super) async fn take(
    access: SandboxAccess,
    JsonBody(request): JsonBody<WatcherRequest>,
) -> Answer {
    let watcher = Watcher::named(request)?;
    blocking(access, move |it| Ok(json!({"events": watcher.events(it.sandbox(), Duration::ZERO)?})))
        .await
}

pub(super) async fn remove(
    access: SandboxAccess,
    JsonBody(request): JsonBody<WatcherRequest>,
) -> Answer {
    let Watcher { id, .. } = Watcher::named(request)?;
    blocking(access, move |it| Ok(it.sandbox().unwatch(id).map(|()| json!({}))?)).await
}
