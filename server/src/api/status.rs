//! Health probes, metrics and usage.

use std::sync::atomic::Ordering;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};

use crate::caller::Caller;
use crate::http::{Code, Json, Problem, has_metrics_token};
use crate::service::Shared;
use crate::telemetry::Load;
use crate::usage::Usage;

pub(super) const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) async fn health() -> &'static str {
    "ok\n"
}

pub(super) async fn readiness(State(service): Shared) -> Result<&'static str, Problem> {
    let reason = if service.is_draining() {
        "the service is draining"
    } else if !service.is_warm.load(Ordering::SeqCst) {
        "the pools are not warm yet"
    } else if service.audit.as_ref().is_some_and(|audit| audit.is_failing()) {
        "the audit log cannot be written"
    } else {
        return Ok("ready\n");
    };
    Err(Problem::new(Code::NotReady, reason))
}

pub(super) async fn usage(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
) -> Json<Usage> {
    Json::new(&service.usage.of(caller.tenant_name()))
}

pub(super) async fn metrics(State(service): Shared, headers: HeaderMap) -> Response {
    let is_private = has_metrics_token(&service.settings().config, &headers);
    let load = Load {
        connections: service.connections.open(),
        requests: service.connections.requests(),
        buffered_bytes: service.budgets.used(),
        tenants: if is_private { service.usage.all() } else { Default::default() },
    };
    let text = service.metrics.render(&service.executor.stats(), &load);
    ([(header::CONTENT_TYPE, OPENMETRICS)], text).into_response()
}
