use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "starts processes, and saves a VM"]
fn a_sandbox_takes_files_commands_processes_and_forks_and_all_is_audited() {
    let server = serve("audit.path = 'audit'\nexecutor.name = 'first'");
    let files = json!([{"path": "given", "text": "a"}]);
    let sandbox = Remote::start(&server, &[], json!({"language": "sh", "files": files}));
    assert!(sandbox.path.starts_with("/v1/sandboxes/first."));
    sandbox.json("PUT", "/file?path=my%20tool&mode=755", json!("#!/bin/sh\ncat given"));
    assert_eq!(sandbox.stdout_of("./my*; rm given"), "a");
    let entries = sandbox.json("GET", "/entries", json!(null));
    assert_eq!(entries["entries"][0]["path"], "/workspace/my tool");
    let changes = sandbox.json("GET", "/changes", json!(null))["changes"].take();
    assert_eq!([&changes[0]["change"], &changes[1]["change"]], ["deleted", "added"]);

    let cat = sandbox.json("POST", "/processes", json!({"args": ["cat"]}))["id"].take();
    let copies = sandbox.json("POST", "/forks", json!({"count": 2}));
    let copy = sandbox.other(&copies["sandboxes"][1]);
    copy.json("POST", &format!("/processes/{cat}/input?close=true"), json!("☕"));
    let mut heard = String::new();
    eventually(|| {
        let output =
            copy.json("POST", &format!("/processes/{cat}/output"), json!({"wait_ms": 1000}));
        heard += output["stdout"].as_str().unwrap();
        output["exit_code"].as_i64()
    });
    assert_eq!((heard.as_str(), server.metric("sandboxes")), ("☕", 3.0));

    let with_packages = json!({"args": ["ls"], "packages": ["a"]});
    for (method, route, body, status, code, detail) in [
        ("GET", "/file?path=missing", json!(null), 404, "not_found", "No such file"),
        ("GET", "/file?path=/dev/zero", json!(null), 409, "guest_refused", "device"),
        ("GET", "/file", json!(null), 400, "invalid_request", "?path="),
        ("GET", "/file?paht=a", json!(null), 400, "invalid_request", "paht"),
        ("DELETE", "/file?path=..", json!(null), 400, "invalid_request", "name"),
        ("PUT", "/archive", json!("x".repeat(600)), 400, "invalid_request", "tar file"),
        ("POST", "/runs", with_packages, 400, "invalid_request", "as it starts"),
        ("POST", "/processes", json!({"code": ""}), 400, "invalid_request", "only args"),
        ("POST", "/processes/0/output", json!(null), 404, "not_found", "no such process"),
        ("POST", "/forks", json!({"count": 0}), 400, "invalid_request", "count"),
    ] {
        sandbox.ask(method, route, &body).assert_problem(status, code, detail);
    }
    sandbox.json("DELETE", "", json!(null));
    sandbox.get("").assert_problem(410, "sandbox_ended", "destroyed");
    assert_eq!(copy.stdout_of("ls"), "my tool\n");

    let records = server.records("audit");
    let events: Vec<_> = records.iter().map(|it| it["event"].as_str().unwrap()).collect();
    let expected =
        "sandbox_start start end spawn sandbox_start sandbox_start sandbox_end start end";
    assert_eq!(events.join(" "), expected);
    assert_eq!([&records[1]["sandbox"], &records[4]["parent"]], [&records[0]["id"]; 2]);
}

#[test]
#[ignore = "starts processes"]
fn sandboxes_and_packages_are_private_to_their_tenant() {
    let [(owner, own_token), (other, other_token)] = ["owner", "other"].map(tenant);
    let server = serve(&format!("{owner}max_sandboxes = 1\nallow_packages = true\n{other}"));
    let [own, foreign] = [[own_token.as_str()], [other_token.as_str()]];
    let sandbox = Remote::start(&server, &own, json!({"image": "bash"}));
    let stranger = Remote { server: &server, headers: &foreign, path: sandbox.path.clone() };
    for (method, route) in [("GET", ""), ("DELETE", ""), ("POST", "/forks"), ("GET", "/changes")] {
        stranger.ask(method, route, &json!(null)).assert_problem(404, "unknown_sandbox", "");
    }
    let listed = |headers: &[&str]| server.ask("GET /v1/sandboxes", headers, "").json();
    assert_eq!([own, foreign].map(|it| listed(&it)["sandboxes"].as_array().unwrap().len()), [1, 0]);
    let second = server.ask("POST /v1/sandboxes", &[JSON, own[0]], r#"{"image": "bash"}"#);
    second.assert_problem(429, "overloaded", "limit on sandboxes");

    let request = json!({"language": "python", "code": "", "packages": ["--index-url=x"]});
    let answer = |headers: &[&str]| retry_while(503, || server.post(headers, &request));
    answer(&foreign).assert_problem(400, "invalid_request", "packages are off");
    answer(&own).assert_problem(400, "invalid_request", "--index-url");

    let idle = Remote::start(&server, &foreign, json!({"image": "bash", "idle_ms": 1}));
    retry_while(200, || idle.get("")).assert_problem(410, "sandbox_ended", "idle");
}

#[test]
fn a_fork_count_over_the_limit_is_invalid_and_one_over_the_burst_is_allowed() {
    let (section, token) = tenant("acme");
    let server = serve(&format!("{section}max_sandboxes = 3\nruns_per_second = 0.0001\nburst = 2"));
    let headers = [token.as_str()];
    let sandbox = Remote::start(&server, &headers, json!({"language": "python"}));
    let fork = |count: u32| sandbox.ask("POST", "/forks", &json!({"count": count}));
    fork(3).assert_problem(400, "invalid_request", "the limit is 3");
    assert_eq!(fork(2).json()["sandboxes"].as_array().unwrap().len(), 2);
    fork(1).assert_problem(429, "overloaded", "limit on sandboxes");
    server.post(&headers, &python("")).assert_problem(429, "rate_limited", "");
}

#[test]
fn a_client_that_disconnects_cancels_its_queued_sandbox_and_its_run_is_recorded() {
    let server = serve("executor.max_running = 1\naudit.path = 'audit'");
    let running = server.submit(&[], &python(SLEEP));
    wait_until(|| server.read("audit").ends_with('\n'));
    let mut creating = server.connect();
    creating.send("POST /v1/sandboxes", &[JSON], br#"{"language": "python"}"#).unwrap();
    server.wait_for_metric("queued", 1);
    drop(creating);
    server.wait_for_metric("queued", 0);
    drop(running);
    server.wait_for_metric("requests", 0);
    let [start, end] = &server.records("audit")[..] else { panic!("{}", server.read("audit")) };
    assert_eq!([&start["event"], &end["status"]], ["start", "cancelled"]);
    assert!(end["usage"]["restore_ms"].is_number(), "{end}");
    server.wait_for_metric("sandboxes", 0);
}
