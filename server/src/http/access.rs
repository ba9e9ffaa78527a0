//! Who may call: the holders of tokens or, without tokens, programs on this host.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::Extension;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use hyper::body::{Frame, SizeHint};

use super::Shared;
use super::problem::{Code, Problem};
use crate::Service;
use crate::call::Caller;
use crate::connections::Peer;
use crate::tokens::TokenHash;

/// A page can send requests to loopback, or get its own name resolved to it. Its browser then sends
/// `Origin`, or the page's name as `Host`.
pub(crate) async fn refuse_web_pages(
    State(service): Shared,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let headers = request.headers();
    let refusal = if !service.config.tenants.is_empty() {
        return Ok(next.run(request).await);
    } else if headers.contains_key(header::ORIGIN) {
        "a request with an Origin header needs a service with tokens"
    } else if !headers.get_all(header::HOST).iter().all(|host| names_loopback(host.as_bytes())) {
        "without tokens, the Host header must be localhost or a loopback address"
    } else {
        return Ok(next.run(request).await);
    };
    Err(Problem::new(Code::Forbidden, refusal))
}

fn names_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    })
}

pub(crate) async fn identify(
    State(service): Shared,
    Extension(peer): Extension<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let config = &service.config;
    let mut found = None;
    if !config.tenants.is_empty() {
        let given = bearer(request.headers())?;
        // No early end, so the time does not tell which tenant it was.
        for (name, tenant) in &config.tenants {
            for hash in tenant.token_sha256.get_ref() {
                found = hash.matches(&given).then_some((name, tenant)).or(found);
            }
        }
        found.ok_or_else(unknown_token)?;
    }
    let tenant = found.map(|(name, _)| name.to_string());
    let share = peer.begin_request(tenant.as_deref().unwrap_or_default());
    let has_share = share.is_some();
    // Deleting a sandbox ends the requests that wait for it, so that is never refused.
    let mut response = if !has_share && !deletes_sandbox(&request) {
        let detail = "the tenant has as many requests under way as it may";
        Problem::new(Code::Overloaded, detail).into_response()
    } else {
        request.extensions_mut().insert(Caller {
            budget: service.budgets.of(&tenant),
            tenant,
            peer: peer.address,
            request_bytes: config.ceilings(found.map(|(_, tenant)| tenant)).request_bytes,
            _share: share,
        });
        next.run(request).await
    };
    // Endless deletions would otherwise keep the connection from being closed for another.
    if !has_share {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    // After an upgrade, the request lasts as long as the connection.
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    Ok(response.map(|body| Body::new(TrackedBody { body, peer })))
}

fn deletes_sandbox(request: &Request) -> bool {
    let id = request.uri().path().strip_prefix("/v1/sandboxes/");
    request.method() == Method::DELETE && id.is_some_and(|id| !id.contains('/'))
}

/// Tells its connection when the server is done with it.
struct TrackedBody {
    body: Body,
    peer: Arc<Peer>,
}

impl HttpBody for TrackedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        self.peer.end_response();
    }
}

pub(crate) fn check_metrics_token(service: &Service, headers: &HeaderMap) -> Result<(), Problem> {
    match &service.config.metrics_token_sha256 {
        Some(hash) if !hash.matches(&bearer(headers)?) => Err(unknown_token()),
        None if service.config.tenants.values().any(|it| it.images.is_some()) => {
            let detail = "they name images that a tenant may not see, so set metrics_token_sha256";
            Err(Problem::new(Code::Unauthorized, detail))
        }
        _ => Ok(()),
    }
}

fn bearer(headers: &HeaderMap) -> Result<TokenHash, Problem> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            Ok(TokenHash::of(token.trim().as_bytes()))
        }
        _ => Err(Problem::new(Code::Unauthorized, "send the header Authorization: Bearer TOKEN")),
    }
}

fn unknown_token() -> Problem {
    Problem::new(Code::Unauthorized, "the token is not known")
}
