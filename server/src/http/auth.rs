//! Authentication: bearer tokens or, if none are configured, only programs on this host.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::guarded::until_sent;
use super::listener::LacksTls;
use super::operation::{Auth, Operation};
use super::problem::{Code, Problem};
use crate::caller::Caller;
use crate::config::{Config, Tenant};
use crate::connections::Peer;
use crate::request_log;
use crate::service::{Service, Shared};
use crate::task_context::with_guard;
use crate::tokens::TokenHash;

/// In a request's extensions, what it has in place of a bearer token.
#[derive(Clone)]
pub(crate) enum Credentials {
    /// One of these must be a tenant's.
    Tokens(Vec<TokenHash>),
    /// It has proved its right to act for this tenant, on the route that it asks for.
    Tenant(Option<String>),
}

/// Protects a service without tokens from cross-site requests and DNS rebinding. A browser sends
/// `Origin` with the former, and the page's name as `Host` with the latter.
pub(super) async fn reject_browsers(
    State(service): Shared,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if service.settings().config.tenants.is_empty() {
        let headers = request.headers();
        if headers.contains_key(header::ORIGIN) {
            let detail = "a request with an Origin header needs a service with tokens";
            return Err(Problem::new(Code::Forbidden, detail));
        }
        if !headers.get_all(header::HOST).iter().all(|host| is_loopback(host.as_bytes())) {
            let detail = "without tokens, the Host header must be localhost or a loopback address";
            return Err(Problem::new(Code::Forbidden, detail));
        }
    }
    Ok(next.run(request).await)
}

pub(crate) fn is_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        // No DNS server can give these names to a site.
        name.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost"))
            || name.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
    })
}

/// Checks the token that the route needs.
pub(super) async fn authenticate(
    State(service): Shared,
    Extension(operation): Extension<Arc<Operation>>,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if request.extensions().get::<LacksTls>().is_some() && !matches!(operation.auth, Auth::Probe) {
        return Err(Problem::new(Code::Forbidden, "this service speaks HTTPS: use https://"));
    }
    match operation.auth {
        Auth::Tenant => {
            let mut response = serve_tenant(&service, &operation, peer, request, next).await?;
            if let Some(status) = operation.retry_status
                && response.headers().contains_key(header::RETRY_AFTER)
            {
                *response.status_mut() = status;
            }
            return Ok(response);
        }
        Auth::Metrics => check_metrics_token(&service.settings().config, request.headers())?,
        Auth::Public | Auth::Probe => {}
    }
    Ok(next.run(request).await)
}

/// Identifies the tenant, counts the request against its share, and adds the [`Caller`].
async fn serve_tenant(
    service: &Service,
    operation: &Operation,
    peer: Arc<Peer>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let settings = service.settings();
    let config = &settings.config;
    let found = identify(config, operation, &request)?;
    let tenant = found.map(|(name, _)| name.to_string());
    let name = tenant.clone().unwrap_or_default();
    if let Some(entry) =
        request.extensions().get::<Arc<request_log::Entry>>().filter(|_| found.is_some())
    {
        entry.tenant.get_or_init(|| name.clone());
    }
    service.usage.add(&name, |usage| usage.requests += 1);
    let share = peer.begin_request(&name);
    let has_share = share.is_some();
    let mut response = if !has_share && !operation.bypasses_limits {
        let detail = "the tenant has as many requests in progress as its share allows";
        Problem::new(Code::Overloaded, detail).into_response()
    } else {
        request.extensions_mut().insert(Caller {
            budget: service.budgets.for_tenant(&name),
            tenant,
            peer: peer.address,
            request_bytes: config.ceilings(found.map(|(_, tenant)| tenant)).request_bytes,
            _share: share.clone(),
        });
        with_guard(share, next.run(request)).await
    };
    if response.extensions().get::<Code>().is_some() {
        service.usage.add(&name, |usage| usage.refusals += 1);
    }
    // Otherwise a stream of requests that bypass the limit could keep this connection forever.
    if !has_share {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    // After an upgrade, the request lasts as long as the connection.
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    Ok(until_sent(response, EndOfResponse(peer)))
}

/// `None` if the service has no tokens.
fn identify<'a>(
    config: &'a Config,
    operation: &Operation,
    request: &Request,
) -> Result<Option<(&'a String, &'a Tenant)>, Problem> {
    if config.tenants.is_empty() {
        return Ok(None);
    }
    let mut tenants = config.tenants.iter().map(|(name, tenant)| (name.get_ref(), tenant));
    let password = operation.takes_basic_auth.then(|| basic_pair(request.headers())).flatten();
    let given = match (request.extensions().get::<Credentials>(), password) {
        (Some(Credentials::Tenant(name)), _) => {
            let found = tenants.find(|(it, _)| Some(*it) == name.as_ref());
            return found.ok_or_else(unknown_token).map(Some);
        }
        (Some(Credentials::Tokens(hashes)), _) => hashes.clone(),
        // The user's name does not count.
        (None, Some([_, password])) => vec![TokenHash::of(&password)],
        (None, None) => vec![bearer(request.headers())?],
    };
    let mut found = None;
    // No early exit, so timing does not reveal which tenant matched.
    for (name, tenant) in tenants {
        for hash in tenant.token_sha256.get_ref() {
            for candidate in &given {
                found = hash.matches(candidate).then_some((name, tenant)).or(found);
            }
        }
    }
    found.ok_or_else(unknown_token).map(Some)
}

/// Tells the connection when hyper has taken the whole response body.
struct EndOfResponse(Arc<Peer>);

impl Drop for EndOfResponse {
    fn drop(&mut self) {
        self.0.end_response();
    }
}

/// False if there is no such token, since anyone can then read the metrics.
pub(crate) fn has_metrics_token(config: &Config, headers: &HeaderMap) -> bool {
    config.metrics_token_sha256.is_some() && check_metrics_token(config, headers).is_ok()
}

fn check_metrics_token(config: &Config, headers: &HeaderMap) -> Result<(), Problem> {
    match &config.metrics_token_sha256 {
        Some(hash) if !hash.matches(&bearer(headers)?) => Err(unknown_token()),
        None if config.tenants.values().any(|it| it.images.is_some()) => {
            let detail =
                "metrics name images that are hidden from a tenant; set metrics_token_sha256";
            Err(Problem::new(Code::Unauthorized, detail))
        }
        _ => Ok(()),
    }
}

fn bearer(headers: &HeaderMap) -> Result<TokenHash, Problem> {
    let token = credentials(headers, "bearer").map(|token| TokenHash::of(token.as_bytes()));
    token.ok_or_else(|| {
        Problem::new(Code::Unauthorized, "send the header Authorization: Bearer TOKEN")
    })
}

/// The user and the password of basic authentication.
pub(crate) fn basic_pair(headers: &HeaderMap) -> Option<[Vec<u8>; 2]> {
    let pair = BASE64_STANDARD.decode(credentials(headers, "basic")?).ok()?;
    let mut parts = pair.splitn(2, |byte| *byte == b':').map(Vec::from);
    Some([parts.next()?, parts.next()?])
}

fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given, rest) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then(|| rest.trim())
}

fn unknown_token() -> Problem {
    Problem::new(Code::Unauthorized, "the token is not valid")
}
