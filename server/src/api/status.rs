//! Health probes and metrics.

use std::sync::atomic::Ordering;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use crate::http::{Code, Problem};
use crate::service::Shared;
use crate::telemetry::Load;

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

pub(super) async fn metrics(State(service): Shared) -> Response {
    let load = Load {
        connections: service.connections.open(),
        requests: service.connections.requests(),
        buffered_bytes: service.budgets.used(),
    };
    let text = service.metrics.render(&service.executor.stats(), &load);
    ([(header::CONTENT_TYPE, OPENMETRICS)], text).into_response()
}
