//! Runs in a fresh VM or in a sandbox, with one JSON response or a stream of events.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use oncevm_executor::{Job, Stream, unstable};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::task::block_in_place;

use crate::access::SandboxAccess;
use crate::budget::Budget;
use crate::caller::Caller;
use crate::http::{JSON, JsonBytes, Operation, Problem, json_line, streaming};
use crate::runs::{self, Listener, Progress, RecordedRun};
use crate::service::{Service, Shared};
use crate::task_context::with_guard;
use crate::telemetry::trace_context;

pub(super) const NDJSON: &str = "application/x-ndjson";

/// One line of a streamed response. The last is the response, or a problem if the host failed.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum Event<'a> {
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

pub(super) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    Extension(operation): Extension<Arc<Operation>>,
    request: Request,
) -> Result<Response, Problem> {
    run(service, caller, None, operation.path, request).await
}

pub(super) async fn create_in_sandbox(
    access: SandboxAccess,
    Extension(operation): Extension<Arc<Operation>>,
    request: Request,
) -> Result<Response, Problem> {
    let (service, caller) = (access.service.clone(), access.caller.clone());
    run(service, caller, Some(access), operation.path, request).await
}

async fn run(
    service: Arc<Service>,
    caller: Caller,
    access: Option<SandboxAccess>,
    route: &'static str,
    request: Request,
) -> Result<Response, Problem> {
    let is_streamed = accepts_ndjson(request.headers());
    let parent = trace_context(request.headers());
    let (job, reservation) =
        JsonBytes::from_request(request, &service).await?.parse(Job::from_json)?;
    // A cancelled run leaves its boot or installation going, and that still holds the job.
    let (budget, guard) = (caller.budget.clone(), (caller.clone(), reservation));
    let (sender, lines) = streaming::channel();
    let listener = is_streamed.then(|| event_listener(sender.clone(), budget.clone()));
    let run = RecordedRun::new(service.clone(), caller, route, &parent, listener);
    let outcome = runs::spawn(&service, move |cancelled| async move {
        let sandbox = access.as_ref().map(SandboxAccess::sandbox);
        let last_line = match with_guard(guard, run.execute(sandbox, job, cancelled)).await {
            // Output may be large, so serializing it counts as blocking.
            Ok(run) if is_streamed => block_in_place(|| json_line(&Event::Response((&run).into()))),
            Ok(run) => block_in_place(|| json_line(&run)),
            Err(error) if is_streamed && run.has_started() => {
                json_line(&Event::Problem(error.into()))
            }
            Err(error) => return Err(Problem::from(error)),
        };
        drop((run, access));
        let _ = sender.send(budget.track(last_line)).await;
        Ok(())
    });
    respond(is_streamed, lines, outcome).await
}

/// Without streaming, the only line is the response.
pub(super) async fn respond(
    is_streamed: bool,
    mut lines: Receiver<Bytes>,
    outcome: impl Future<Output = Result<(), Problem>> + Send + 'static,
) -> Result<Response, Problem> {
    if is_streamed {
        let body = streaming::body(lines, outcome).await?;
        return Ok(([(header::CONTENT_TYPE, NDJSON)], body).into_response());
    }
    outcome.await?;
    let body = lines.try_recv().map_err(|_| Problem::panicked())?;
    Ok(([(header::CONTENT_TYPE, JSON)], body).into_response())
}

fn event_listener(sender: Sender<Bytes>, budget: Arc<Budget>) -> Listener {
    // If the client has disconnected, the run is being cancelled.
    let send = move |event: Event| _ = sender.blocking_send(budget.track(json_line(&event)));
    Box::new(move |progress| match progress {
        Progress::Start { id } => send(Event::Start { id }),
        Progress::Display(formats) => formats.iter().for_each(|it| send(Event::Display(it.into()))),
        Progress::Output(chunk) if !chunk.text.is_empty() => send(match chunk.stream {
            Stream::Stdout => Event::Stdout { text: chunk.text },
            Stream::Stderr => Event::Stderr { text: chunk.text },
        }),
        Progress::Output(_) | Progress::Case(_) => {}
    })
}

pub(super) fn accepts_ndjson(headers: &HeaderMap) -> bool {
    let values = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|range| {
        let mut parts = range.split(';').map(str::trim);
        parts.next().is_some_and(|kind| kind.eq_ignore_ascii_case(NDJSON))
            && !parts.any(|part| part.strip_prefix("q=").is_some_and(|q| q.parse() == Ok(0.0)))
    })
}
