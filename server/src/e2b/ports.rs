//! A sandbox's ports, by host name or by header.

use axum::Extension;
use axum::extract::Request;
use axum::http::{Uri, header};

use super::tokens::TRAFFIC_HEADER;
use super::wire::Answer;
use crate::access::SandboxAccess;
use crate::http::{Problem, Route, WriteTimeout};
use crate::proxy::{self, Destination};

pub(super) const ID_HEADER: &str = "e2b-sandbox-id";
pub(super) const PORT_HEADER: &str = "e2b-sandbox-port";

/// In a request's extensions.
#[derive(Clone, Copy)]
pub(super) struct Port(pub(super) u16);

pub(super) fn routes() -> Vec<Route> {
    vec![Route::proxy("/{*path}", forward)]
}

async fn forward(
    access: SandboxAccess,
    Extension(Port(port)): Extension<Port>,
    Extension(timeout): Extension<WriteTimeout>,
    mut request: Request,
) -> Answer {
    if port == 0 {
        return Err(Problem::invalid("port", "it must be from 1 to 65535"));
    }
    let target = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let headers = request.headers_mut();
    for name in [ID_HEADER, PORT_HEADER, TRAFFIC_HEADER] {
        headers.remove(name);
    }
    if let Some(host) = headers.get(header::HOST).cloned() {
        headers.insert("x-forwarded-host", host);
    }
    proxy::forward(access, timeout, request, Destination { port, target, shared_route: None }).await
}
