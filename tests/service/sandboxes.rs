use serde_json::{Value, json};

use crate::support::*;

/// A client of one sandbox.
pub(crate) struct Remote<'a> {
    pub(crate) server: &'a Server,
    pub(crate) headers: &'a [&'a str],
    pub(crate) path: String,
}

impl<'a> Remote<'a> {
    pub(crate) fn start(server: &'a Server, headers: &'a [&'a str], request: Value) -> Self {
        let all = Self { server, headers, path: "/v1/sandboxes".into() };
        let answer =
            eventually(|| Some(all.ask("POST", "", &request)).filter(|it| it.status != 503));
        assert_eq!(answer.status, 200, "{answer:?}");
        all.other(&answer.json())
    }

    fn other(&self, sandbox: &Value) -> Self {
        Self { path: format!("/v1/sandboxes/{}", sandbox["id"].as_str().unwrap()), ..*self }
    }

    /// A string is sent as it is, and null as no body.
    pub(crate) fn ask(&self, method: &str, route: &str, body: &Value) -> Response {
        let text = if body.is_null() {
            String::new()
        } else {
            body.as_str().map_or(body.to_string(), String::from)
        };
        let (route, headers) =
            (format!("{method} {}{route}", self.path), [&[JSON], self.headers].concat());
        self.server.connect().ask(&route, &headers, text.as_bytes()).unwrap()
    }

    #[track_caller]
    pub(crate) fn json(&self, method: &str, route: &str, body: Value) -> Value {
        let answer = self.ask(method, route, &body);
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.json()
    }

    #[track_caller]
    pub(crate) fn stdout_of(&self, script: &str) -> Value {
        let request = json!({"args": ["sh", "-ec", script], "limits": {"wall_ms": 600_000}});
        self.json("POST", "/runs", request)["stdout"].take()
    }
}

#[test]
#[ignore = "starts processes, and saves a VM"]
fn a_sandbox_takes_files_commands_processes_and_forks_and_all_is_audited() {
    let server = serve("audit.path = 'audit'\nexecutor.name = 'first'");
    let files = json!([{"path": "given", "text": "a"}]);
    let sandbox = Remote::start(&server, &[], json!({"language": "sh", "files": files}));
    assert!(sandbox.path.starts_with("/v1/sandboxes/first."));
    sandbox.json("PUT", "/file?path=my%20tool&mode=755", json!("#!/bin/sh\ncat given"));
    assert_eq!(sandbox.stdout_of("./my*; rm given"), "a");
    assert_eq!(
        sandbox.json("GET", "/entries", json!(null))["entries"][0]["path"],
        "/workspace/my tool"
    );
    let changes = sandbox.json("GET", "/changes", json!(null));
    assert_eq!(
        [&changes["changes"][0]["change"], &changes["changes"][1]["change"]],
        ["deleted", "added"]
    );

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

    for (method, route, body, status, code, detail) in [
        ("GET", "/file?path=missing", json!(null), 404, "not_found", "No such file"),
        ("GET", "/file?path=/dev/zero", json!(null), 409, "guest_refused", "device"),
        ("GET", "/file", json!(null), 400, "invalid_request", "?path="),
        ("GET", "/file?paht=a", json!(null), 400, "invalid_request", "paht"),
        ("DELETE", "/file?path=..", json!(null), 400, "invalid_request", "name"),
        ("PUT", "/archive", json!("x".repeat(600)), 400, "invalid_request", "tar file"),
        (
            "POST",
            "/runs",
            json!({"args": ["ls"], "packages": ["a"]}),
            400,
            "invalid_request",
            "as it starts",
        ),
        ("POST", "/processes", json!({"code": ""}), 400, "invalid_request", "only args"),
        ("POST", "/processes/0/output", json!(null), 404, "not_found", "no such process"),
        ("POST", "/forks", json!({"count": 0}), 400, "invalid_request", "count"),
    ] {
        sandbox.ask(method, route, &body).assert_problem(status, code, detail);
    }
    sandbox.json("DELETE", "", json!(null));
    sandbox.ask("GET", "", &json!(null)).assert_problem(410, "sandbox_ended", "destroyed");
    assert_eq!(copy.stdout_of("ls"), "my tool\n");

    let records = server.records("audit");
    let events: Vec<_> = records.iter().map(|it| it["event"].as_str().unwrap()).collect();
    assert_eq!(
        events.join(" "),
        "sandbox_start start end spawn sandbox_start sandbox_start sandbox_end start end"
    );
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
    let listed =
        |headers: &[&str]| server.connect().ask("GET /v1/sandboxes", headers, b"").unwrap().json();
    assert_eq!([own, foreign].map(|it| listed(&it)["sandboxes"].as_array().unwrap().len()), [1, 0]);
    let request = json!({"image": "bash"}).to_string();
    let second = server.connect().ask("POST /v1/sandboxes", &[JSON, own[0]], request.as_bytes());
    second.unwrap().assert_problem(429, "overloaded", "limit on sandboxes");

    let request = json!({"language": "python", "code": "", "packages": ["--index-url=x"]});
    let answer = |headers: &[&str]| {
        eventually(|| Some(server.post(headers, &request)).filter(|it| it.status != 503))
    };
    answer(&foreign).assert_problem(400, "invalid_request", "packages are off");
    answer(&own).assert_problem(400, "invalid_request", "--index-url");

    let idle = Remote::start(&server, &foreign, json!({"image": "bash", "idle_ms": 1}));
    let ended =
        eventually(|| Some(idle.ask("GET", "", &json!(null))).filter(|it| it.status != 200));
    ended.assert_problem(410, "sandbox_ended", "idle");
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
    eventually(|| server.read("audit").ends_with('\n').then_some(()));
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
