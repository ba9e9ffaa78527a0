//! oncevm's own HTTP API. Each route is declared once, here.

mod batches;
mod contexts;
mod description;
mod files;
mod images;
mod packages;
mod paths;
mod ports;
mod prepare;
mod processes;
mod runs;
mod sandboxes;
mod saved;
mod status;
mod watchers;

use axum::http::Method;
use axum::response::{IntoResponse, Response};
use oncevm_executor::unstable::{
    BatchRequest, BatchResponse, Request as JobRequest, Response as JobResponse, SandboxRequest,
};
use oncevm_executor::{ContextSpec, ImageInfo};
use serde_json::json;

use crate::download::BYTES;
use crate::http::{Auth, Content, JSON, Json, Parameter, Route, openapi};

const TRACEPARENT: Parameter =
    Parameter::header("traceparent", "The W3C trace context of the parent of the run's span");

pub(crate) fn routes() -> Vec<Route> {
    let groups = [
        run_routes(),
        sandbox_routes(),
        saved_routes(),
        context_routes(),
        file_routes(),
        path_routes(),
        process_routes(),
        status_routes(),
        crate::sandbox_fusion::routes(),
    ];
    groups.into_iter().flatten().collect()
}

fn run_routes() -> Vec<Route> {
    let example =
        json!({"language": "python", "code": "def handler(n): return n * 2", "inputs": 21});
    vec![
        Route::new(Method::POST, "/v1/runs", runs::create)
            .doc("run", "Run code in a fresh microVM. The status is 200 even if the code fails")
            .parameter(TRACEPARENT)
            .response(Content::of::<JobResponse>(JSON))
            .response(Content::of::<runs::Event>(runs::NDJSON))
            .json_request::<JobRequest>(example),
        Route::new(Method::POST, "/v1/batches", batches::create)
            .doc("runBatch", "Compile once, run each case in a fresh microVM, and judge it")
            .parameter(TRACEPARENT)
            .response(Content::of::<BatchResponse>(JSON))
            .response(Content::of::<batches::BatchEvent>(runs::NDJSON))
            .json_request::<BatchRequest>(json!({
                "language": "python",
                "code": "print(int(input()) * 2)",
                "cases": [{"stdin": "21", "expected_stdout": "42"}],
            })),
        Route::new(Method::GET, "/v1/images", images::list)
            .doc("listImages", "List the tenant's images"),
        Route::new(Method::GET, "/v1/images/{name}", images::describe)
            .doc("getImage", "Describe an image by name, alias or digest"),
        Route::new(Method::POST, "/v1/prepare", prepare::prepare)
            .doc("prepare", "Build an image and install packages, so that no later run waits")
            .response(Content::of::<ImageInfo>(JSON))
            .response(Content::of::<prepare::PrepareEvent>(runs::NDJSON))
            .json_request::<prepare::PrepareRequest>(json!({"language": "python"})),
        Route::new(Method::GET, "/v1/usage", status::usage)
            .doc("getUsage", "What the tenant has used since this executor started"),
    ]
}

fn sandbox_routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/v1/sandboxes", sandboxes::create)
            .doc("createSandbox", "Start a sandbox")
            .json_request::<SandboxRequest>(json!({"language": "python"})),
        Route::new(Method::GET, "/v1/sandboxes", sandboxes::list).doc(
            "listSandboxes",
            "List the tenant's sandboxes on this executor, and its paused ones",
        ),
        Route::new(Method::GET, "/v1/sandboxes/{id}", sandboxes::describe)
            .doc("getSandbox", "Describe a sandbox"),
        Route::new(Method::PATCH, "/v1/sandboxes/{id}", sandboxes::update)
            .doc("updateSandbox", "Change a sandbox's deadlines, or narrow its grants")
            .json_request::<sandboxes::UpdateRequest>(json!({"lifetime_ms": 600_000})),
        // Deleting an unresponsive sandbox is how a tenant ends the requests that wait for it.
        Route::new(Method::DELETE, "/v1/sandboxes/{id}", sandboxes::destroy)
            .doc("deleteSandbox", "Destroy a sandbox, even a paused one")
            .bypass_limits(),
        Route::new(Method::GET, "/v1/sandboxes/{id}/usage", sandboxes::usage)
            .doc("getSandboxUsage", "What a sandbox uses of its processors, memory and disk"),
        Route::new(Method::POST, "/v1/sandboxes/{id}/runs", runs::create_in_sandbox)
            .doc("runInSandbox", "Run a command or code in a sandbox")
            .parameter(TRACEPARENT)
            .response(Content::of::<JobResponse>(JSON))
            .response(Content::of::<runs::Event>(runs::NDJSON))
            .json_request::<JobRequest>(json!({"args": ["ls"]})),
        Route::new(Method::POST, "/v1/sandboxes/{id}/forks", sandboxes::fork)
            .doc("forkSandbox", "Start copies of a sandbox")
            .json_request::<sandboxes::ForkRequest>(json!({"count": 2})),
        Route::new(Method::POST, "/v1/sandboxes/{id}/packages", packages::install)
            .doc("installPackages", "Add packages to a running sandbox")
            .json_request::<packages::InstallRequest>(json!({"packages": ["six"]})),
        Route::proxy("/v1/sandboxes/{id}/ports/{port}/{*path}", ports::forward)
            .doc("Port", "Proxy a request to a server in the sandbox. The path may have slashes"),
    ]
}

fn saved_routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/v1/sandboxes/{id}/pause", saved::pause)
            .doc("pauseSandbox", "Save a sandbox on the disk, and end its VM")
            .json_request::<saved::PauseRequest>(json!({"keep_memory": true})),
        Route::new(Method::POST, "/v1/sandboxes/{id}/resume", saved::resume)
            .doc("resumeSandbox", "Bring a paused sandbox back, under the same id")
            .json_request::<saved::ResumeRequest>(json!({"lifetime_ms": 600_000})),
        Route::new(Method::POST, "/v1/sandboxes/{id}/snapshots", saved::save_snapshot)
            .doc("saveSnapshot", "Save a sandbox under a name, and let it run on")
            .json_request::<saved::SnapshotRequest>(json!({"name": "installed"})),
        Route::new(Method::GET, "/v1/snapshots", saved::list_snapshots)
            .doc("listSnapshots", "List the tenant's snapshots"),
        Route::new(Method::GET, "/v1/snapshots/{name}", saved::describe_snapshot)
            .doc("getSnapshot", "Describe a snapshot"),
        Route::new(Method::DELETE, "/v1/snapshots/{name}", saved::remove_snapshot)
            .doc("deleteSnapshot", "Remove a snapshot. Its sandboxes go on"),
    ]
}

fn context_routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/v1/sandboxes/{id}/contexts", contexts::create)
            .doc("createContext", "Add an interpreter for cells")
            .json_request::<ContextSpec>(json!({"language": "bash"})),
        Route::new(Method::GET, "/v1/sandboxes/{id}/contexts", contexts::list)
            .doc("listContexts", "List the interpreters"),
        Route::new(
            Method::POST,
            "/v1/sandboxes/{id}/contexts/{context}/restart",
            contexts::restart,
        )
        .doc("restartContext", "Kill an interpreter. Its next cell starts a new one"),
        Route::new(Method::DELETE, "/v1/sandboxes/{id}/contexts/{context}", contexts::remove)
            .doc("removeContext", "Kill an interpreter, and forget it"),
    ]
}

fn path_routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/v1/sandboxes/{id}/details", paths::details)
            .doc("getDetails", "Describe a path, or all that is below it")
            .parameter(files::DIRECTORY)
            .parameter(paths::DEPTH)
            .parameter(files::USER),
        Route::new(Method::POST, "/v1/sandboxes/{id}/directory", paths::create_directory)
            .doc("createDirectory", "Make a directory and its parents")
            .parameter(files::FILE)
            .parameter(files::USER),
        Route::new(Method::POST, "/v1/sandboxes/{id}/move", paths::rename)
            .doc("move", "Rename a file or a directory")
            .parameter(files::USER)
            .json_request::<paths::MoveRequest>(json!({"from": "a.txt", "to": "b.txt"})),
        Route::new(Method::PATCH, "/v1/sandboxes/{id}/attributes", paths::set_attributes)
            .doc("setAttributes", "Set extended attributes")
            .parameter(files::FILE)
            .parameter(files::USER)
            .json_request::<paths::AttributesRequest>(json!({"attributes": {"author": "me"}})),
        Route::new(Method::POST, "/v1/sandboxes/{id}/watchers", watchers::create)
            .doc("watch", "Start to collect the changes in a directory")
            .parameter(files::USER)
            .json_request::<watchers::WatchRequest>(json!({"path": "/workspace"})),
        Route::new(Method::POST, "/v1/sandboxes/{id}/watchers/{watcher}/events", watchers::take)
            .doc("takeEvents", "Take the changes that a watcher has collected")
            .json_request::<watchers::EventsRequest>(json!({"wait_ms": 1000})),
        Route::new(Method::DELETE, "/v1/sandboxes/{id}/watchers/{watcher}", watchers::remove)
            .doc("unwatch", "Stop a watcher"),
    ]
}

fn file_routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/v1/sandboxes/{id}/file", files::read)
            .doc("readFile", "Read a file")
            .parameter(files::FILE)
            .parameter(files::USER)
            .response(Content::binary(BYTES)),
        Route::new(Method::PUT, "/v1/sandboxes/{id}/file", files::write)
            .doc("writeFile", "Write a file atomically")
            .parameter(files::FILE)
            .parameter(files::USER)
            .parameter(files::MODE)
            .request(Content::binary(BYTES)),
        Route::new(Method::PATCH, "/v1/sandboxes/{id}/file", files::edit)
            .doc("editFile", "Replace text in a file, keeping its line ends, encoding and mode")
            .parameter(files::FILE)
            .parameter(files::USER)
            .json_request::<files::EditRequest>(json!({"old": "n = 1", "new": "n = 2"})),
        Route::new(Method::GET, "/v1/sandboxes/{id}/lines", files::read_lines)
            .doc("readLines", "Read a range of a text file's lines")
            .parameter(files::FILE)
            .parameter(files::USER)
            .parameter(files::FIRST_LINE)
            .parameter(files::LINE_COUNT),
        Route::new(Method::DELETE, "/v1/sandboxes/{id}/file", files::remove)
            .doc("removeFile", "Remove a file or a directory")
            .parameter(files::FILE)
            .parameter(files::USER),
        Route::new(Method::GET, "/v1/sandboxes/{id}/entries", files::list)
            .doc("listFolder", "List a directory")
            .parameter(files::DIRECTORY)
            .parameter(files::USER),
        Route::new(Method::GET, "/v1/sandboxes/{id}/archive", files::read_tar)
            .doc("readTree", "Download a directory as a tar file")
            .parameter(files::DIRECTORY)
            .parameter(files::USER)
            .response(Content::binary(files::TAR)),
        Route::new(Method::PUT, "/v1/sandboxes/{id}/archive", files::write_tar)
            .doc("writeTree", "Unpack a tar file. If that fails, nothing is changed")
            .parameter(files::DIRECTORY)
            .parameter(files::USER)
            .parameter(files::BASELINE)
            .request(Content::binary(files::TAR)),
        Route::new(Method::GET, "/v1/sandboxes/{id}/changes", files::diff)
            .doc("diff", "List the changes since the baseline"),
        Route::new(Method::DELETE, "/v1/sandboxes/{id}/changes", files::reset_diff)
            .doc("resetDiff", "Make the current files the baseline"),
        Route::new(Method::GET, "/v1/sandboxes/{id}/patch", files::patch)
            .doc("patch", "The changes since the baseline for git apply, without ignored files")
            .parameter(files::DIRECTORY)
            .response(Content::binary(files::PATCH)),
    ]
}

fn process_routes() -> Vec<Route> {
    vec![
        Route::new(Method::POST, "/v1/sandboxes/{id}/processes", processes::spawn)
            .doc("spawn", "Start a command in the background")
            .parameter(processes::TERMINAL)
            .json_request::<JobRequest>(json!({"args": ["sleep", "60"]})),
        Route::new(Method::GET, "/v1/sandboxes/{id}/processes", processes::list)
            .doc("listProcesses", "List the background processes"),
        Route::new(Method::DELETE, "/v1/sandboxes/{id}/processes/{process}", processes::remove)
            .doc("removeProcess", "Kill a process and discard its output"),
        Route::new(Method::POST, "/v1/sandboxes/{id}/processes/{process}/output", processes::read)
            .doc("readProcess", "Read its output, from an offset or from where the last read ended")
            .json_request::<processes::OutputRequest>(json!({"wait_ms": 1000})),
        Route::new(Method::POST, "/v1/sandboxes/{id}/processes/{process}/input", processes::write)
            .doc("writeProcess", "Write to its standard input")
            .parameter(processes::CLOSE)
            .request(Content::binary(BYTES)),
        Route::new(Method::POST, "/v1/sandboxes/{id}/processes/{process}/signal", processes::kill)
            .doc("signalProcess", "Signal its process group")
            .json_request::<processes::SignalRequest>(json!({"signal": 15})),
        Route::new(
            Method::POST,
            "/v1/sandboxes/{id}/processes/{process}/resize",
            processes::resize,
        )
        .doc("resizeTerminal", "Set the size of its terminal")
        .json_request::<processes::ResizeRequest>(json!({"columns": 80, "rows": 24})),
    ]
}

fn status_routes() -> Vec<Route> {
    vec![
        Route::new(Method::GET, "/healthz", status::health)
            .doc("health", "Whether the service responds")
            .auth(Auth::Probe),
        Route::new(Method::GET, "/readyz", status::readiness)
            .doc(
                "readiness",
                "Whether pools are warm, the audit log is writable and no drain has begun",
            )
            .auth(Auth::Probe),
        Route::new(Method::GET, "/metrics", status::metrics)
            .doc("metrics", "Prometheus metrics")
            .auth(Auth::Metrics)
            .response(Content::of::<String>(status::OPENMETRICS)),
        Route::new(Method::GET, "/openapi.json", document)
            .doc("openapi", "This document")
            .auth(Auth::Public)
            .response(Content::new(JSON, |_| json!({"type": "object"}))),
    ]
}

async fn document() -> Response {
    let operations = routes().into_iter().map(|route| route.operation);
    Json::new(&openapi::document(operations)).into_response()
}
