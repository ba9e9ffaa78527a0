//! Starting, building and draining.

use std::fs;
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn sigterm_lets_runs_finish_and_takes_no_more() {
    let mut server = serve("pools.python = 3");
    server.wait_until_ready();
    assert_eq!(server.metric("pool_waiting{image=\"python\"}"), 3.0);
    let _idle = server.connect();
    let mut running = server.submit(&[], &python("import time; time.sleep(3); print('done')"));
    server.wait_for_metric("running", 1);
    server.signal(Signal::TERM);
    running.response().unwrap().assert_prints("done\n");
    assert!(server.process.wait().unwrap().success());
    assert!(TcpStream::connect(server.address).is_err());
}

#[test]
fn a_draining_service_is_not_ready_and_a_second_signal_ends_it() {
    let mut server = serve("drain.delay_ms = 600_000\naudit.path = 'audit'");
    server.wait_until_ready();
    server.signal(Signal::TERM);
    wait_until(|| server.get("/readyz").status == 503);
    let answer = server.post(&[], &python("print(1)"));
    answer.assert_prints("1\n");
    assert_eq!(answer.header("connection"), Some("close"));

    let mut endless = server.submit(&[NDJSON], &python(SLEEP));
    endless.response().unwrap();
    server.stop();
    assert_eq!(server.records("audit").last().unwrap()["status"], "cancelled");
}

#[test]
fn a_drain_that_times_out_answers_cancelled() {
    let mut server = serve("drain.timeout_ms = 1\nexecutor.max_running = 2");
    let mut streamed = server.submit(&[NDJSON], &python(SLEEP));
    assert_eq!(streamed.response().unwrap().status, 200);
    let running_and_queued = [(); 2].map(|()| server.submit(&[], &python(SLEEP)));
    server.wait_for_metric("queued", 1);
    server.signal(Signal::TERM);
    for mut client in running_and_queued {
        assert_eq!(client.response().unwrap().json()["status"], "cancelled");
    }
    assert_eq!(std::iter::from_fn(|| streamed.event()).last().unwrap()["status"], "cancelled");
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_drain_that_times_out_answers_a_job_that_waits_for_its_packages() {
    let (deaf, mut command) = (TcpListener::bind("127.0.0.1:0").unwrap(), oncevm());
    with_pip_index(&mut command, &deaf);
    let config = "drain.timeout_ms = 1\nexecutor.allow_packages = true\npools.python = 1";
    let server = Server::start(&mut command, config);
    server.wait_until_ready();
    let mut request = python("");
    request["packages"] = json!(["oncevm-never-served"]);
    let mut client = server.submit(&[], &request);
    let _download = deaf.accept().unwrap();
    server.signal(Signal::TERM);
    client.response().unwrap().assert_problem(503, "not_ready", "stopped");
}

#[test]
fn a_pool_for_an_unknown_image_is_an_error_with_its_line() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("oncevm.toml");
    fs::write(&file, "listen = '127.0.0.1:0'\n[pools]\npyhton = 1").unwrap();
    finish(oncevm().args(["serve", "--check", "--config"]).arg(file), "")
        .assert_refused("oncevm.toml: line 3: there is no image or language named \"pyhton\"");
}

#[test]
fn a_build_that_fails_is_reported_and_hangs_nobody() {
    let empty = tempfile::tempdir().unwrap();
    let server =
        Server::start(oncevm().env("ONCEVM_HOME", empty.path()).env("PATH", empty.path()), "");
    assert_eq!(server.get("/v1/images/python").json()["digest"], json!(null));
    server.post(&[], &python("")).assert_problem(503, "image_not_ready", "being built");
    let failure = retry_while(503, || server.post(&[], &python("")));
    failure.assert_problem(500, "image_build_failed", "log");
    assert!(server.read("stderr").contains("apt-get install"));
}

/// A host with no build tools gets an image from another, and makes its own snapshot.
#[test]
#[ignore = "boots an image"]
fn an_imported_image_is_retryable_until_it_is_ready() {
    let dir = tempfile::tempdir().unwrap();
    let archive = dir.path().join("bash.tar");
    let digest = succeed(oncevm().args(["image", "export", "sh"]).arg(&archive));
    let bare = || {
        let mut command = oncevm();
        command.env("ONCEVM_HOME", dir.path().join("store")).env("PATH", dir.path());
        command
    };
    let imported = succeed(bare().args(["image", "import", "--digest", &digest]).arg(&archive));

    let server = Server::start(&mut bare(), "pools.bash = 1");
    let request = json!({"language": "shell", "code": "echo 42"});
    server.post(&[], &request).assert_problem(503, "image_not_ready", "bash");
    server.get("/readyz").assert_problem(503, "not_ready", "not warm");
    server.wait_until_ready();
    let answer = server.post(&[], &request);
    answer.assert_prints("42\n");
    assert!(imported.contains(answer.json()["image"].as_str().unwrap()));
}
