//! The control plane's routes for one sandbox.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::create::{DEFAULT_SECONDS, lifetime};
use super::description::Description;
use crate::access::{NamedSandbox, SandboxAccess};
use crate::e2b::ids;
use crate::e2b::network::Network;
use crate::e2b::wire::{Answer, Others, no_content, ok, refuse_others, unsupported, with_status};
use crate::http::{JsonBody, Problem};
use crate::lifecycle::{Found, Resumption, SandboxId};
use crate::sandboxes::NotFound;
use crate::service::Service;
use crate::telemetry::trace_context;

/// Extracts a `T` for the sandbox whose id the path has in E2B's form.
pub(super) struct Named<T>(pub(super) T);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Connect {
    timeout: Option<u64>,
    /// If false, a paused one boots from its files.
    memory: Option<bool>,
    #[serde(rename = "cpuCount")]
    vcpus: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Timeout {
    timeout: u64,
}

#[derive(Deserialize)]
pub(super) struct Pause {
    memory: Option<bool>,
    /// A pause always needs the guest to answer.
    #[serde(rename = "requireHealthyGuest")]
    _requires_health: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    count: Option<u32>,
    timeout: Option<u64>,
}

impl<T: FromRequestParts<Arc<Service>, Rejection = Problem>> FromRequestParts<Arc<Service>>
    for Named<T>
{
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let given = Path::<String>::from_request_parts(head, service).await.ok();
        let id = given.and_then(|Path(id)| ids::inner(&id)).ok_or(NotFound::Unknown)?;
        head.extensions.insert(NamedSandbox(id));
        T::from_request_parts(head, service).await.map(Self)
    }
}

pub(super) async fn describe(Named(named): Named<SandboxId>, headers: HeaderMap) -> Answer {
    ok(&Description::from(named.find().await?).with_access(&named.service, &headers))
}

pub(super) async fn kill(Named(named): Named<SandboxId>) -> Answer {
    named.destroy().await.and_then(|()| no_content())
}

/// It never shortens the lifetime of a sandbox that is running.
pub(super) async fn connect(
    Named(named): Named<SandboxId>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<Connect>,
) -> Answer {
    let seconds = request.timeout.unwrap_or(DEFAULT_SECONDS);
    let (lifetime, found) =
        (lifetime(&named.service, &named.caller, seconds)?, named.find().await?);
    let (running, machine) = match found {
        Found::Running(entry) => (Some(entry.clone()), entry.sandbox.machine()),
        Found::Paused(saved) => (None, saved.machine),
    };
    let sizes = [(request.vcpus, machine.vcpus), (request.memory_mib, machine.memory_mib)];
    if sizes.iter().any(|(wanted, actual)| wanted.is_some() && wanted != actual) {
        return Err(unsupported("another cpuCount or memoryMB for a sandbox that exists"));
    }
    let (status, entry) = match running {
        Some(entry) => {
            entry
                .sandbox
                .extend(Some(lifetime).filter(|it| *it > entry.sandbox.time_left()), None)?;
            (StatusCode::OK, entry)
        }
        None => {
            let reboots = request.memory == Some(false);
            let resumption = Resumption { lifetime: Some(lifetime), idle: None, reboots };
            (StatusCode::CREATED, named.resume(resumption, trace_context(&headers)).await?)
        }
    };
    with_status(status, &Description::of(&entry.sandbox).with_access(&named.service, &headers))
}

pub(super) async fn set_timeout(
    Named(access): Named<SandboxAccess>,
    JsonBody(Timeout { timeout }): JsonBody<Timeout>,
) -> Answer {
    access.sandbox().extend(Some(lifetime(&access.service, &access.caller, timeout)?), None)?;
    no_content()
}

pub(super) async fn pause(
    Named(named): Named<SandboxId>,
    JsonBody(request): JsonBody<Pause>,
) -> Answer {
    refuse_others("", &request.others)?;
    if let Found::Paused(_) = named.find().await? {
        return Err(Problem::paused());
    }
    named.pause(request.memory != Some(false)).await.and_then(|_| no_content())
}

pub(super) async fn fork(
    Named(access): Named<SandboxAccess>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<Fork>,
) -> Answer {
    let (service, seconds) = (access.service.clone(), request.timeout.unwrap_or(DEFAULT_SECONDS));
    let lifetime = lifetime(&service, &access.caller, seconds)?;
    let copies = access.fork(request.count.unwrap_or(1), trace_context(&headers)).await?;
    copies.entries().iter().try_for_each(|it| it.sandbox.extend(Some(lifetime), None))?;
    let described = copies.claim().into_iter().map(
        |copy| json!({"sandbox": Description::of(&copy.sandbox).with_access(&service, &headers)}),
    );
    with_status(StatusCode::CREATED, &described.collect())
}

pub(super) async fn update_network(
    Named(access): Named<SandboxAccess>,
    JsonBody(network): JsonBody<Network>,
) -> Answer {
    let granted = access.service.settings().config.egress_grants(access.caller.tenant_name());
    if network.allow_public_traffic.is_some() {
        return Err(unsupported("a change of allowPublicTraffic"));
    } else if network.denies_all()? {
        spawn_blocking(move || access.sandbox().narrow_grants([""; 0])).await??;
    } else if access.sandbox().grants().is_empty() && !granted.is_empty() {
        return Err(unsupported("giving the network back to a sandbox that has none"));
    }
    no_content()
}
