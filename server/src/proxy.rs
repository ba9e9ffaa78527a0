//! A reverse proxy to a server in a sandbox. Its responses are untrusted.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::task::block_in_place;
use tokio_util::io::InspectReader;

use crate::access::SandboxAccess;
use crate::http::{Code, Problem, WriteTimeout};

const BUFFER_BYTES: usize = 64 << 10;
const MAX_RECORDED_PATH_CHARS: usize = 300;

const HOP_BY_HOP_HEADERS: [&str; 5] =
    ["connection", "keep-alive", "te", "transfer-encoding", "upgrade"];
/// A guest must not set these, since they apply to the service's whole origin.
const ORIGIN_WIDE_HEADERS: [&str; 6] = [
    "alt-svc",
    "clear-site-data",
    "nel",
    "report-to",
    "service-worker-allowed",
    "strict-transport-security",
];
/// A page gets an origin of its own, so that its scripts cannot read the service's other routes.
const SANDBOX_POLICY: &str = "sandbox allow-downloads allow-forms allow-modals allow-scripts";

/// Where a request goes.
pub(crate) struct Destination {
    pub(crate) port: u16,
    /// The path and the query that the guest gets.
    pub(crate) target: Uri,
    /// If it shares the service's origin, the path that the port's own paths are below.
    pub(crate) shared_route: Option<String>,
}

/// The caller removes the headers that hold the service's credentials.
pub(crate) async fn forward(
    access: SandboxAccess,
    timeout: WriteTimeout,
    mut request: Request,
    Destination { port: number, target, shared_route }: Destination,
) -> Result<Response, Problem> {
    let path: String = target.path().chars().take(MAX_RECORDED_PATH_CHARS).collect();
    let method: String = request.method().as_str().chars().take(20).collect();
    let details =
        json!({"peer": access.caller.peer, "port": number, "method": method, "path": path});
    let port = connect(access, number, details, timeout).await?;

    let client = upgrade::on(&mut request);
    (*request.uri_mut(), *request.version_mut()) = (target, Version::HTTP_11);
    let wants_upgrade = filter_headers(request.headers_mut(), &["proxy-authorization"], true);
    // Development servers reject any other Host.
    let host = HeaderValue::try_from(format!("localhost:{number}")).map_err(bad_gateway)?;
    request.headers_mut().insert(header::HOST, host);
    let handshake = http1::Builder::new().max_buf_size(BUFFER_BYTES).handshake(TokioIo::new(port));
    let (mut sender, connection) = handshake.await.map_err(bad_gateway)?;
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(bad_gateway)?;

    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if is_upgrade && !wants_upgrade {
        return Err(bad_gateway("it switched protocols without an upgrade request"));
    } else if is_upgrade {
        tokio::spawn(relay(client, upgrade::on(&mut response)));
    }
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    filter_headers(headers, &ORIGIN_WIDE_HEADERS, is_upgrade);
    scope_cookies(headers, shared_route.as_deref());
    if shared_route.is_some() {
        headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(SANDBOX_POLICY));
    }
    Ok(response.map(Body::new))
}

/// Records the request, and connects to the port.
async fn connect(
    access: SandboxAccess,
    number: u16,
    details: serde_json::Value,
    timeout: WriteTimeout,
) -> Result<impl AsyncRead + AsyncWrite + Unpin, Problem> {
    let permit = access.connection_permit()?;
    let share =
        access.service.port_connections.take(access.caller.tenant_name()).ok_or_else(|| {
            Problem::new(Code::Overloaded, "the tenant has too many connections to ports")
        })?;
    let id = access.sandbox().id();
    if let Some(otlp) = &access.service.otlp {
        otlp.port(id, access.caller.tenant_name(), &details);
    }
    if let Some(audit) = &access.service.audit {
        block_in_place(|| audit.port(&access.caller, id, details))
            .map_err(|error| Problem::audit_failure("the request to a port", &error))?;
    }
    let port = access.sandbox().connect_async(number).await?;
    Ok(InspectReader::new(port, move |_| {
        // The connection counts against the limits until the port is dropped.
        let _guards = (&permit, &share);
        // A response may take any time, as long as the client keeps reading.
        timeout.reset();
    }))
}

/// Removes hop-by-hop and `unwanted` headers. Returns whether a WebSocket upgrade was kept.
fn filter_headers(headers: &mut HeaderMap, unwanted: &[&str], may_upgrade: bool) -> bool {
    let upgrade = headers.get(header::UPGRADE).filter(|_| may_upgrade).cloned();
    let upgrade = upgrade.filter(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
    // Transfer-Encoding takes precedence, and forwarding both would allow response smuggling.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in HOP_BY_HOP_HEADERS.iter().chain(unwanted) {
        headers.remove(*name);
    }
    let Some(protocol) = upgrade else { return false };
    headers.insert(header::UPGRADE, protocol);
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    true
}

/// Limits cookies to this host and to `route`, so that one guest cannot set those of another. The
/// last `Path` wins.
fn scope_cookies(headers: &mut HeaderMap, route: Option<&str>) {
    let path = route.map(|route| format!("; Path={route}")).unwrap_or_default();
    let cookies: Vec<_> = headers.get_all(header::SET_COOKIE).iter().cloned().collect();
    headers.remove(header::SET_COOKIE);
    for cookie in cookies {
        let is_domain = |part: &&str| part.trim().to_ascii_lowercase().starts_with("domain");
        let mut parts = cookie.to_str().unwrap_or_default().split(';');
        let Some(pair) = parts.next().filter(|pair| !pair.is_empty()) else { continue };
        let rest: String = parts.filter(|it| !is_domain(it)).flat_map(|it| [";", it]).collect();
        if let Ok(scoped) = HeaderValue::try_from(format!("{pair}{rest}{path}")) {
            headers.append(header::SET_COOKIE, scoped);
        }
    }
}

/// Ends when either side closes. A guest could otherwise keep a half-closed connection forever.
async fn relay(client: OnUpgrade, server: OnUpgrade) {
    let (Ok(client), Ok(server)) = tokio::join!(client, server) else { return };
    let (mut from_client, mut to_client) = io::split(TokioIo::new(client));
    let (mut from_server, mut to_server) = io::split(TokioIo::new(server));
    tokio::select! {
        _ = io::copy(&mut from_client, &mut to_server) => {}
        _ = io::copy(&mut from_server, &mut to_client) => {}
    }
    let _ = to_client.shutdown().await;
}

fn bad_gateway(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::BadGateway, format_args!("the sandbox's server gave no answer: {cause}"))
}
