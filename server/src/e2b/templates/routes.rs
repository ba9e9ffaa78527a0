//! The control plane's routes for templates.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::Extension;
use axum::extract::{FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::IntoResponse;
use oncevm_executor::Machine;
use serde::Deserialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::build::{Plan, remove_unused_images};
use super::builds::Builds;
use super::steps::Definition;
use super::template;
use super::uploads::Uploads;
use crate::caller::Caller;
use crate::connections::Peer;
use crate::e2b::ids;
use crate::e2b::wire::{Answer, Others, no_content, ok, refuse_others, unsupported, with_status};
use crate::http::{Auth, BodyReader, Code, JsonBody, Parameter, Problem, Query, Route};
use crate::lifecycle::{record, reject_if_draining};
use crate::service::{Service, Shared};
use crate::util::set;

const LOGS_OFFSET: Parameter = Parameter::query("logsOffset", "");
const LOGS_LIMIT: Parameter = Parameter::query("limit", "");
/// In the query, which the request log leaves out.
const TOKEN: Parameter = Parameter::query("token", "");
const MAX_TAGS: usize = 16;
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(in crate::e2b) struct State {
    builds: Builds,
    uploads: Uploads,
}

/// What every route for a tenant's templates needs.
struct Scope {
    service: Arc<Service>,
    caller: Caller,
    state: Arc<State>,
    segments: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    /// The scratch disk starts empty.
    #[serde(rename = "minFreeDiskMb")]
    disk_mib: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub(in crate::e2b) fn routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/v3/templates", request_build),
        Route::new(Method::GET, "/templates/{template}/files/{hash}", upload_url),
        Route::new(Method::PUT, "/templates/uploads", upload).auth(Auth::Public).parameter(TOKEN),
        Route::new(Method::POST, "/v2/templates/{template}/builds/{build}", start_build),
        Route::new(Method::GET, "/templates/{template}/builds/{build}/status", status)
            .parameter(LOGS_OFFSET)
            .parameter(LOGS_LIMIT),
        Route::new(Method::GET, "/templates/aliases/{template}", exists),
        Route::new(Method::DELETE, "/templates/{template}", remove),
        Route::proxy("/templates/tags", async || -> Answer {
            Err(unsupported("changing a template's tags"))
        }),
    ]
}

/// The layer that the routes need.
pub(in crate::e2b) fn state() -> Extension<Arc<State>> {
    let state = Arc::new(State::default());
    tokio::spawn(sweep(Arc::downgrade(&state)));
    Extension(state)
}

async fn sweep(state: Weak<State>) {
    while let Some(state) = state.upgrade() {
        spawn_blocking(move || state.uploads.remove_old());
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

impl FromRequestParts<Arc<Service>> for Scope {
    type Rejection = Problem;

    async fn from_request_parts(head: &mut Parts, service: &Arc<Service>) -> Result<Self, Problem> {
        let segments = Path::from_request_parts(head, service).await.map(|Path(all)| all);
        let caller = head.extensions.get().cloned().expect("the route is a tenant's");
        let state = head.extensions.get().cloned().expect("the router adds it");
        Ok(Self { service: service.clone(), caller, state, segments: segments.unwrap_or_default() })
    }
}

impl Scope {
    fn segment(&self, name: &str) -> &str {
        self.segments.get(name).map_or("", |it| it)
    }

    fn tenant(&self) -> &str {
        self.caller.tenant_name()
    }

    fn check_may_build(&self) -> Result<(), Problem> {
        if !self.service.settings().config.allows_builds(self.tenant()) {
            let detail =
                "this tenant may not build templates; the operator can set its allow_builds";
            return Err(Problem::new(Code::Forbidden, detail));
        }
        reject_if_draining(&self.service)
    }
}

async fn request_build(scope: Scope, JsonBody(request): JsonBody<NewBuild>) -> Answer {
    scope.check_may_build()?;
    refuse_others("", &request.others)?;
    let (name, own_tag) =
        request.name.split_once(':').map_or((&*request.name, None), |it| (it.0, Some(it.1)));
    let mut tags = Vec::from_iter(
        own_tag.into_iter().chain(request.tags.iter().flatten().map(String::as_str)),
    );
    tags.extend(tags.is_empty().then_some("default"));
    if tags.len() > MAX_TAGS {
        return Err(Problem::invalid("tags", format!("there are more than {MAX_TAGS}")));
    }
    let names: Vec<_> = tags
        .iter()
        .map(|tag| ids::snapshot_of(&format!("{name}:{tag}")))
        .collect::<Result<_, _>>()?;
    let machine = set(
        set(Machine::new(), request.cpu_count, Machine::vcpus),
        request.memory_mib,
        Machine::memory_mib,
    );
    let (machine, id) =
        (set(machine, request.disk_mib.filter(|it| *it > 0), Machine::disk_mib), ids::random()?);
    let answer = json!({"templateID": names[0], "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags});
    scope.state.builds.add(scope.tenant(), id, names, machine)?;
    with_status(StatusCode::ACCEPTED, &answer)
}

async fn upload_url(scope: Scope, headers: HeaderMap) -> Answer {
    scope.check_may_build()?;
    let upload = scope.state.uploads.announce(scope.tenant(), scope.segment("hash"))?;
    let text = |name: &str| headers.get(name).and_then(|it| it.to_str().ok());
    let has_tls =
        scope.service.settings().tls.is_some() || text("x-forwarded-proto") == Some("https");
    let (scheme, host) =
        (if has_tls { "https" } else { "http" }, text(header::HOST.as_str()).unwrap_or_default());
    let url = format!("{scheme}://{host}/templates/uploads?token={}", upload.token);
    with_status(StatusCode::CREATED, &json!({"present": upload.is_complete(), "url": url}))
}

async fn upload(
    axum::extract::State(service): Shared,
    Extension(state): Extension<Arc<State>>,
    query: Query,
    request: Request,
) -> Answer {
    let found = state.uploads.with_token(&query.get(TOKEN).unwrap_or_default());
    let (tenant, upload) =
        found.ok_or_else(|| Problem::new(Code::Unauthorized, "this URL is not valid"))?;
    let peer: Arc<Peer> = request.extensions().get().cloned().expect("the listener adds it");
    let share = peer
        .begin_request(&tenant)
        .ok_or_else(|| Problem::new(Code::Overloaded, "the tenant has too many requests"))?;
    let body = BodyReader::new(request.into_body(), service.client_timeout());
    let receive = move || {
        let _share = share;
        state.uploads.receive(&service, (&tenant, &upload), body)
    };
    let outcome = spawn_blocking(receive).await;
    peer.end_response();
    outcome?.map(|()| ().into_response())
}

async fn start_build(scope: Scope, JsonBody(definition): JsonBody<Definition>) -> Answer {
    scope.check_may_build()?;
    let build = scope.state.builds.find(scope.tenant(), scope.segment("build"))?;
    let (tenant, turn) = (scope.tenant().to_owned(), scope.state.builds.turn(scope.tenant()));
    let Scope { service, caller, state, .. } = scope;
    let plan =
        Plan::new((service.clone(), caller), build.clone(), definition, &state.uploads).await?;
    build.begin()?;
    tokio::spawn(async move {
        let _turn = turn.lock().await;
        let outcome = service.shutdown.run_until_cancelled(plan.run()).await;
        // One that waits may need an old image as its base.
        if state.builds.count_started(&tenant) == 1 {
            // A failure is in the service's log, and the next build tries again.
            let _ = remove_unused_images(service, tenant).await;
        }
        build.end(outcome.unwrap_or_else(|| Err(Problem::stopped().detail)));
    });
    Ok(StatusCode::ACCEPTED.into_response())
}

async fn status(scope: Scope, query: Query) -> Answer {
    let offset = query.parse(LOGS_OFFSET, "a whole number")?.unwrap_or(0);
    let limit = query.parse(LOGS_LIMIT, "a whole number")?.unwrap_or(usize::MAX);
    ok(&scope.state.builds.find(scope.tenant(), scope.segment("build"))?.describe(offset, limit))
}

async fn exists(scope: Scope) -> Answer {
    let name = scope.segment("template");
    template::find(&scope.service, &scope.caller, name).await?;
    ok(&json!({"templateID": name, "public": false}))
}

/// For templates and snapshots alike.
async fn remove(scope: Scope) -> Answer {
    let unknown = |_| Problem::new(Code::UnknownSnapshot, "there is no such snapshot");
    let name = ids::snapshot_of(scope.segment("template")).map_err(unknown)?;
    let (tenant, turn) = (scope.tenant().to_owned(), scope.state.builds.turn(scope.tenant()));
    let (service, caller) = (scope.service.clone(), scope.caller);
    let remove = move || {
        service.executor.remove_snapshot(caller.tenant_name(), &name)?;
        record(&service, &caller, "snapshot_end", None, Some(&name))
    };
    spawn_blocking(remove).await??;
    // A build that has the turn does this at its end.
    if let Ok(turn) = turn.try_lock_owned() {
        tokio::spawn(async move { (remove_unused_images(scope.service, tenant).await, turn).0 })
            .await??;
    }
    no_content()
}
