//! Runs a cell, and streams what it does as lines of JSON.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use bytes::Bytes;
use oncevm_executor::{Error, Job, Run, Sandbox, Stream, unstable};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::timeout_at;

use super::contexts::default_language;
use super::lines::{self, Lines};
use super::results;
use crate::access::SandboxAccess;
use crate::budget::Budget;
use crate::e2b::labels::Labels;
use crate::e2b::network;
use crate::e2b::wire::Answer;
use crate::http::{Code, JSON, JsonBytes, Problem, WriteTimeout, json_line, streaming};
use crate::runs::{self, Listener, Progress, RecordedRun};
use crate::task_context::with_guard;
use crate::telemetry::trace_context;

pub(super) const ROUTE: &str = "/execute";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cell {
    code: String,
    language: Option<String>,
    context_id: Option<String>,
    env_vars: Option<Labels>,
}

enum Event {
    Output(Stream, String),
    Line(Vec<u8>),
}

pub(super) async fn execute(
    access: SandboxAccess,
    headers: HeaderMap,
    Extension(timeout): Extension<WriteTimeout>,
    body: JsonBytes,
) -> Answer {
    let (cell, reservation) = body.parse(unstable::parse::<Cell>)?;
    let (service, caller) = (access.service.clone(), access.caller.clone());
    let find =
        move || context(access.sandbox(), cell.language, cell.context_id).map(|it| (access, it));
    let (access, context) = spawn_blocking(find).await??;
    // A client that has waited long enough leaves, which interrupts the cell.
    let limit = Duration::from_millis(service.ceilings(caller.tenant_name()).time_ms);
    let job = Job::cell(cell.code).context(context).rich_results().wall_time(limit);
    let job =
        cell.env_vars.into_iter().flatten().fold(job, |job, (name, value)| job.env(name, value));

    let ((events, received), (sender, chunks)) = (mpsc::channel(1), streaming::channel());
    tokio::spawn(forward(received, sender, caller.budget.clone(), timeout));
    let listener = listener(events.clone(), access.sandbox().clone(), context);
    let (guard, parent) = ((caller.clone(), reservation), trace_context(&headers));
    let run = RecordedRun::new(service.clone(), caller, ROUTE, &parent, Some(listener));
    let outcome = runs::spawn(&service, move |cancelled| async move {
        let sandbox = access.sandbox();
        let outcome = with_guard(guard, run.execute_without_output(sandbox, job, cancelled)).await;
        let last = match (outcome, sandbox.ending()) {
            // After a broken connection, a client asks whether the sandbox still runs.
            (_, Some(reason)) => return Err(Problem::new(Code::SandboxEnded, reason)),
            (Ok(run), _) => block_in_place(|| last_lines(sandbox, &run)),
            (Err(error), _) if run.has_started() => failed(error),
            (Err(error), _) => return Err(error.into()),
        };
        let end = json_line(&json!({"type": "end_of_execution"}));
        let _ = events.send(Event::Line([last, end].concat())).await;
        Ok(())
    });
    Ok(([(header::CONTENT_TYPE, JSON)], streaming::body(chunks, outcome).await?).into_response())
}

fn context(
    sandbox: &Sandbox,
    language: Option<String>,
    id: Option<String>,
) -> Result<u32, Problem> {
    match (language, id) {
        (Some(_), Some(_)) => {
            Err(Problem::invalid("context_id", "give this or language, not both"))
        }
        (None, Some(id)) => {
            id.parse().map_err(|_| Problem::new(Code::NotFound, "there is no such context"))
        }
        (language, None) => {
            Ok(sandbox.default_context(&language.unwrap_or_else(|| default_language(sandbox)))?.id)
        }
    }
}

fn listener(events: Sender<Event>, sandbox: Arc<Sandbox>, context: u32) -> Listener {
    Box::new(move |progress| {
        let event = match progress {
            // This also gives the client the response's head, which it expects soon.
            Progress::Start { .. } => {
                let earlier =
                    sandbox.contexts().iter().find(|it| it.id == context).map(|it| it.cells);
                let count = earlier.unwrap_or(0) + 1;
                Event::Line(json_line(
                    &json!({"type": "number_of_executions", "execution_count": count}),
                ))
            }
            Progress::Output(chunk) => Event::Output(chunk.stream, chunk.text.into()),
            Progress::Display(formats) => Event::Line(json_line(&results::display(formats))),
            Progress::Case(_) => return,
        };
        // If the client has disconnected, the run is being cancelled.
        let _ = events.blocking_send(event);
    })
}

async fn forward(
    mut events: Receiver<Event>,
    sender: Sender<Bytes>,
    budget: Arc<Budget>,
    timeout: WriteTimeout,
) {
    let mut lines = Lines::default();
    loop {
        let next = match lines.due() {
            Some(due) => timeout_at(due, events.recv()).await,
            None => Ok(events.recv().await),
        };
        let ready = match next {
            Ok(Some(Event::Output(stream, text))) => lines.add(stream, &text),
            Ok(Some(Event::Line(line))) => [lines.flush(), line].concat(),
            Ok(None) => return,
            Err(_) => lines.flush(),
        };
        if !ready.is_empty() && sender.send(budget.track(ready)).await.is_err() {
            return;
        }
        // A cell may print for any time, as long as the client keeps reading.
        timeout.reset();
    }
}

fn last_lines(sandbox: &Sandbox, run: &Run) -> Vec<u8> {
    let dropped = "oncevm: some results were dropped, since they are too large or too many\n";
    let hint = run.error.as_ref().and_then(|error| network::hint(sandbox, &error.message));
    let notes = [run.displays_truncated.then_some(dropped), hint].into_iter().flatten();
    let error = results::error(run).map(|error| json_line(&error));
    notes.map(|note| lines::event(Stream::Stderr, note)).chain(error).flatten().collect()
}

fn failed(error: Error) -> Vec<u8> {
    json_line(&results::failure("SandboxError", &Problem::from(error).detail, ""))
}
