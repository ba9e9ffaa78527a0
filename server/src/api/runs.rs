//! Runs in a fresh VM or in a sandbox, with one JSON response or a stream of events.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use oncevm_executor::{Cancel, Job, Stream, unstable};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::task::spawn_blocking;

use super::extractor::SandboxAccess;
use crate::caller::Caller;
use crate::http::body::JsonBytes;
use crate::http::json::{JSON, Json, json_line};
use crate::http::operation::{Content, Operation, ResponseType};
use crate::http::problem::Problem;
use crate::http::streaming;
use crate::runs::{Progress, RunRequest};
use crate::service::{Service, Shared};
use crate::telemetry::TraceContext;

const NDJSON: &str = "application/x-ndjson";

/// One line of a streamed response. The last is the response, or a problem if the host failed.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Event<'a> {
    /// The job has a VM.
    Start {
        id: &'a str,
    },
    /// More of standard output. No character is split.
    Stdout {
        text: &'a str,
    },
    /// More of standard error.
    Stderr {
        text: &'a str,
    },
    Display(unstable::DisplayJson<'a>),
    Response(unstable::Response<'a>),
    Problem(Problem),
}

/// JSON or NDJSON, as the request's `Accept` header selects.
pub(super) struct RunResponse(Response);

impl IntoResponse for RunResponse {
    fn into_response(self) -> Response {
        self.0
    }
}

impl ResponseType for RunResponse {
    fn contents() -> Vec<Content> {
        vec![Content::of::<unstable::Response>(JSON), Content::of::<Event>(NDJSON)]
    }
}

pub(super) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    Extension(operation): Extension<Arc<Operation>>,
    request: Request,
) -> Result<RunResponse, Problem> {
    run(service, caller, None, operation.path, request).await.map(RunResponse)
}

pub(super) async fn create_in_sandbox(
    access: SandboxAccess,
    Extension(operation): Extension<Arc<Operation>>,
    request: Request,
) -> Result<RunResponse, Problem> {
    let (service, caller) = (access.service.clone(), access.caller.clone());
    run(service, caller, Some(access), operation.path, request).await.map(RunResponse)
}

async fn run(
    service: Arc<Service>,
    caller: Caller,
    access: Option<SandboxAccess>,
    route: &'static str,
    request: Request,
) -> Result<Response, Problem> {
    let is_streamed = accepts_ndjson(request.headers());
    let parent = TraceContext::from_headers(request.headers());
    let JsonBytes { bytes, reservation } = JsonBytes::from_request(request, &service).await?;
    let call = RunRequest { caller, route, parent, cancel: Cancel::new()? };
    let guard = service.cancels.add(&call.cancel);
    // The job replaces the bytes, under the same reservation.
    let parse = move || Job::from_json(&{ bytes });

    if !is_streamed {
        let whole = spawn_blocking(move || {
            let _reservation = reservation;
            let sandbox = access.as_ref().map(SandboxAccess::sandbox);
            call.run(&service, sandbox, parse()?, None)
                .map(|run| Json::tracked(&run, &call.caller.budget))
        });
        return Ok(whole.await??.into_response());
    }

    let events = streaming::stream(guard, move |sink| {
        let _reservation = reservation;
        let has_started = std::sync::OnceLock::new();
        // If the client is gone, the run is being cancelled.
        let send = |event: Event| _ = sink.send(call.caller.budget.track(json_line(&event)));
        let relay = |progress: Progress| match progress {
            Progress::Start { id } => *has_started.get_or_init(|| send(Event::Start { id })),
            Progress::Display(display) => send(Event::Display(display.into())),
            Progress::Output(chunk) if chunk.text.is_empty() => {}
            Progress::Output(chunk) => send(match chunk.stream {
                Stream::Stdout => Event::Stdout { text: chunk.text },
                Stream::Stderr => Event::Stderr { text: chunk.text },
            }),
        };
        match call.run(
            &service,
            access.as_ref().map(SandboxAccess::sandbox),
            parse()?,
            Some(&relay),
        ) {
            Ok(run) => send(Event::Response((&run).into())),
            Err(error) if has_started.get().is_some() => send(Event::Problem(error.into())),
            Err(error) => return Err(error),
        }
        Ok(())
    });
    Ok(([(header::CONTENT_TYPE, NDJSON)], events.await?).into_response())
}

fn accepts_ndjson(headers: &HeaderMap) -> bool {
    let values = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|range| {
        let mut parts = range.split(';').map(str::trim);
        parts.next().is_some_and(|kind| kind.eq_ignore_ascii_case(NDJSON))
            && !parts.any(|part| part.strip_prefix("q=").is_some_and(|q| q.parse() == Ok(0.0)))
    })
}
