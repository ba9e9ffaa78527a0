//! Builds an image or installs packages ahead of the runs that need them.

use std::pin::pin;
use std::time::Duration;

use axum::Extension;
use axum::extract::{FromRequest, Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use oncevm_executor::{Error, ImageInfo, Job, Machine, unstable};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::runs::{NDJSON, accepts_ndjson};
use crate::caller::Caller;
use crate::http::{Json, JsonBytes, Problem, json_line, streaming};
use crate::service::Shared;
use crate::step::{LatestStep, Step};
use crate::task_context::with_guard;
use crate::util::set;

/// A step is repeated this often, so that no proxy takes the connection for idle.
const REPEAT_INTERVAL: Duration = Duration::from_secs(5);
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// What later requests will ask for. The fields are those of a run.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PrepareRequest {
    language: Option<String>,
    image: Option<String>,
    machine: Option<Machine>,
    packages: Option<Vec<String>>,
    requirements: Option<String>,
}

/// One line of a streamed response. The last is the response or a problem.
#[derive(Serialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum PrepareEvent {
    Progress(Step),
    Response(ImageInfo),
    Problem(Problem),
}

pub(super) async fn prepare(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, Problem> {
    let is_streamed = accepts_ndjson(request.headers());
    let (asked, reservation) = JsonBytes::from_request(request, &service)
        .await?
        .parse(unstable::parse::<PrepareRequest>)?;
    let name = asked.image.or(asked.language);
    let name = name.ok_or_else(|| Problem::invalid("language", "give a language or an image"))?;
    let job = Job::new(name, "").packages(asked.packages.unwrap_or_default());
    let job = set(job, asked.machine, Job::machine);
    let job = set(job, asked.requirements, Job::requirements).tenant(caller.tenant_name());

    let (latest, shutdown) = (LatestStep::default(), service.shutdown.clone());
    let mut steps = latest.0.subscribe();
    // The build outlasts a client that leaves, and until it ends counts as the tenant's request.
    let building = with_guard((caller, reservation), async move {
        service.executor.prepare_for_async(job, latest).await
    });
    if !is_streamed {
        return Ok(Json::new(&building.await?).into_response());
    }
    let (sender, lines) = streaming::channel();
    let task = tokio::spawn(async move {
        let (mut building, mut has_sent) = (pin!(building), false);
        let send = async |event| sender.send(json_line(&event).into()).await;
        let outcome = loop {
            let next_step = async {
                sleep(if has_sent { MIN_INTERVAL } else { Duration::ZERO }).await;
                if let Ok(Err(_)) = timeout(REPEAT_INTERVAL, steps.changed()).await {
                    std::future::pending().await
                }
            };
            tokio::select! {
                outcome = &mut building => break outcome,
                () = shutdown.cancelled() => break Err(Error::Cancelled),
                () = sender.closed() => return Ok(()),
                () = next_step => {}
            }
            let step = steps.borrow_and_update().clone();
            has_sent |= send(PrepareEvent::Progress(step)).await.is_ok();
        };
        let last = match outcome {
            Ok(image) => PrepareEvent::Response(image),
            Err(error) if has_sent => PrepareEvent::Problem(error.into()),
            Err(error) => return Err(Problem::from(error)),
        };
        let _ = send(last).await;
        Ok(())
    });
    let body = streaming::body(lines, async { task.await? }).await?;
    Ok(([(header::CONTENT_TYPE, NDJSON)], body).into_response())
}
