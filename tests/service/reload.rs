//! SIGHUP.

use std::fs;
use std::process::Command;

use oncevm_test_support::mock::{Mock, reply};
use oncevm_test_support::tiny;
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const SHARED: &str = "executor.share_snapshots = true\n";

/// Replaces the configuration, and returns what the service logs until it has followed or refused it.
fn reload(server: &Server, config: &str) -> String {
    let before = server.read("stderr").len();
    fs::write(server.dir.path().join("oncevm.toml"), config).unwrap();
    server.signal(Signal::HUP);
    eventually(|| {
        let logged = server.read("stderr").split_off(before);
        (logged.contains("up to date\n") || logged.contains("cannot reload")).then_some(logged)
    })
}

#[test]
fn tenants_tokens_ceilings_and_pools_change_under_a_run_and_a_sandbox() {
    let [(old, as_old), (rotated, as_rotated), (new, as_new)] = ["a", "a", "b"].map(tenant);
    let server = Server::start_exactly(&mut oncevm(), &format!("{SHARED}pools.python = 1\n{old}"));
    server.wait_until_ready();
    let (before, after) = ([&*as_old], [&*as_rotated]);
    let sandbox = Remote::start(&server, &before, json!({"language": "python"}));
    let wait = "import os, time\nprint('on')\nwhile not os.path.exists('go'): time.sleep(0.2)";
    let mut running = server.connect();
    let (route, request) = (format!("POST {}/runs", sandbox.path), python(wait).to_string());
    running.send(&route, &[JSON, NDJSON, &as_old], request.as_bytes()).unwrap();
    assert_eq!(running.response().unwrap().status, 200);

    let config = format!(
        "{SHARED}pools.python = 3\nhttp.buffer_mib = 9\n{rotated}\n{new}ceilings.code_bytes = 3"
    );
    let logged = reload(&server, &config);
    assert!(logged.contains("http.buffer_mib takes effect at the next restart"), "{logged}");
    assert_eq!(server.metric("pool_size{image=\"python\"}"), 3.0);
    server.post(&before, &python("1")).assert_problem(401, "unauthorized", "not valid");
    assert_eq!(server.post(&[&as_new], &python("1")).json()["status"], "ok");
    server.post(&[&as_new], &python("print(1)")).assert_problem(400, "invalid_request", "code");

    let fork = format!("POST {}/forks", sandbox.path);
    Remote { headers: &after, ..sandbox }.json("PUT", "/file?path=go", json!(""));
    assert_eq!(std::iter::from_fn(|| running.event()).last().unwrap()["status"], "ok");
    reload(&server, &format!("{SHARED}{rotated}"));
    assert_eq!(server.metric("pool_size{image=\"python\"}"), 2.0);
    server.post(&[&as_new], &python("1")).assert_problem(401, "unauthorized", "not valid");
    reload(&server, &format!("{SHARED}{rotated}images = ['bash']"));
    server.ask(&fork, &[JSON, &as_rotated], "{}").assert_problem(404, "unknown_image", "python");
}

#[test]
fn a_bad_file_leaves_the_old_settings_and_says_why() {
    let [(old, as_old), (new, as_new)] = ["a", "b"].map(tenant);
    let server = Server::start(&mut oncevm(), &old);
    for (config, cause) in [
        (format!("{new}\nmax_runing = 1"), "line 4: unknown field `max_runing`"),
        (format!("pools.pyhton = 1\n{new}"), "line 1: there is no image or language"),
        (format!("{new}grants = ['none']"), "no grant is named"),
        (format!("request_log.path = 'no/such'\n{new}"), "cannot open the request log"),
        (format!("tls = {{ certificate = 'absent', key = 'absent' }}\n{new}"), "absent"),
        (String::new(), "only a restart turns tokens on or off"),
    ] {
        let logged = reload(&server, &config);
        assert!(
            logged.contains("old settings stay in force") && logged.contains(cause),
            "{logged}"
        );
        let status = |header: &String| server.ask("GET /v1/usage", &[header], "").status;
        assert_eq!([&as_old, &as_new].map(status), [200, 401]);
    }
}

#[test]
fn a_running_sandbox_gets_a_grants_new_secret_and_loses_a_grant_that_is_taken_away() {
    let mock = Mock::start(|_, stream| reply(stream, "200 OK", "42"));
    let (dir, (section, header)) = (tempfile::tempdir().unwrap(), tenant("a"));
    let secret = dir.path().join("secret");
    let config = |grants: &str| {
        format!(
            "{SHARED}[grants.answer]\nwebhook = 'http://{}/'\nheaders = [{{ name = 'Key', file = {secret:?} }}]\n\
             {section}grants = [{grants}]",
            mock.address
        )
    };
    fs::write(&secret, "first-secret").unwrap();
    let (server, headers) = (Server::start_exactly(&mut oncevm(), &config("'answer'")), [&*header]);
    let sandbox =
        Remote::start(&server, &headers, json!({"language": "python", "grants": ["answer"]}));
    let call = || {
        sandbox.json(
            "POST",
            "/runs",
            json!({"code": "import oncevm; oncevm.call('answer')", "mode": "cell"}),
        )
    };
    assert_eq!(call()["result"], 42);

    let renamed = config("'answer'").replace("'Key'", "'New-Key'");
    fs::write(&secret, "second-secret").unwrap();
    reload(&server, &renamed);
    assert_eq!(call()["result"], 42);
    let requests = mock.requests();
    assert!(
        requests[0].contains("first-secret") && requests[1].contains("New-Key: second-secret"),
        "{requests:?}"
    );

    reload(&server, &config(""));
    assert!(call()["error"]["message"].as_str().unwrap().contains("among the grants"));
    assert_eq!(mock.requests().len(), 2);
}

#[test]
fn the_first_grant_can_be_added_but_not_the_first_tenant() {
    let server = Server::start_exactly(&mut oncevm(), "");
    assert!(reload(&server, &tenant("a").0).contains("only a restart turns tokens on"));
    reload(&server, "grants.web.egress = ['example.test']");
    let code = "import _socket
both = _socket.socket(), _socket.socket()
for it, request in zip(both, [b'GET ', b'GET / HTTP/1.0\\r\\n\\r\\n']):
    it.connect(('127.0.0.1', 7879))
    it.send(request)
print(both[1].recv(12).decode())";
    let request = json!({"language": "python", "code": code, "grants": ["web"]});
    server.post(&[], &request).assert_prints("HTTP/1.1 404\n");
}

#[test]
fn a_new_certificate_serves_new_connections() {
    let dir = tempfile::tempdir().unwrap();
    let config = |name: &str| {
        let (certificate, key) = make_certificate(&dir.path().join(name));
        (format!("tls = {{ certificate = {certificate:?}, key = {key:?} }}"), certificate)
    };
    let [(first, old), (second, new)] = ["old", "new"].map(config);
    let server = Server::start_exactly(&mut oncevm(), &first);
    let is_trusted = |certificate| {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--fail", "--noproxy", "*", "--capath", "/nonexistent", "--cacert"]);
        finish(curl.arg(certificate).arg(format!("https://{}/healthz", server.address)), "").code
            == 0
    };
    assert_eq!([&old, &new].map(is_trusted), [true, false]);
    reload(&server, &second);
    assert_eq!([&old, &new].map(is_trusted), [false, true]);
    assert!(reload(&server, "").contains("only a restart turns [tls] on or off"));
}

#[test]
#[ignore = "boots an image twice"]
fn a_replaced_image_serves_new_runs_while_a_sandbox_keeps_the_old() {
    let dir = tempfile::tempdir().unwrap();
    let store = tiny::built(dir.path(), "");
    let command = || {
        let mut command = oncevm();
        command.env("ONCEVM_HOME", store.path());
        command
    };
    let server = Server::start(&mut command(), "pools.tiny = 1");
    server.wait_until_ready();
    let sandbox = Remote::start(&server, &[], json!({"image": "tiny"}));
    let run = || server.post(&[], &json!({"image": "tiny", "mode": "command", "args": ["/guest"]}));

    fs::write(dir.path().join("tiny/answer"), "another\n").unwrap();
    succeed(command().args(["image", "build", "--no-snapshot"]).arg(dir.path().join("tiny.toml")));
    run().assert_prints(tiny::ANSWER);
    assert!(reload(&server, "pools.tiny = 1").contains("image tiny has changed"));
    run().assert_prints("another\n");
    assert_eq!(sandbox.json("POST", "/runs", json!({"args": ["/guest"]}))["stdout"], tiny::ANSWER);

    succeed(command().args(["image", "remove", "tiny"]));
    reload(&server, "");
    run().assert_problem(404, "unknown_image", "tiny");
}
