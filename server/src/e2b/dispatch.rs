//! Decides which server a request is for, and checks a sandbox's own tokens.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use axum::response::{IntoResponse, Response};
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;
use oncevm_executor::unstable::SandboxSecret;
use tokio::task::spawn_blocking;

use super::errors::{self, CONNECT_JSON, Protocol};
use super::labels::{Labels, PRIVATE_PORTS, TEMPLATE};
use super::ports::{self, ID_HEADER, PORT_HEADER, Port};
use super::tokens::{self, ACCESS_HEADER, SignedUrl, TRAFFIC_HEADER};
use super::{control, envd, ids, interpreter, templates};
use crate::access::NamedSandbox;
use crate::http::{Code, Credentials, Problem, only_for_programs, router};
use crate::sandboxes::{Entry, NotFound};
use crate::service::Service;

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;
/// The first segments of the control plane's paths, after any version.
const CONTROL_SEGMENTS: [&str; 6] =
    ["default-templates", "sandboxes", "secrets", "snapshots", "templates", "volumes"];
const VERSIONS: [&str; 3] = ["unstable", "v2", "v3"];

struct Servers {
    service: Arc<Service>,
    own: Router,
    control: Router,
    envd: Router,
    interpreter: Router,
    ports: Router,
}

/// What is needed to admit a request to a sandbox.
struct Target {
    id: String,
    tenant: Option<String>,
    secret: SandboxSecret,
    has_private_ports: bool,
}

/// Sends to `own` every request that is not in one of E2B's protocols.
pub(crate) fn in_front_of(service: &Arc<Service>, own: Router) -> Router {
    let routes = [templates::routes(), control::routes()].into_iter().flatten().collect();
    let control = router(service, routes).layer(templates::state());
    let servers = Servers {
        service: service.clone(),
        own,
        control: only_for_programs(service, control),
        envd: router(service, envd::routes()),
        interpreter: router(service, interpreter::routes()),
        ports: router(service, ports::routes()),
    };
    Router::new().fallback(dispatch).with_state(Arc::new(servers))
}

async fn dispatch(State(servers): State<Arc<Servers>>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let first = head.uri.path().split('/').skip(1).find(|it| !VERSIONS.contains(it)).unwrap_or("");
    let (router, protocol, id) = match named_in(&head.headers) {
        Some((ENVD_PORT, id)) => (&servers.envd, envd_protocol(&head), Some(id)),
        Some((INTERPRETER_PORT, id)) => (&servers.interpreter, Protocol::Plain, Some(id)),
        Some((port, id)) => {
            head.extensions.insert(Port(port));
            (&servers.ports, Protocol::Port, Some(id))
        }
        // A signed URL below E2B_SANDBOX_URL names no sandbox.
        None if head.uri.path() == "/files" => (&servers.envd, Protocol::Plain, None),
        None if CONTROL_SEGMENTS.contains(&first) => (&servers.control, Protocol::Control, None),
        None => return call(&servers.own, Request::from_parts(head, body)).await,
    };
    if protocol == Protocol::Control {
        if let Some(hashes) = tokens::api_key(&head.headers) {
            head.extensions.insert(Credentials::Tokens(hashes));
        }
    } else if let Err(problem) = admit(&servers.service, &mut head, protocol, id).await {
        return errors::convert(problem.into_response(), protocol);
    }
    errors::convert(call(router, Request::from_parts(head, body)).await, protocol)
}

async fn call(router: &Router, request: Request) -> Response {
    let Ok(response) = TowerToHyperService::new(router.clone()).call(request).await;
    response
}

/// The host name comes first, so that a guest's page reaches nothing else in its own origin.
fn named_in(headers: &HeaderMap) -> Option<(u16, String)> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    text(header::HOST.as_str()).and_then(ids::of_host).or_else(|| {
        let id = ids::inner(text(ID_HEADER)?).unwrap_or_default();
        Some((text(PORT_HEADER).map_or(ENVD_PORT, |port| port.parse().unwrap_or(0)), id))
    })
}

fn envd_protocol(head: &Parts) -> Protocol {
    let media_type = head.headers.get(header::CONTENT_TYPE);
    match head.uri.path() {
        "/files" | "/health" => Protocol::Plain,
        _ if media_type.is_some_and(|it| it == CONNECT_JSON) => Protocol::RpcStream,
        _ => Protocol::Rpc,
    }
}

/// Lets the request act for the sandbox's tenant, on that sandbox alone.
async fn admit(
    service: &Arc<Service>,
    head: &mut Parts,
    protocol: Protocol,
    id: Option<String>,
) -> Result<(), Problem> {
    let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
    let is_file = path == "/files" && protocol == Protocol::Plain;
    let signed = is_file.then(|| SignedUrl::parse(query, head.method == Method::POST)).flatten();
    let refused = |detail| Problem::new(Code::Unauthorized, detail);
    let target = match id {
        Some(id) => find(service, id).await?,
        None => {
            let is_signer = |it: &Entry| signed.iter().any(|url| url.is_of(it.sandbox.secret()));
            let signer = service.sandboxes.running().into_iter().find(|it| is_signer(it));
            Target::of(&*signer.ok_or_else(|| refused("no running sandbox has signed this URL"))?)
        }
    };
    let has_access = tokens::has(&head.headers, ACCESS_HEADER, &tokens::access(&target.secret));
    let has_traffic = tokens::has(&head.headers, TRAFFIC_HEADER, &tokens::traffic(&target.secret));
    if protocol == Protocol::Port {
        let is_public =
            !target.has_private_ports && service.settings().config.allows_public_ports();
        if !(is_public || has_traffic || has_access) {
            let detail = "send the sandbox's traffic token in the header E2B-Traffic-Access-Token, \
                          or have the operator set e2b.public_ports";
            return Err(Problem::new(Code::Forbidden, detail));
        }
        if has_access {
            head.headers.remove(ACCESS_HEADER);
        }
    } else if let Some(url) = signed.filter(|url| !has_access && url.is_of(&target.secret)) {
        url.check_expiration()?;
        head.extensions.insert(envd::IsSigned);
    // Clients send only the traffic token with these requests.
    } else if !(has_access || has_traffic && path.split('/').nth(1) == Some("contexts")) {
        return Err(refused("it needs the sandbox's X-Access-Token, or a valid signature"));
    }
    head.extensions.insert(Credentials::Tenant(target.tenant));
    head.extensions.insert(NamedSandbox(target.id));
    Ok(())
}

async fn find(service: &Arc<Service>, id: String) -> Result<Target, Problem> {
    if let Some(entry) = service.sandboxes.find_of_any_tenant(&id) {
        return Ok(Target::of(&entry));
    }
    let _turn = service.sandboxes.turn(&id).await;
    let service = service.clone();
    let search = move || {
        if let Some(entry) = service.sandboxes.find_of_any_tenant(&id) {
            return Some(Target::of(&entry));
        }
        let config = &service.settings().config;
        let named = config.tenants.keys().map(|name| Some(name.get_ref().clone()));
        named.chain(config.tenants.is_empty().then_some(None)).find_map(|tenant| {
            let saved =
                service.executor.paused_sandbox(tenant.as_deref().unwrap_or(""), &id).ok()?;
            Some(Target::new(&id, tenant, saved.secret?, &saved.labels))
        })
    };
    Ok(spawn_blocking(search).await?.ok_or(NotFound::Unknown)?)
}

impl Target {
    fn new(id: &str, tenant: Option<String>, secret: SandboxSecret, labels: &Labels) -> Self {
        // Only a sandbox that was made through this adapter has asked for public ports.
        let is_ours = labels.contains_key(TEMPLATE);
        let has_private_ports = !is_ours || labels.contains_key(PRIVATE_PORTS);
        Self { id: id.into(), tenant, secret, has_private_ports }
    }

    fn of(Entry { sandbox, tenant, .. }: &Entry) -> Self {
        Self::new(sandbox.id(), tenant.clone(), sandbox.secret().clone(), sandbox.labels())
    }
}
