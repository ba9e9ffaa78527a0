//! How the API describes a sandbox, whether it runs or is paused, and a snapshot.

use std::collections::BTreeMap;
use std::time::Duration;

use oncevm_executor::{Machine, SavedSandbox};
use schemars::JsonSchema;
use serde::Serialize;

use crate::lifecycle::Found;
use crate::sandboxes::Entry;
use crate::util::timestamp;

/// A sandbox.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Sandbox")]
pub(super) struct Description {
    /// If the executor has a name, the id begins with that name and a dot.
    id: String,
    state: State,
    /// The digest of its image.
    image: String,
    image_name: String,
    machine: Machine,
    /// The sandbox that it is a copy of.
    parent: Option<String>,
    grants: Vec<String>,
    labels: BTreeMap<String, String>,
    /// What was passed over in its requirements, and what it has lost since it was saved.
    warnings: Vec<String>,
    /// Whether it booted from its saved files, so that the processes that it had are gone.
    processes_lost: bool,
    /// Its remaining lifetime, or how long it is kept if it is paused.
    expires_in_ms: u64,
    /// While it runs: how long it lasts from now on without a request.
    idle_expires_in_ms: Option<u64>,
    /// While it is paused: what is stored.
    paused: Option<Paused>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "SandboxState")]
enum State {
    Running,
    Paused,
}

#[derive(Serialize, JsonSchema)]
struct Paused {
    /// In RFC 3339 form.
    saved_at: String,
    /// Its disk space, without what it shares with its image.
    size_bytes: u64,
    /// Whether it ran on after `saved_at` and lost its VM, as in a crash of the service.
    rolled_back: bool,
}

/// A sandbox that was saved under a name.
#[derive(Serialize, JsonSchema)]
pub(super) struct Snapshot {
    name: String,
    /// The sandbox that was saved.
    sandbox: String,
    /// The digest of its image.
    image: String,
    image_name: String,
    machine: Machine,
    grants: Vec<String>,
    labels: BTreeMap<String, String>,
    /// In RFC 3339 form.
    saved_at: String,
    /// Its disk space, without what it shares with its image.
    size_bytes: u64,
    /// How long it is kept, unless a sandbox is started from it.
    expires_in_ms: u64,
}

impl Description {
    pub(super) fn of(entry: &Entry) -> Self {
        let Entry { sandbox, parent, .. } = entry;
        Self {
            id: sandbox.id().into(),
            state: State::Running,
            image: sandbox.image().into(),
            image_name: sandbox.image_name().into(),
            machine: sandbox.machine(),
            parent: parent.clone(),
            grants: sandbox.grants().into(),
            labels: sandbox.labels().clone(),
            warnings: sandbox.warnings().into(),
            processes_lost: sandbox.has_lost_processes(),
            expires_in_ms: milliseconds(sandbox.time_left()),
            idle_expires_in_ms: Some(milliseconds(sandbox.idle_time_left())),
            paused: None,
        }
    }
}

impl From<Found> for Description {
    fn from(found: Found) -> Self {
        match found {
            Found::Running(entry) => Self::of(&entry),
            Found::Paused(saved) => (*saved).into(),
        }
    }
}

impl From<SavedSandbox> for Description {
    fn from(saved: SavedSandbox) -> Self {
        let (saved_at, size_bytes) = (timestamp(saved.saved_at), saved.size_bytes);
        Self {
            id: saved.name,
            state: State::Paused,
            image: saved.image,
            image_name: saved.image_name,
            machine: saved.machine,
            parent: None,
            grants: saved.grants,
            labels: saved.labels,
            warnings: Vec::new(),
            processes_lost: false,
            expires_in_ms: milliseconds(saved.time_left),
            idle_expires_in_ms: None,
            paused: Some(Paused { saved_at, size_bytes, rolled_back: saved.is_rolled_back }),
        }
    }
}

impl From<SavedSandbox> for Snapshot {
    fn from(saved: SavedSandbox) -> Self {
        Self {
            saved_at: timestamp(saved.saved_at),
            name: saved.name,
            sandbox: saved.sandbox,
            image: saved.image,
            image_name: saved.image_name,
            machine: saved.machine,
            grants: saved.grants,
            labels: saved.labels,
            size_bytes: saved.size_bytes,
            expires_in_ms: milliseconds(saved.time_left),
        }
    }
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
