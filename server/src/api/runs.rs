//! A run, in a fresh VM or in a sandbox, answered whole or as a stream of events.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use oncevm_executor::{Cancel, Job, Stream, unstable};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::task::spawn_blocking;

use super::sandboxes::Visit;
use super::{JSON, Shared, json_line};
use crate::Service;
use crate::call::{Call, Caller, Progress};
use crate::http::problem::Problem;
use crate::http::{body, outflow};
use crate::telemetry::Parent;

pub(crate) const NDJSON: &str = "application/x-ndjson";

/// One line of a streamed answer. The last is the response, or a problem if the host failed.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Event<'a> {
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

pub(crate) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, Problem> {
    run(service, caller, None, request).await
}

pub(crate) async fn create_in_sandbox(visit: Visit, request: Request) -> Result<Response, Problem> {
    run(visit.service.clone(), visit.caller.clone(), Some(visit), request).await
}

async fn run(
    service: Arc<Service>,
    caller: Caller,
    visit: Option<Visit>,
    request: Request,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let (bytes, charge) =
        body::read(&caller, &head.headers, body, service.config.http.client_timeout()).await?;
    let call = Call { caller, parent: Parent::from_headers(&head.headers), cancel: Cancel::new()? };
    let guard = service.cancels.add(&call.cancel);
    // The job takes the place of the bytes, under the same charge.
    let parse = move || Job::from_json(&{ bytes });

    if !accepts_ndjson(&head.headers) {
        let whole = spawn_blocking(move || {
            let _charge = charge;
            let sandbox = visit.as_ref().map(Visit::sandbox);
            call.run(&service, sandbox, parse()?, None)
                .map(|run| call.caller.budget.hold(json_line(&run)))
        });
        return Ok(([(header::CONTENT_TYPE, JSON)], whole.await??).into_response());
    }

    let events = outflow::stream(guard, move |sink| {
        let _charge = charge;
        let has_started = std::sync::OnceLock::new();
        // If the client is gone, the run is being cancelled.
        let send = |event: Event| _ = sink.send(call.caller.budget.hold(json_line(&event)));
        let relay = |progress: Progress| match progress {
            Progress::Start { id } => *has_started.get_or_init(|| send(Event::Start { id })),
            Progress::Display(display) => send(Event::Display(display.into())),
            Progress::Output(chunk) if chunk.text.is_empty() => {}
            Progress::Output(chunk) => send(match chunk.stream {
                Stream::Stdout => Event::Stdout { text: chunk.text },
                Stream::Stderr => Event::Stderr { text: chunk.text },
            }),
        };
        match call.run(&service, visit.as_ref().map(Visit::sandbox), parse()?, Some(&relay)) {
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
