//! Sandboxes that outlast the service: paused, saved under a name, drained and killed.

use std::io::BufRead;
use std::time::{Duration, Instant, SystemTime};

use oncevm_test_support::processes::workers;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const NONE: Value = Value::Null;
/// It answers with a count that only its memory has.
const SERVER: &str = r"
import itertools, socket, threading
listener = socket.create_server(('127.0.0.1', 8000))
def serve():
    for count in itertools.count(1):
        with listener.accept()[0] as client:
            client.recv(9999)
            client.sendall(b'HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n%d' % count)
threading.Thread(target=serve, daemon=True).start()";

/// A configuration with a new tenant, since the store lasts, and that tenant's header.
fn setup(config: &str, of_tenant: &str) -> (String, String) {
    let (section, token) =
        tenant(&SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos().to_string());
    (format!("executor.keep_saved_for_ms = 3_600_000\n{config}\n{section}{of_tenant}"), token)
}

fn at<'a>(server: &'a Server, headers: &'a [&'a str], path: &str) -> Remote<'a> {
    Remote { server, headers, path: path.into() }
}

/// A file that comes in one chunk.
fn short_file(sandbox: &Remote, path: &str) -> String {
    let (mut client, mut size) = (sandbox.server.connect(), String::new());
    client.ask(&format!("GET {}/file?path={path}", sandbox.path), sandbox.headers, b"").unwrap();
    client.0.read_line(&mut size).unwrap();
    client.text(usize::from_str_radix(size.trim(), 16).unwrap()).unwrap()
}

#[test]
fn a_server_answers_after_a_pause_a_crash_and_a_drain() {
    let (config, token) = setup(
        "audit.path = 'audit'\nexecutor.warm_on_use = 0\ngrants.web.egress = ['a.test']",
        "grants = ['web']",
    );
    let (server, headers) = (serve(&config), [&*token]);
    let sandbox =
        Remote::start(&server, &headers, json!({"language": "python", "grants": ["web"]}));
    let cell = json!({"mode": "cell", "code": SERVER, "limits": {"wall_ms": 600_000}});
    assert_eq!(sandbox.json("POST", "/runs", cell)["status"], "ok");
    assert_eq!(sandbox.get("/ports/8000/").body, "1");
    let changed = sandbox.json("PATCH", "", json!({"lifetime_ms": 500_000, "idle_ms": 400_000}));
    assert!((400_001..=500_000).contains(&changed["expires_in_ms"].as_u64().unwrap()));
    assert!((300_001..=400_000).contains(&changed["idle_expires_in_ms"].as_u64().unwrap()));
    for _ in 0..2 {
        assert_eq!(sandbox.json("POST", "/pause", NONE)["state"], "paused");
    }
    sandbox.get("/ports/8000/").assert_problem(409, "sandbox_paused", "resume it");
    assert_eq!(server.records("audit").last().unwrap()["reason"], "it was paused");
    wait_until(|| workers(server.process.id()).is_empty());
    let path = sandbox.path;
    drop(server);

    let server = serve(&config);
    let sandbox = at(&server, &headers, &path);
    let listed = at(&server, &headers, "/v1/sandboxes").json("GET", "", NONE);
    assert_eq!(listed["sandboxes"][0]["paused"]["rolled_back"], false);
    for _ in 0..2 {
        let resumed = sandbox.json("POST", "/resume", NONE);
        assert_eq!(
            (&resumed["state"], &resumed["processes_lost"]),
            (&json!("running"), &json!(false))
        );
        assert!(resumed["idle_expires_in_ms"].as_u64().unwrap() > 300_000);
    }
    assert_eq!(server.records("audit")[0]["resumed"], true);
    assert_eq!(sandbox.get("/ports/8000/").body, "2");
    sandbox.json("PATCH", "", json!({"grants": []}));
    drop(server);

    // What it did since the pause is gone, but it does not get its grant back.
    let mut server = serve(&config);
    let sandbox = at(&server, &headers, &path);
    assert_eq!(sandbox.json("GET", "", NONE)["paused"]["rolled_back"], true);
    assert_eq!(sandbox.json("POST", "/resume", NONE)["grants"], json!([]));
    assert_eq!(sandbox.get("/ports/8000/").body, "2");
    server.stop();

    let server = serve(&config);
    let sandbox = at(&server, &headers, &path);
    assert_eq!(sandbox.json("POST", "/resume", NONE)["warnings"], json!([]));
    assert_eq!(sandbox.get("/ports/8000/").body, "3");
    sandbox.json("POST", "/pause", NONE);
    sandbox.json("DELETE", "", NONE);
    sandbox.ask("POST", "/resume", &NONE).assert_problem(410, "sandbox_ended", "destroyed");
    assert_eq!(server.records("audit").last().unwrap()["event"], "pause_end");
}

#[test]
fn a_snapshot_outlasts_the_service_and_is_its_tenants_alone() {
    let (section, stranger) = tenant("stranger");
    let (config, token) = setup("", &format!("max_saved = 1\n{section}"));
    let (server, headers) = (serve(&config), [&*token]);
    let files = json!([{"path": "a", "text": "saved"}]);
    let sandbox = Remote::start(&server, &headers, json!({"language": "bash", "files": files}));
    assert_eq!(sandbox.json("POST", "/snapshots", json!({"name": "Base"}))["name"], "base");
    sandbox.ask("POST", "/pause", &NONE).assert_problem(409, "quota_exceeded", "max_saved");
    drop(server);

    let server = serve(&config);
    let copy = Remote::start(&server, &headers, json!({"snapshot": "base"}));
    assert_eq!(short_file(&copy, "a"), "saved");
    let (others, snapshots) = ([&*stranger], at(&server, &headers, "/v1/snapshots"));
    let theirs = at(&server, &others, "/v1/snapshots");
    assert_eq!(theirs.json("GET", "", NONE)["snapshots"], json!([]));
    for route in ["/base", "/..%2Fx", "/%ff"] {
        theirs.ask("DELETE", route, &NONE).assert_problem(404, "unknown_snapshot", "snapshot");
    }
    assert_eq!(snapshots.json("GET", "", NONE)["snapshots"][0]["image_name"], "bash");
    snapshots.json("DELETE", "/base", NONE);
    snapshots.get("/base").assert_problem(404, "unknown_snapshot", "base");
}

#[test]
fn a_drain_that_times_out_pauses_a_busy_sandbox() {
    let (config, token) = setup("drain.timeout_ms = 1", "max_saved = 0");
    let (mut server, headers) = (serve(&config), [&*token]);
    let sandbox = Remote::start(&server, &headers, json!({"language": "bash"}));
    let request = json!({"args": ["sh", "-c", "echo done > a; echo on; read -r x < /dev/zero"]});
    let (mut client, route) = (server.connect(), format!("POST {}/runs", sandbox.path));
    client.ask(&route, &[JSON, NDJSON, &token], request.to_string().as_bytes()).unwrap();
    while client.event().unwrap()["text"] != "on\n" {}
    let path = sandbox.path;
    server.stop();
    assert_eq!(std::iter::from_fn(|| client.event()).last().unwrap()["status"], "cancelled");

    let server = serve(&config);
    let sandbox = at(&server, &headers, &path);
    sandbox.json("POST", "/resume", NONE);
    assert_eq!(short_file(&sandbox, "a"), "done\n");
    sandbox.json("DELETE", "", NONE);
}

#[test]
fn a_sandbox_that_is_being_resumed_is_never_unknown() {
    let (config, token) = setup("", "");
    let (server, other, headers) = (serve(&config), serve(&config), [&*token]);
    let sandbox = Remote::start(&server, &headers, json!({"language": "bash"}));
    sandbox.json("POST", "/pause", NONE);
    sandbox.json("POST", "/resume", NONE);
    at(&other, &headers, &sandbox.path).get("").assert_problem(429, "overloaded", "is running");
    sandbox.json("DELETE", "", NONE);
}

/// The number that a sandbox has in a file and, as a process's last output, in its memory.
fn round_in(sandbox: &Remote, output: &str) -> u32 {
    let read = json!({"offset": {"stdout": 0, "stderr": 0}});
    let in_memory = sandbox.json("POST", output, read)["stdout"].take();
    let in_file = short_file(sandbox, "round");
    assert_eq!(in_memory.as_str().unwrap().lines().last(), Some(&*in_file));
    in_file.parse().unwrap()
}

#[test]
fn killed_at_any_point_of_a_pause_it_is_as_before_or_as_after() {
    let (config, token) = setup("", "");
    let (mut server, headers) = (serve(&config), [&*token]);
    let sandbox = Remote::start(&server, &headers, json!({"language": "bash"}));
    let process = sandbox.json("POST", "/processes", json!({"args": ["cat"]}))["id"].take();
    let [input, output] = ["input", "output"].map(|it| format!("/processes/{process}/{it}"));
    let change = |sandbox: &Remote, round: u32| {
        sandbox.json("PUT", "/file?path=round", json!(round.to_string()));
        sandbox.json("POST", &input, json!(format!("{round}\n")));
        let read = || sandbox.json("POST", &output, json!({"wait_ms": 60_000}))["stdout"].take();
        while !read().as_str().unwrap().ends_with(&format!("{round}\n")) {}
    };
    change(&sandbox, 0);
    let started = Instant::now();
    sandbox.json("POST", "/pause", NONE);
    let (mut span, path, mut last, mut outcomes) = (started.elapsed(), sandbox.path, 0, [0; 2]);
    resumed(&server, &headers, &path);
    for round in 1..=100 {
        change(&at(&server, &headers, &path), round);
        let mut client = server.connect();
        client.send(&format!("POST {path}/pause"), &headers, b"").unwrap();
        // Evenly spread, without a pattern, over a time that follows the pauses' own.
        std::thread::sleep(span.mul_f64((f64::from(round) * 0.618_034).fract()));
        server.signal(Signal::KILL);
        let was_answered = client.response().is_ok_and(|it| it.status == 200);
        server.process.wait().unwrap();
        server = serve(&config);
        let found = round_in(&resumed(&server, &headers, &path), &output);
        assert!(found == round || (found == last && !was_answered), "{found} in round {round}");
        outcomes[usize::from(found == round)] += 1;
        span = span.mul_f64(if found == round { 0.8 } else { 1.1 }).min(Duration::from_secs(10));
        last = found;
    }
    println!("as before, and as after: {outcomes:?}");
    assert!(outcomes.iter().all(|count| *count > 0), "{outcomes:?}");
    let sandbox = at(&server, &headers, &path);
    sandbox.json("POST", "/pause", NONE);
    sandbox.json("POST", "/resume", json!({"reboot": true}));
    assert_eq!(short_file(&sandbox, "round"), last.to_string());
    sandbox.json("DELETE", "", NONE);
}

/// Resumes it, with its processes.
fn resumed<'a>(server: &'a Server, headers: &'a [&'a str], path: &str) -> Remote<'a> {
    let sandbox = at(server, headers, path);
    // A child that the killed service had just forked may hold its lock for a moment.
    let answer = retry_while(429, || sandbox.ask("POST", "/resume", &NONE));
    assert_eq!(answer.json()["processes_lost"], false, "{answer:?}");
    sandbox
}

#[test]
#[ignore = "saves a VM"]
fn a_sandbox_can_pause_at_its_timeout_and_resume_on_a_request() {
    let (config, token) = setup("", "");
    let (server, headers) = (serve(&config), [token.as_str()]);
    let request = json!({"language": "python", "on_timeout": "pause", "auto_resume": true});
    let sandbox = Remote::start(&server, &headers, request);
    sandbox.json("POST", "/runs", json!({"mode": "cell", "code": "n = 42"}));
    sandbox.json("PATCH", "", json!({"lifetime_ms": 1}));
    eventually(|| (sandbox.json("GET", "", json!(null))["state"] == "paused").then_some(()));
    assert_eq!(sandbox.json("POST", "/runs", json!({"mode": "cell", "code": "n"}))["result"], 42);
    sandbox.json("DELETE", "", json!(null));
}
