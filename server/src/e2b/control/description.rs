//! How the control plane describes a sandbox.

use std::time::SystemTime;

use axum::http::{HeaderMap, header};
use oncevm_executor::unstable::{Lifecycle, OnTimeout, SandboxSecret};
use oncevm_executor::{Machine, Sandbox};
use serde_json::{Value, json};

use crate::e2b::labels::{self, Labels, TEMPLATE};
use crate::e2b::{ids, tokens};
use crate::http::is_loopback;
use crate::lifecycle::Found;
use crate::service::Service;
use crate::util::timestamp;

/// Clients use a feature only from the version of E2B's own server that brought it.
const ENVD_VERSION: &str = "0.6.4";

/// What a running sandbox and a paused one both have.
pub(super) struct Description {
    pub(super) id: String,
    pub(super) template: String,
    pub(super) metadata: Labels,
    pub(super) started_at: SystemTime,
    pub(super) machine: Machine,
    ends_at: SystemTime,
    /// If it is paused, when it will be removed.
    expires_at: Option<SystemTime>,
    lifecycle: Lifecycle,
    secret: Option<SandboxSecret>,
    has_grants: bool,
}

impl From<Found> for Description {
    fn from(found: Found) -> Self {
        match found {
            Found::Running(entry) => Self::of(&entry.sandbox),
            Found::Paused(saved) => Self {
                id: ids::outer(&saved.name),
                template: saved.labels.get(TEMPLATE).unwrap_or(&saved.image_name).clone(),
                metadata: labels::metadata(&saved.labels),
                started_at: saved.started_at,
                machine: saved.machine,
                ends_at: saved.saved_at,
                expires_at: Some(SystemTime::now() + saved.time_left),
                lifecycle: saved.lifecycle,
                has_grants: !saved.grants.is_empty(),
                secret: saved.secret,
            },
        }
    }
}

impl Description {
    pub(super) fn of(sandbox: &Sandbox) -> Self {
        Self {
            id: ids::outer(sandbox.id()),
            template: sandbox.labels().get(TEMPLATE).map_or(sandbox.image_name(), |it| it).into(),
            metadata: labels::metadata(sandbox.labels()),
            started_at: sandbox.started_at(),
            machine: sandbox.machine(),
            ends_at: sandbox.ends_at().unwrap_or_else(SystemTime::now),
            expires_at: None,
            lifecycle: sandbox.lifecycle(),
            secret: Some(sandbox.secret().clone()),
            has_grants: !sandbox.grants().is_empty(),
        }
    }

    pub(super) fn state(&self) -> &'static str {
        if self.expires_at.is_some() { "paused" } else { "running" }
    }

    pub(super) fn listed(&self) -> Value {
        let Lifecycle { on_timeout, auto_resume } = self.lifecycle;
        let on_timeout = if on_timeout == OnTimeout::Destroy { "kill" } else { "pause" };
        json!({
            "sandboxID": self.id,
            "templateID": self.template,
            "alias": self.template,
            "clientID": "oncevm",
            "envdVersion": ENVD_VERSION,
            "state": self.state(),
            "metadata": self.metadata,
            "startedAt": timestamp(self.started_at),
            "endAt": timestamp(self.ends_at),
            "expiresAt": self.expires_at.map(timestamp),
            "pausedRetentionSeconds": null,
            "cpuCount": self.machine.vcpus,
            "memoryMB": self.machine.memory_mib,
            "diskSizeMB": self.machine.disk_mib.unwrap_or(0),
            "lifecycle": {"onTimeout": on_timeout, "autoResume": auto_resume},
            "allowInternetAccess": self.has_grants,
        })
    }

    /// With all that a client needs to reach it.
    pub(super) fn with_access(&self, service: &Service, headers: &HeaderMap) -> Value {
        let mut all = self.listed();
        all["domain"] = json!(domain(service, headers));
        if let Some(secret) = &self.secret {
            all["envdAccessToken"] = json!(tokens::access(secret));
            all["trafficAccessToken"] = json!(tokens::traffic(secret));
        }
        all
    }
}

/// What follows `PORT-ID.` in a sandbox's host names.
fn domain(service: &Service, headers: &HeaderMap) -> String {
    if let Some(domain) = &service.settings().config.e2b.domain {
        return domain.clone();
    }
    let host = headers.get(header::HOST).and_then(|it| it.to_str().ok()).unwrap_or("localhost");
    match (host.strip_prefix("api."), host.rsplit_once(':')) {
        (Some(domain), _) => domain.into(),
        // An address has no names below it, and `localhost` has them all.
        (None, Some((_, port))) if is_loopback(host.as_bytes()) => format!("localhost:{port}"),
        (None, _) => host.into(),
    }
}
