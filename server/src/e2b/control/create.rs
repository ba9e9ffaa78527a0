//! Starts a sandbox from a template.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use oncevm_executor::unstable::{Lifecycle, OnTimeout};
use oncevm_executor::{Job, Machine, SandboxSpec, Silent};
use serde::Deserialize;
use tokio::time::timeout;

use super::description::Description;
use crate::caller::Caller;
use crate::e2b::labels::{self, IDEMPOTENCY_KEY, Labels, PRIVATE_PORTS, TEMPLATE};
use crate::e2b::network::Network;
use crate::e2b::templates::{self, Template};
use crate::e2b::wire::{Answer, Others, refuse_others, with_status};
use crate::http::{Code, JsonBody, Problem};
use crate::lifecycle;
use crate::service::{Service, Shared};
use crate::telemetry::trace_context;
use crate::util::set;

pub(super) const DEFAULT_SECONDS: u64 = 300;
/// Clients give up after a minute.
const BUILD_WAIT: Duration = Duration::from_secs(50);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    /// Every sandbox needs its token, which clients send whenever they are given one.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<Labels>,
    env_vars: Option<Labels>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

/// To E2B, a timeout of zero ends a sandbox at once.
pub(super) fn lifetime(
    service: &Service,
    caller: &Caller,
    seconds: u64,
) -> Result<Duration, Problem> {
    let max = service.ceilings(caller.tenant_name()).lifetime_ms / 1000;
    if seconds > max {
        let problem =
            format!("it is above {max} s, which the operator sets in ceilings.lifetime_ms");
        return Err(Problem::invalid("timeout", problem));
    }
    Ok(Duration::from_secs(seconds).max(Duration::from_millis(1)))
}

pub(super) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<NewSandbox>,
) -> Answer {
    refuse_others("", &request.others)?;
    let respond =
        |it: Description| with_status(StatusCode::CREATED, &it.with_access(&service, &headers));
    let key = headers.get("idempotency-key").and_then(|it| it.to_str().ok());
    let mut _turn = None;
    if let Some(text) = key {
        _turn = Some(service.sandboxes.turn(&format!("{} {text}", caller.tenant_name())).await);
        let mut originals =
            service.sandboxes.list(&caller).into_iter().filter(|it| it.parent.is_none());
        let has_key = |labels: &Labels| labels.get(IDEMPOTENCY_KEY).map(String::as_str) == key;
        if let Some(earlier) = originals.find(|it| has_key(it.sandbox.labels())) {
            return respond(Description::of(&earlier.sandbox));
        }
    }
    let template = templates::find(&service, &caller, &request.template).await?;
    let spec = request.spec(&service, &caller, &template)?;
    let spec = set(spec, key, |spec, key| spec.label(IDEMPOTENCY_KEY, key));
    let start = || lifecycle::start(&service, &caller, spec.clone(), trace_context(&headers));
    let started = match start().await {
        Err(problem) if problem.kind == Code::ImageNotReady => {
            wait_for_image(&service, &caller, template.image_name(), request.machine()).await?;
            start().await?
        }
        outcome => outcome?,
    };
    let sandbox = started.entries()[0].sandbox.clone();
    if let Template::Snapshot(saved) = &template
        && sandbox.has_lost_processes()
    {
        templates::start_command(&service, &caller, &sandbox, &saved.labels, |_| {}).await?;
    }
    respond(Description::of(&started.claim()[0].sandbox))
}

async fn wait_for_image(
    service: &Arc<Service>,
    caller: &Caller,
    image: &str,
    machine: Machine,
) -> Result<(), Problem> {
    let job = Job::new(image, "").machine(machine).tenant(caller.tenant_name());
    let Ok(built) = timeout(BUILD_WAIT, service.executor.prepare_for_async(job, Silent)).await
    else {
        let detail = format!(
            "template {image} is being built, which happens once. Try again later. On the \
             service's host, `oncevm prepare {image}` builds it ahead and shows its progress"
        );
        return Err(Problem::new(Code::ImageNotReady, detail));
    };
    Ok(built.map(drop)?)
}

impl NewSandbox {
    fn machine(&self) -> Machine {
        set(
            set(Machine::new(), self.cpu_count, Machine::vcpus),
            self.memory_mib,
            Machine::memory_mib,
        )
    }

    fn spec(
        &self,
        service: &Service,
        caller: &Caller,
        template: &Template,
    ) -> Result<SandboxSpec, Problem> {
        let (config, tenant) = (&service.settings().config, caller.tenant_name());
        let mut spec = templates::spec(service, caller, template, self.machine())
            .lifetime(lifetime(service, caller, self.timeout.unwrap_or(DEFAULT_SECONDS))?)
            .lifecycle(self.lifecycle()?)
            .label(TEMPLATE, &self.template);
        let no_rules = Network::default();
        let network = self.network.as_ref().unwrap_or(&no_rules);
        let is_offline = network.denies_all()? || self.allow_internet_access == Some(false);
        spec = spec.grants(if is_offline { Vec::new() } else { config.egress_grants(tenant) });
        match network.allow_public_traffic {
            Some(false) => spec = spec.label(PRIVATE_PORTS, "true"),
            Some(true) if !config.allows_public_ports() => {
                let problem = "the operator must first set e2b.public_ports";
                return Err(Problem::invalid("network.allowPublicTraffic", problem));
            }
            _ => {}
        }
        for (name, value) in self.metadata.iter().flatten() {
            if name.starts_with(labels::PREFIX) {
                let problem = format!("names that start with {} are reserved", labels::PREFIX);
                return Err(Problem::invalid("metadata", problem));
            }
            spec = spec.label(name, value);
        }
        Ok(self.env_vars.iter().flatten().fold(spec, |spec, (name, value)| spec.env(name, value)))
    }

    fn lifecycle(&self) -> Result<Lifecycle, Problem> {
        let auto_resume = self.auto_resume.as_ref().is_some_and(|it| it.enabled);
        let on_timeout = match (self.auto_pause, self.auto_pause_memory) {
            (Some(true), Some(false)) if auto_resume => {
                return Err(Problem::invalid("autoResume", "it needs a pause that keeps memory"));
            }
            (Some(true), Some(false)) => OnTimeout::PauseFiles,
            (Some(true), _) => OnTimeout::Pause,
            _ => OnTimeout::Destroy,
        };
        Ok(Lifecycle { on_timeout, auto_resume })
    }
}
