//! `/v1/sandboxes`: making, listing, forking and deleting them.

pub(crate) mod files;
mod ports;
pub(crate) mod processes;
mod visit;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::{any, delete, get, post};
use axum::{Extension, Router};
use oncevm_executor::{Sandbox, SandboxSpec};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

pub(crate) use self::visit::Visit;
use super::{Shared, json, runs};
use crate::Service;
use crate::call::Caller;
use crate::http::body;
use crate::http::problem::{Code, Problem};
use crate::sandboxes::Kept;
use crate::telemetry::Parent;

const MAX_COPIES: u32 = 256;

pub(crate) fn routes() -> Router<Arc<Service>> {
    let of_one = [
        ("", get(describe).delete(destroy)),
        ("/runs", post(runs::create_in_sandbox)),
        ("/forks", post(fork)),
        ("/file", get(files::read).put(files::write).delete(files::remove)),
        ("/entries", get(files::list)),
        ("/archive", get(files::read_tar).put(files::write_tar)),
        ("/changes", get(files::diff).delete(files::reset_diff)),
        ("/processes", get(processes::list).post(processes::spawn)),
        ("/processes/{process}", delete(processes::remove)),
        ("/processes/{process}/output", post(processes::read)),
        ("/processes/{process}/input", post(processes::write)),
        ("/processes/{process}/signal", post(processes::signal)),
        ("/ports/{port}", any(ports::forward)),
        ("/ports/{port}/", any(ports::forward)),
        ("/ports/{port}/{*path}", any(ports::forward)),
    ];
    let router = Router::new().route("/v1/sandboxes", get(list).post(create));
    of_one.into_iter().fold(router, |router, (path, methods)| {
        router.route(&format!("/v1/sandboxes/{{id}}{path}"), methods)
    })
}

/// A sandbox.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Sandbox")]
pub(crate) struct Description {
    /// It begins with the executor's name and a dot, if that has a name.
    id: String,
    /// The digest of its image.
    image: String,
    image_name: String,
    /// The sandbox that it is a copy of.
    parent: Option<String>,
    grants: Vec<String>,
    labels: BTreeMap<String, String>,
    /// What remains of its lifetime.
    expires_in_ms: u64,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Sandboxes {
    sandboxes: Vec<Description>,
}

/// It is done.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Done {}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ForkRequest {
    /// The number of copies, by default 1.
    #[schemars(range(min = 1, max = MAX_COPIES))]
    count: Option<u32>,
}

impl Description {
    fn of(kept: &Arc<Kept>) -> Self {
        let Kept { sandbox, parent, .. } = &**kept;
        Self {
            id: sandbox.id().into(),
            image: sandbox.image().into(),
            image_name: sandbox.image_name().into(),
            parent: parent.clone(),
            grants: sandbox.grants().into(),
            labels: sandbox.labels().clone(),
            expires_in_ms: sandbox.time_left().as_millis().try_into().unwrap_or(u64::MAX),
        }
    }
}

async fn create(
    State(service): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, Problem> {
    refuse_if_draining(&service)?;
    let (head, body) = request.into_parts();
    let (bytes, charge) =
        body::read(&caller, &head.headers, body, service.config.http.client_timeout()).await?;
    let start = move || {
        let _held = (charge, Parent::from_headers(&head.headers).enter());
        let spec = SandboxSpec::from_json(&{ bytes })?.tenant(caller.tenant_name());
        Unclaimed::keep(&service, &caller, vec![service.executor.sandbox(spec)?], None)
    };
    Ok(json(&spawn_blocking(start).await??.claim()[0]))
}

async fn fork(visit: Visit, request: Request) -> Result<Response, Problem> {
    refuse_if_draining(&visit.service)?;
    let parent = Parent::from_headers(request.headers());
    let ForkRequest { count } = visit.parse(request).await?;
    let count = Some(count.unwrap_or(1)).filter(|count| (1..=MAX_COPIES).contains(count));
    let count = count
        .ok_or_else(|| Problem::invalid("count", format!("it must be from 1 to {MAX_COPIES}")))?;
    // The server drops this future, and so the receiver, when the client goes away.
    let (client, _waiting) = oneshot::channel::<()>();
    let fork = move || {
        let _entered = parent.enter();
        let copies = visit.sandbox().forks(count as usize)?.take_while(|_| !client.is_closed());
        // If one cannot start, the others are dropped with this.
        let copies = copies.collect::<Result<_, _>>()?;
        Unclaimed::keep(&visit.service, &visit.caller, copies, Some(visit.sandbox().id()))
    };
    Ok(json(&Sandboxes { sandboxes: spawn_blocking(fork).await??.claim() }))
}

async fn list(State(service): Shared, Extension(caller): Extension<Caller>) -> Response {
    json(&Sandboxes {
        sandboxes: service.sandboxes.of(&caller).iter().map(Description::of).collect(),
    })
}

async fn describe(visit: Visit) -> Response {
    json(&Description::of(&visit.kept))
}

async fn destroy(visit: Visit) -> Result<Response, Problem> {
    let destroy = |visit: &Visit| {
        visit.sandbox().destroy();
        visit.service.sweep();
        Ok(Done {})
    };
    visit.answer(destroy).await
}

/// New sandboxes whose ids no client has yet. If the client has gone, they are destroyed with this.
struct Unclaimed(Vec<Arc<Kept>>);

impl Unclaimed {
    fn keep(
        service: &Service,
        caller: &Caller,
        sandboxes: Vec<Sandbox>,
        parent: Option<&str>,
    ) -> Result<Self, Problem> {
        let mut all = Self(Vec::new());
        for sandbox in sandboxes {
            let kept = service.keep(caller, sandbox, parent);
            all.0
                .push(kept.map_err(|error| Problem::unrecorded("the start of a sandbox", &error))?);
        }
        Ok(all)
    }

    fn claim(mut self) -> Vec<Description> {
        std::mem::take(&mut self.0).iter().map(Description::of).collect()
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        for kept in &self.0 {
            kept.sandbox.destroy();
        }
    }
}

fn refuse_if_draining(service: &Service) -> Result<(), Problem> {
    match service.is_draining.load(Ordering::SeqCst) {
        true => Err(Problem::new(Code::NotReady, "it is draining, so a sandbox would not last")),
        false => Ok(()),
    }
}
