//! Batches, with one JSON response or an event for each case.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{FromRequest, Request, State};
use axum::response::Response;
use oncevm_executor::{Batch, unstable};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::task::block_in_place;

use super::runs::{accepts_ndjson, respond};
use crate::caller::Caller;
use crate::http::{JsonBytes, Operation, Problem, json_line, streaming};
use crate::runs::{self, Listener, Progress, RecordedRun};
use crate::service::Shared;
use crate::task_context::with_guard;
use crate::telemetry::trace_context;

/// One line of a streamed batch. The last is the response, or a problem if the host failed.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum BatchEvent<'a> {
    /// The batch has its first VM.
    Start {
        id: &'a str,
    },
    /// A case has ended.
    Case(unstable::CaseResponse<'a>),
    Response(unstable::BatchResponse<'a>),
    Problem(Problem),
}

pub(super) async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    Extension(operation): Extension<Arc<Operation>>,
    request: Request,
) -> Result<Response, Problem> {
    let (is_streamed, parent) =
        (accepts_ndjson(request.headers()), trace_context(request.headers()));
    let (batch, reservation) =
        JsonBytes::from_request(request, &service).await?.parse(Batch::from_json)?;
    let (budget, guard) = (caller.budget.clone(), (caller.clone(), reservation));
    let (sender, lines) = streaming::channel();
    let listener = is_streamed.then(|| -> Listener {
        let (sender, budget) = (sender.clone(), budget.clone());
        Box::new(move |progress| {
            let event = match progress {
                Progress::Start { id } => BatchEvent::Start { id },
                Progress::Case(case) => BatchEvent::Case(case.into()),
                Progress::Output(_) | Progress::Display(_) => return,
            };
            // If the client has disconnected, the batch is being cancelled.
            let _ = sender.blocking_send(budget.track(json_line(&event)));
        })
    });
    let run = RecordedRun::new(service.clone(), caller, operation.path, &parent, listener);
    let outcome = runs::spawn(&service, move |cancelled| async move {
        let last_line = match with_guard(guard, run.execute_batch(batch, cancelled)).await {
            Ok(batch) if is_streamed => json_line(&BatchEvent::Response((&batch).into())),
            Ok(batch) => block_in_place(|| json_line(&batch)),
            Err(error) if is_streamed && run.has_started() => {
                json_line(&BatchEvent::Problem(error.into()))
            }
            Err(error) => return Err(Problem::from(error)),
        };
        drop(run);
        let _ = sender.send(budget.track(last_line)).await;
        Ok(())
    });
    respond(is_streamed, lines, outcome).await
}
