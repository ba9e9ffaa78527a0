//! Batches over HTTP: their events and records, and clients that leave.

use oncevm_test_support::processes;
use serde_json::{Value, json};

use crate::support::*;

const BATCHES: &str = "POST /v1/batches";

fn doubling(count: u64) -> Value {
    let case = |n: u64| json!({"stdin": n.to_string(), "expected_stdout": (2 * n).to_string()});
    let mut request = python("print(2 * int(input()))");
    request["cases"] = (0..count).map(case).collect();
    request
}

/// Returns once the stream has begun.
fn stream(server: &Server, request: &Value) -> Client {
    let mut client = server.connect();
    client.send(BATCHES, &[JSON, NDJSON], request.to_string().as_bytes()).unwrap();
    assert_eq!(client.response().unwrap().status, 200);
    assert_eq!(client.event().unwrap()["event"], "start");
    client
}

fn private_kib(server: &Server) -> u64 {
    let text = processes::status(server.process.id(), "RssAnon").unwrap();
    text.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_batch_is_one_request_with_one_pair_of_records() {
    let (section, token) = tenant("acme");
    let server =
        serve(&format!("audit.path = 'audit'\n{section}runs_per_second = 0.001\nburst = 1"));
    let mut request = doubling(3);
    request["cases"][1] =
        json!({"name": "odd", "stdin": "1", "expected_stdout": "secret", "args": ["x"]});
    let ask = |request: &Value| server.ask(BATCHES, &[JSON, &token], request.to_string());
    ask(&doubling(0)).assert_problem(400, "invalid_request", "cases: give at least one");
    let response = ask(&request).json();
    let cases = response["cases"].as_array().unwrap().iter();
    let cases = Value::from_iter(cases.map(|it| json!([it["name"], it["verdict"], it["stdout"]])));
    assert_eq!(
        cases,
        json!([
            [null, "accepted", "0\n"],
            ["odd", "wrong_answer", "2\n"],
            [null, "accepted", "4\n"]
        ])
    );
    assert_eq!(
        json!([response["passed"], response["total"], response["compile"]]),
        json!([2, 3, null])
    );
    ask(&request).assert_problem(429, "rate_limited", "");

    let [start, end] = &server.records("audit")[..] else { panic!("{}", server.read("audit")) };
    assert_eq!(
        json!([start["id"], start["cases"], start["case_args"]]),
        json!([response["id"], 3, [[], ["x"], []]])
    );
    assert_eq!(
        json!([end["status"], end["passed"], end["usage"]]),
        json!(["ok", 2, response["usage"]])
    );
    assert!(!server.read("audit").contains("secret"));
    assert_eq!(server.ask("GET /v1/usage", &[&token], "").json()["runs"], 3);
}

#[test]
fn a_client_that_leaves_ends_its_batch_and_leaves_nothing() {
    let server = serve("audit.path = 'audit'\npools.python = 0");
    let mut request = doubling(1000);
    request["code"] = json!("import time; n = int(input()); time.sleep(n and 1000); print(0)");
    server.post(&[], &python("")).assert_prints("");
    let launchers = || processes::children(server.process.id()).len();
    let before = launchers();
    let mut client = stream(&server, &request);
    let first = client.event().unwrap();
    assert_eq!(
        json!([first["event"], first["index"], first["verdict"]]),
        json!(["case", 0, "accepted"])
    );
    assert_eq!(launchers(), before + 1);
    drop(client);

    wait_until(|| server.records("audit").len() == 4);
    assert_eq!(server.records("audit")[3]["status"], "cancelled");
    wait_until(|| launchers() == before);
    assert_eq!([server.metric("running"), server.metric("queued")], [0.0; 2]);
}

#[test]
fn ten_thousand_cases_stream_in_flat_memory() {
    let server = serve("");
    let mut request = doubling(10_000);
    // Were the results kept, these would take 40 MB.
    request["code"] = json!("print(2 * int(input()), ' ' * 4000)");
    let (mut client, mut sizes) = (stream(&server, &request), Vec::new());
    for _ in 0..10 {
        for _ in 0..1000 {
            assert_eq!(client.event().unwrap()["verdict"], "accepted");
        }
        sizes.push(private_kib(&server));
    }
    let last = client.event().unwrap();
    assert_eq!(
        json!([last["event"], last["passed"], last["cases"]]),
        json!(["response", 10_000, []])
    );
    println!("KiB after each thousand: {sizes:?}");
    assert!(sizes.iter().all(|kib| *kib < sizes[0] + 2048), "{sizes:?}");
}
