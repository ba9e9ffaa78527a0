//! `POST /v1/prepare`.

use std::net::TcpListener;

use oncevm_test_support::registry::with_registries;
use serde_json::{Value, json};

use crate::support::*;

const PREPARE: &str = "POST /v1/prepare";

fn streamed(server: &Server, request: &Value) -> Client {
    let mut client = server.connect();
    client.send(PREPARE, &[JSON, NDJSON], request.to_string().as_bytes()).unwrap();
    assert_eq!(client.response().unwrap().status, 200);
    client
}

#[test]
fn what_is_ready_is_described_and_what_cannot_be_had_is_refused() {
    let server = serve("");
    let ask = |request: Value| server.ask(PREPARE, &[JSON], request.to_string());
    assert_eq!(ask(json!({"language": "py"})).json(), server.get("/v1/images/python").json());
    ask(json!({"image": "cobol"})).assert_problem(404, "unknown_image", "cobol");
    ask(json!({})).assert_problem(400, "invalid_request", "language");
    let mut client = server.connect();
    let request = json!({"language": "python", "packages": ["words"]}).to_string();
    client.send(PREPARE, &[JSON, NDJSON], request.as_bytes()).unwrap();
    client.response().unwrap().assert_problem(400, "invalid_request", "packages are off");
}

#[test]
fn a_client_hears_each_step_and_one_that_leaves_stops_only_its_waiting() {
    let (silent, mut command) = (TcpListener::bind("127.0.0.1:0").unwrap(), oncevm());
    with_pip_index(&mut command, &silent);
    let server = Server::start(&mut command, "executor.allow_packages = true");
    let request = json!({"language": "python", "packages": ["oncevm-never-served"]});
    let mut first = streamed(&server, &request);
    while first.event().unwrap()["step"] != "Downloading packages" {}
    let _download = silent.accept().unwrap();
    drop(first);
    let waiting = streamed(&server, &request).event().unwrap();
    assert_eq!(waiting["step"], "Waiting for another build of these packages");
}

#[test]
#[ignore = "installs packages, and boots with them"]
fn a_run_finds_prepared_packages_ready() {
    with_registries(|_| {
        let dir = tempfile::tempdir().unwrap();
        let archive = dir.path().join("python.tar");
        succeed(oncevm().args(["image", "export", "python"]).arg(&archive));
        let command = || {
            let mut command = oncevm();
            command.env("ONCEVM_HOME", dir.path().join("store"));
            command
        };
        succeed(command().args(["image", "import"]).arg(&archive));
        let server = Server::start(&mut command(), "executor.allow_packages = true");
        let mut request = json!({"language": "python", "packages": ["words"]});
        let mut client = streamed(&server, &request);
        let events = Vec::from_iter(std::iter::from_fn(|| client.event()));
        assert!(
            events
                .iter()
                .any(|it| it["step"] == "Booting python with its packages to make its snapshot")
        );
        assert_eq!(events.last().unwrap()["ready"], true, "{events:?}");

        let steps = server.read("stderr");
        request["code"] = "import words; print('found')".into();
        server.post(&[], &request).assert_prints("found\n");
        assert_eq!(server.read("stderr"), steps);
        let prepared = finish(command().args(["prepare", "python", "-p", "words"]), "");
        assert!(
            prepared.stdout.starts_with("python blake3:") && !prepared.stderr.contains("..."),
            "{prepared:?}"
        );
    });
}
