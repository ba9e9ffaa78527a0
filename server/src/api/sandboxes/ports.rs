//! A reverse proxy to a server in a sandbox. What that answers is hostile, and only passed on.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use oncevm_executor::Port;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::Visit;
use crate::http::problem::{Code, Problem};
use crate::http::socket::Patience;

const BUFFER_BYTES: usize = 64 << 10;
const LONGEST_RECORDED_PATH: usize = 300;
/// Those of a path such as `/v1/sandboxes/ID/ports/80/`, up to the guest's own.
const OUR_SEGMENTS: usize = 6;

/// These describe one connection.
const FOR_ONE_HOP: [&str; 5] = ["connection", "keep-alive", "te", "transfer-encoding", "upgrade"];
const OUR_CREDENTIALS: [&str; 2] = ["authorization", "proxy-authorization"];
/// With these, a guest would speak for the service's whole origin.
const FOR_THE_ORIGIN: [&str; 6] = [
    "alt-svc",
    "clear-site-data",
    "nel",
    "report-to",
    "service-worker-allowed",
    "strict-transport-security",
];
/// A page gets an origin of its own, so that its scripts cannot read the service's other routes.
const ISOLATION: &str = "sandbox allow-downloads allow-forms allow-modals allow-scripts";

pub(crate) async fn forward(
    visit: Visit,
    Extension(patience): Extension<Patience>,
    mut request: Request,
) -> Result<Response, Problem> {
    let (number, target) = destination(request.uri())?;
    let path: String = target.path().chars().take(LONGEST_RECORDED_PATH).collect();
    let method: String = request.method().as_str().chars().take(20).collect();
    let details =
        json!({"peer": visit.caller.peer, "port": number, "method": method, "path": path});
    let route = format!("/v1/sandboxes/{}/ports/{number}", visit.sandbox().id());
    let ours = spawn_blocking(move || connect(&visit, number, details, patience)).await??;

    let client = upgrade::on(&mut request);
    (*request.uri_mut(), *request.version_mut()) = (target, Version::HTTP_11);
    let wants_upgrade = for_next_hop(request.headers_mut(), &OUR_CREDENTIALS, true);
    // Development servers answer to no other name.
    let host = HeaderValue::try_from(format!("localhost:{number}")).map_err(bad_answer)?;
    request.headers_mut().insert(header::HOST, host);
    let ours = ours.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(ours));
    let ours = TokioIo::new(ours.map_err(host_fault)?);
    let handshake = http1::Builder::new().max_buf_size(BUFFER_BYTES).handshake(ours);
    let (mut sender, connection) = handshake.await.map_err(bad_answer)?;
    tokio::spawn(connection.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(bad_answer)?;

    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches && !wants_upgrade {
        return Err(bad_answer("it switched protocols unasked"));
    } else if switches {
        tokio::spawn(join(client, upgrade::on(&mut response)));
    }
    *response.version_mut() = Version::HTTP_11;
    let headers = response.headers_mut();
    for_next_hop(headers, &FOR_THE_ORIGIN, switches);
    confine_cookies(headers, &route);
    headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(ISOLATION));
    Ok(response.map(Body::new))
}

/// The port, and the rest of the path with the query, as the client spelled them.
fn destination(uri: &Uri) -> Result<(u16, Uri), Problem> {
    let mut segments = uri.path().splitn(OUR_SEGMENTS + 1, '/').skip(OUR_SEGMENTS - 1);
    let number = segments.next().and_then(|it| it.parse().ok()).filter(|number| *number > 0);
    let number = number.ok_or_else(|| Problem::invalid("port", "it must be from 1 to 65535"))?;
    let query = uri.query().map(|it| format!("?{it}")).unwrap_or_default();
    let target = format!("/{}{query}", segments.next().unwrap_or_default()).parse();
    Ok((number, target.map_err(|error| Problem::invalid("path", error))?))
}

/// Records the request, and returns a socket that leads to the port.
fn connect(
    visit: &Visit,
    number: u16,
    details: serde_json::Value,
    patience: Patience,
) -> Result<UnixStream, Problem> {
    let turn = visit.kept.connections.clone().try_acquire_owned();
    let turn =
        turn.map_err(|_| Problem::new(Code::Overloaded, "the sandbox has 64 connections"))?;
    let share =
        visit.service.port_connections.take(visit.caller.tenant_name()).ok_or_else(|| {
            Problem::new(Code::Overloaded, "the tenant has as many connections to ports as it may")
        })?;
    let id = visit.sandbox().id();
    if let Some(otlp) = &visit.service.otlp {
        otlp.port(id, visit.caller.tenant_name(), &details);
    }
    if let Some(audit) = &visit.service.audit {
        audit
            .port(&visit.caller, id, details)
            .map_err(|error| Problem::unrecorded("the request to a port", &error))?;
    }
    let port = visit.sandbox().connect(number)?;
    let (ours, theirs) = UnixStream::pair().map_err(host_fault)?;
    let shared = Arc::new((port, theirs, (turn, share)));
    let (upward, spawner) = (shared.clone(), || thread::Builder::new().name("oncevm-port".into()));
    let upload = move || {
        let (port, socket, _) = &*upward;
        let _ = io::copy(&mut { socket }, &mut { port });
        port.abort();
    };
    let download = move || {
        let (port, socket, _) = &*shared;
        let _ = download(port, socket, &patience);
        let _ = socket.shutdown(Shutdown::Write);
    };
    spawner().spawn(upload).and_then(|_| spawner().spawn(download)).map_err(host_fault)?;
    Ok(ours)
}

fn download(mut port: &Port, mut socket: &UnixStream, patience: &Patience) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = port.read(&mut buffer)? {
        socket.write_all(&buffer[..count])?;
        // It may go on for long, so a client need only keep reading.
        patience.renew();
    }
    Ok(())
}

/// Says whether the message goes on as an upgrade.
fn for_next_hop(headers: &mut HeaderMap, unwanted: &[&str], may_upgrade: bool) -> bool {
    let upgrade = headers.get(header::UPGRADE).filter(|_| may_upgrade).cloned();
    let upgrade = upgrade.filter(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
    // The chunks count, and a length beside them could make a client read the next answer wrongly.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    FOR_ONE_HOP.iter().chain(unwanted).for_each(|name| _ = headers.remove(*name));
    upgrade.is_some_and(|protocol| {
        headers.insert(header::UPGRADE, protocol);
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        true
    })
}

/// Otherwise one guest could set the cookies that another gets. The last `Path` is the one that counts.
fn confine_cookies(headers: &mut HeaderMap, route: &str) {
    let cookies: Vec<_> = headers.get_all(header::SET_COOKIE).iter().cloned().collect();
    headers.remove(header::SET_COOKIE);
    for cookie in cookies {
        let is_domain = |part: &&str| part.trim().to_ascii_lowercase().starts_with("domain");
        let mut parts = cookie.to_str().unwrap_or_default().split(';');
        let Some(pair) = parts.next().filter(|pair| !pair.is_empty()) else { continue };
        let rest: String = parts.filter(|it| !is_domain(it)).flat_map(|it| [";", it]).collect();
        let confined = HeaderValue::try_from(format!("{pair}{rest}; Path={route}"));
        confined.into_iter().for_each(|value| _ = headers.append(header::SET_COOKIE, value));
    }
}

async fn join(client: OnUpgrade, server: OnUpgrade) {
    if let (Ok(client), Ok(server)) = tokio::join!(client, server) {
        let [mut client, mut server] = [client, server].map(TokioIo::new);
        let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    }
}

fn bad_answer(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::BadGateway, format_args!("the sandbox's server gave no answer: {cause}"))
}

fn host_fault(cause: io::Error) -> Problem {
    let cause = format!("cannot pass a request to a sandbox: {cause}");
    Problem::hidden(Code::HostFault, cause, "the request was not passed on")
}
