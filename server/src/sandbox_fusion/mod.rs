//! SandboxFusion's `POST /run_code`, which training frameworks call for rewards.
//!
//! A request is a batch of one case, which is measured and buffered as a judge's should be.
//!
//! Those callers take any refusal but a 504 for a failed test. So a request waits where our own API
//! would answer 429 or 503.

mod request;
mod response;

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::{FromRequest, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use oncevm_executor::{Batch, BatchRun, Case, Error, Job, unstable};
use opentelemetry::Context;
use serde_json::json;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use self::request::RunCodeRequest;
use self::response::RunCodeResponse;
use crate::caller::Caller;
use crate::http::{Code, Content, JSON, JsonBytes, Problem, Route, json_line};
use crate::runs::{self, RecordedRun};
use crate::service::{Service, Shared};
use crate::task_context::with_guard;
use crate::telemetry::trace_context;

const PATH: &str = "/run_code";
/// After this a request that still has no VM gets a 504.
const MAX_WAIT: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, PATH, run_code)
            .doc("runCode", "Run code as SandboxFusion does. It waits in place of a 429")
            .basic_auth()
            .retry_status(StatusCode::GATEWAY_TIMEOUT)
            .response(Content::of::<RunCodeResponse>(JSON))
            .json_request::<RunCodeRequest>(json!({"language": "python", "code": "print(6 * 7)"})),
    ]
}

async fn run_code(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, Problem> {
    let parent = trace_context(request.headers());
    let body = JsonBytes::from_request(request, &service).await?;
    let (request, reservation) = body.parse(unstable::parse::<RunCodeRequest>)?;
    let (settings, tenant) = (service.settings(), caller.tenant_name());
    let ceilings = settings.config.ceilings(settings.config.tenants.get(tenant));
    let may_use = |image: &str| service.executor.image_for(tenant, image).is_ok();
    let job = block_in_place(|| request.job(&ceilings, may_use))?;

    let (own, budget) = (service.clone(), caller.budget.clone());
    let run = runs::spawn(&service, |cancelled| async move {
        let guard = (caller.clone(), reservation);
        with_guard(guard, run_in_turn(&own, &caller, &parent, job, cancelled)).await
    });
    let run = run.await?;
    let body = block_in_place(|| json_line(&RunCodeResponse::new(&request, &run)));
    Ok(([(header::CONTENT_TYPE, JSON)], budget.track(body)).into_response())
}

async fn run_in_turn(
    service: &Arc<Service>,
    caller: &Caller,
    parent: &Context,
    job: Job,
    cancelled: CancellationToken,
) -> Result<BatchRun, Problem> {
    let (turns, deadline) =
        (service.run_code_turns.of(caller.tenant_name()), Instant::now() + MAX_WAIT);
    loop {
        let turn = cancelled.run_until_cancelled(timeout_at(deadline, turns.acquire())).await;
        let too_long =
            |_| Problem::new(Code::Overloaded, "the request waited too long for its turn");
        let turn = turn.ok_or_else(Problem::stopped)?.map_err(too_long)?;
        let run = RecordedRun::new(service.clone(), caller.clone(), PATH, parent, None);
        let batch = Batch::new(job.clone()).case(Case::new());
        let error = match run.execute_batch(batch, cancelled.clone()).await {
            Ok(batch) => return Ok(batch),
            Err(error) => error,
        };
        let delay = match error {
            Error::RateLimited { retry_after, .. } => retry_after.min(MAX_WAIT),
            Error::Overloaded { .. } | Error::ImageNotReady { .. } => RETRY_INTERVAL,
            error => return Err(error.into()),
        };
        if Instant::now() + delay > deadline {
            return Err(error.into());
        }
        // Other languages need not wait for this one's image.
        let _turn = (!matches!(error, Error::ImageNotReady { .. })).then_some(turn);
        cancelled.run_until_cancelled(sleep(delay)).await.ok_or_else(Problem::stopped)?;
    }
}
