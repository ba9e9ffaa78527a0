//! The routes.

mod openapi;
mod runs;
mod sandboxes;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use oncevm_executor::{Error, Executor, ImageInfo};
use schemars::JsonSchema;
use serde::Serialize;

use super::Service;
use super::call::Caller;
use crate::http::access;
use crate::http::problem::{Code, Problem};

pub(crate) const JSON: &str = "application/json";
const METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) type Shared = State<Arc<Service>>;

/// The images that jobs can name.
#[derive(Serialize, JsonSchema)]
struct Images {
    images: Vec<ImageInfo>,
}

pub(crate) fn router(service: &Arc<Service>) -> Router {
    let with = || service.clone();
    let for_tenants = sandboxes::routes()
        .route("/v1/runs", post(runs::create))
        .route("/v1/images", get(images))
        .route("/v1/images/{name}", get(image))
        .route_layer(middleware::from_fn_with_state(with(), access::identify));
    for_tenants
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/openapi.json", get(async || json(&openapi::document())))
        .fallback(async || {
            Problem::new(Code::NotFound, "there is no such route; see /openapi.json")
        })
        .method_not_allowed_fallback(async || {
            Problem::new(Code::MethodNotAllowed, "this route does not take that method")
        })
        .layer(middleware::from_fn_with_state(with(), access::refuse_web_pages))
        .layer(middleware::from_fn_with_state(with(), finish))
        .with_state(with())
}

async fn finish(State(service): Shared, request: Request, next: Next) -> Response {
    let mut response = tokio::select! {
        response = next.run(request) => response,
        () = service.cancels.given_up() => {
            Problem::new(Code::NotReady, "it stopped before it could serve this").into_response()
        }
    };
    if let Some(code) = response.extensions().get::<Code>() {
        service.metrics.count_refusal(code.name());
    }
    // The rest of such a body is never read, so the connection cannot be used again.
    let is_too_large = response.status() == StatusCode::PAYLOAD_TOO_LARGE;
    let headers = response.headers_mut();
    // A guest's output must never be taken for a page.
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if is_too_large || service.is_draining.load(Ordering::SeqCst) {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn readiness(State(service): Shared) -> Result<&'static str, Problem> {
    match [&service.is_draining, &service.is_warm].map(|flag| flag.load(Ordering::SeqCst)) {
        [true, _] => Err(Problem::new(Code::NotReady, "it is draining")),
        [_, false] => Err(Problem::new(Code::NotReady, "its pools are not warm yet")),
        _ if service.audit.as_ref().is_some_and(|audit| audit.is_failing()) => {
            Err(Problem::new(Code::NotReady, "its audit log cannot be written"))
        }
        _ => Ok("ready\n"),
    }
}

async fn metrics(State(service): Shared, request: Request) -> Result<Response, Problem> {
    access::check_metrics_token(&service, request.headers())?;
    let text = service.metrics.render(&service);
    Ok(([(header::CONTENT_TYPE, METRICS)], text).into_response())
}

async fn images(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
) -> Result<Response, Problem> {
    let images = ask(service, move |executor| executor.images_for(caller.tenant_name())).await?;
    Ok(json(&Images { images }))
}

async fn image(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Response, Problem> {
    let Path(name) =
        name.map_err(|_| Problem::new(Code::UnknownImage, "that is no image's name"))?;
    Ok(json(&ask(service, move |executor| executor.image_for(caller.tenant_name(), &name)).await?))
}

/// For what reads the store.
async fn ask<T: Send + 'static>(
    service: Arc<Service>,
    question: impl FnOnce(&Executor) -> Result<T, Error> + Send + 'static,
) -> Result<T, Problem> {
    Ok(tokio::task::spawn_blocking(move || question(&service.executor)).await??)
}

fn json(value: &impl Serialize) -> Response {
    (StatusCode::OK, [(header::CONTENT_TYPE, JSON)], json_line(value)).into_response()
}

pub(crate) fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("our own types are plain data");
    line.push(b'\n');
    line
}
