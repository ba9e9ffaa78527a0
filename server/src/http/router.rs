//! Route declarations, and the router that is built from them.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any, on};
use axum::{Extension, Router};
use schemars::JsonSchema;
use serde_json::Value;

use super::auth;
use super::guarded::until_sent;
use super::json::JSON;
use super::operation::{Auth, Content, Operation, Parameter, ResponseType, TypedHandler};
use super::problem::{Code, Problem};
use crate::connections::Peer;
use crate::service::{SHUTDOWN_GRACE, Service, Shared};
use crate::util::lock;

/// A handler and its description.
pub(crate) struct Route {
    pub(crate) operation: Operation,
    handler: MethodRouter<Arc<Service>>,
}

impl Route {
    /// A route for tenants. Its response type is the handler's return type.
    pub(crate) fn new<H, T: 'static, A>(method: Method, path: &'static str, handler: H) -> Self
    where
        H: Handler<T, Arc<Service>> + TypedHandler<A>,
    {
        let filter = method.clone().try_into().expect("routes use standard methods");
        let responses = H::Response::contents();
        let operation = Operation { method: Some(method), path, responses, ..Operation::default() };
        Self { operation, handler: on(filter, handler) }
    }

    /// A route for any method. `path` ends in a wildcard, which may also be empty.
    pub(crate) fn proxy<T: 'static>(
        path: &'static str,
        handler: impl Handler<T, Arc<Service>>,
    ) -> Self {
        Self { operation: Operation { path, ..Operation::default() }, handler: any(handler) }
    }

    /// Sets the OpenAPI operation id and summary.
    pub(crate) fn doc(mut self, id: &'static str, summary: &'static str) -> Self {
        (self.operation.id, self.operation.summary) = (id, summary);
        self
    }

    pub(crate) fn auth(mut self, auth: Auth) -> Self {
        self.operation.auth = auth;
        self
    }

    pub(crate) fn bypass_limits(mut self) -> Self {
        self.operation.bypasses_limits = true;
        self
    }

    pub(crate) fn basic_auth(mut self) -> Self {
        self.operation.takes_basic_auth = true;
        self
    }

    pub(crate) fn retry_status(mut self, status: StatusCode) -> Self {
        self.operation.retry_status = Some(status);
        self
    }

    pub(crate) fn parameter(mut self, parameter: Parameter) -> Self {
        self.operation.parameters.push(parameter);
        self
    }

    pub(crate) fn request(mut self, content: Content) -> Self {
        self.operation.request = Some(content);
        self
    }

    pub(crate) fn json_request<T: JsonSchema>(self, example: Value) -> Self {
        self.request(Content { example: Some(example), ..Content::of::<T>(JSON) })
    }

    /// For a handler that returns an untyped response.
    pub(crate) fn response(mut self, content: Content) -> Self {
        self.operation.responses.push(content);
        self
    }
}

pub(crate) fn router(service: &Arc<Service>, routes: Vec<Route>) -> Router {
    let mut router = Router::new();
    for Route { operation, handler } in routes {
        let path = operation.path;
        let authenticate = from_fn_with_state(service.clone(), auth::authenticate);
        let handler =
            handler.layer::<_, Infallible>(authenticate).layer(Extension(Arc::new(operation)));
        // An axum wildcard does not match an empty remainder.
        if let Some((prefix, _)) = path.split_once("/{*") {
            if !prefix.is_empty() {
                router = router.route(prefix, handler.clone());
            }
            router = router.route(&format!("{prefix}/"), handler.clone());
        }
        router = router.route(path, handler);
    }
    router
        .fallback(async || {
            Problem::new(Code::NotFound, "there is no such route; see /openapi.json")
        })
        .method_not_allowed_fallback(async || {
            Problem::new(Code::MethodNotAllowed, "this route does not accept that method")
        })
        .with_state(service.clone())
}

/// For routes that, in a service without tokens, anyone who reaches them can use.
pub(crate) fn only_for_programs(service: &Arc<Service>, router: Router) -> Router {
    router.layer(from_fn_with_state(service.clone(), auth::reject_browsers))
}

/// Adds what every response needs: its line in the request log, and some headers.
pub(crate) fn finished(service: &Arc<Service>, router: Router) -> Router {
    router.layer(from_fn_with_state(service.clone(), finish_response))
}

async fn finish_response(State(service): Shared, mut request: Request, next: Next) -> Response {
    let peer = request.extensions().get::<Arc<Peer>>().map(|peer| peer.address);
    // Probes come several times a second.
    let is_probe = matches!(request.uri().path(), "/healthz" | "/readyz");
    let log = lock(&service.request_log).clone().filter(|_| !is_probe);
    let entry = log.zip(peer).map(|(log, peer)| log.begin(&request, peer));
    if let Some(entry) = &entry {
        request.extensions_mut().insert(entry.clone());
    }
    // Only a run notices that it was cancelled.
    let abandoned = async {
        service.shutdown.cancelled().await;
        tokio::time::sleep(SHUTDOWN_GRACE / 2).await;
    };
    let mut response = tokio::select! {
        response = next.run(request) => response,
        () = abandoned => Problem::stopped().into_response(),
    };
    let code = response.extensions().get::<Code>().map(|code| code.name());
    if let Some(code) = code {
        service.metrics.count_refusal(code);
    }
    // The rest of an oversized body is never read, so the connection cannot be reused.
    let is_too_large = response.status() == StatusCode::PAYLOAD_TOO_LARGE;
    let headers = response.headers_mut();
    // A browser must never render a guest's output as a page.
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if is_too_large || service.is_draining() {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let Some(entry) = entry else { return response };
    entry.outcome.get_or_init(|| (response.status().as_u16(), code));
    until_sent(response, entry)
}
