//! A sandbox's ports, below its path.

use axum::Extension;
use axum::extract::Request;
use axum::http::{Uri, header};
use axum::response::Response;

use crate::access::SandboxAccess;
use crate::http::{Problem, WriteTimeout};
use crate::proxy::{self, Destination};

/// The segments of `/v1/sandboxes/ID/ports/PORT/`, which come before the guest's path.
const PREFIX_SEGMENTS: usize = 6;

pub(super) async fn forward(
    access: SandboxAccess,
    Extension(timeout): Extension<WriteTimeout>,
    mut request: Request,
) -> Result<Response, Problem> {
    let (port, target) = destination(request.uri())?;
    let shared_route = Some(format!("/v1/sandboxes/{}/ports/{port}", access.sandbox().id()));
    request.headers_mut().remove(header::AUTHORIZATION);
    proxy::forward(access, timeout, request, Destination { port, target, shared_route }).await
}

/// The port, and the rest of the path with the query, without decoding.
fn destination(uri: &Uri) -> Result<(u16, Uri), Problem> {
    let mut segments = uri.path().splitn(PREFIX_SEGMENTS + 1, '/').skip(PREFIX_SEGMENTS - 1);
    let number = segments.next().and_then(|it| it.parse().ok()).filter(|number| *number > 0);
    let number = number.ok_or_else(|| Problem::invalid("port", "it must be from 1 to 65535"))?;
    let query = uri.query().map(|it| format!("?{it}")).unwrap_or_default();
    let target = format!("/{}{query}", segments.next().unwrap_or_default()).parse();
    Ok((number, target.map_err(|error| Problem::invalid("path", error))?))
}
