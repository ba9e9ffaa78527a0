//! `POST /v1/runs`, answered whole or as a stream of events.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::Frame;
use oncevm_executor::{Cancel, Job, Stream, unstable};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::problem::Problem;
use super::{JSON, Shared, body, json_line};
use crate::serve::call::{Call, Caller, Progress};
use crate::serve::telemetry::Parent;

pub(super) const NDJSON: &str = "application/x-ndjson";
/// Past these, a client that reads slowly slows its program down.
const EVENTS_AHEAD: usize = 4;

/// One line of a streamed answer. The last is the response, or a problem if the host failed.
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
    Response(unstable::Response<'a>),
    Problem(Problem),
}

/// The server drops a request's future or its response's body when the client goes away.
struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

pub(super) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let (bytes, charge) =
        body::read(&caller, &head.headers, body, service.config.http.client_timeout()).await?;
    let call = Call { caller, parent: Parent::from_headers(&head.headers), cancel: Cancel::new()? };
    let guard = CancelOnDrop(call.cancel.clone());
    // The job takes the place of the bytes, under the same charge.
    let parse = move || Job::from_json(&{ bytes });

    if !accepts_ndjson(&head.headers) {
        let whole = spawn_blocking(move || {
            let _charge = charge;
            call.run(&service, parse()?, None).map(|run| call.caller.budget.hold(json_line(&run)))
        });
        return Ok(([(header::CONTENT_TYPE, JSON)], whole.await??).into_response());
    }

    let (sender, mut events) = mpsc::channel(EVENTS_AHEAD);
    let streamed = spawn_blocking(move || {
        let _charge = charge;
        let has_started = std::sync::OnceLock::new();
        // If the client is gone, the run is being cancelled.
        let send =
            |event: Event| _ = sender.blocking_send(call.caller.budget.hold(json_line(&event)));
        let relay = |progress: Progress| match progress {
            Progress::Start { id } => *has_started.get_or_init(|| send(Event::Start { id })),
            Progress::Output(chunk) if chunk.text.is_empty() => {}
            Progress::Output(chunk) => send(match chunk.stream {
                Stream::Stdout => Event::Stdout { text: chunk.text },
                Stream::Stderr => Event::Stderr { text: chunk.text },
            }),
        };
        match call.run(&service, parse()?, Some(&relay)) {
            Ok(run) => send(Event::Response((&run).into())),
            Err(error) if has_started.get().is_some() => send(Event::Problem(error.into())),
            Err(error) => return Err(error),
        }
        Ok(())
    });
    // The head waits for the first event, so that a refusal still has its own status.
    let first = events.recv().await;
    if first.is_none() {
        streamed.await??;
    }
    let body = Body::new(Events { first, rest: events, _guard: guard });
    Ok(([(header::CONTENT_TYPE, NDJSON)], body).into_response())
}

fn accepts_ndjson(headers: &HeaderMap) -> bool {
    let values = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|range| {
        let mut parts = range.split(';').map(str::trim);
        parts.next().is_some_and(|kind| kind.eq_ignore_ascii_case(NDJSON))
            && !parts.any(|part| part.strip_prefix("q=").is_some_and(|q| q.parse() == Ok(0.0)))
    })
}

struct Events {
    first: Option<Bytes>,
    rest: mpsc::Receiver<Bytes>,
    _guard: CancelOnDrop,
}

impl HttpBody for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let next = match self.first.take() {
            None => self.rest.poll_recv(context),
            first => Poll::Ready(first),
        };
        next.map(|event| event.map(Frame::data).map(Ok))
    }
}
