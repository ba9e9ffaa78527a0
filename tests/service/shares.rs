//! For each thing that can run out, one tenant tries to take all of it while another is served.

use std::fs::{self, File};
use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::support::*;

/// Runs the command through another, whose last arguments are the program and its own.
fn through(wrapper: &[&str]) -> Command {
    let (inner, mut command) = (oncevm(), Command::new(wrapper[0]));
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(&wrapper[1..]).arg(inner.get_program());
    command
}

/// The soft limit is too low for anything, so the service must raise it.
fn with_1024_descriptors() -> Command {
    through(&["sh", "-c", "ulimit -n 1024 && ulimit -Sn 64 && exec \"$@\"", "sh"])
}

/// For this process, which is each of the clients.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

#[track_caller]
fn assert_served(server: &Server, token: &str) {
    retry_while(503, || server.post(&[token], &python("print(1)"))).assert_prints("1\n");
}

#[track_caller]
fn cell(sandbox: &Remote, code: &str) -> Value {
    let mut request = python(code);
    request["mode"] = json!("cell");
    let mut run = sandbox.json("POST", "/runs", request);
    assert_eq!(run["status"], "ok", "{run}");
    run["result"].take()
}

#[test]
fn descriptors_do_not_run_out_under_600_clients() {
    raise_descriptor_limit();
    let (server, flood, other) = two_tenants(&mut with_1024_descriptors(), "", "");
    assert!(server.read("stderr").contains("1024 file descriptors (ulimit -n) allow only"));
    assert_served(&server, &flood);
    let headers = [other.as_str()];
    let spec = json!({"language": "python", "idle_ms": 600_000});
    let sandbox = Remote::start(&server, &headers, spec);

    let mut clients = [(); 600].map(|()| server.submit(&[&flood], &python(SLEEP)));
    clients[599].response().unwrap().assert_problem(429, "overloaded", "");
    assert_served(&server, &other);
    assert_eq!(cell(&sandbox, "6 * 7"), 42);
    wait_until(|| server.metric("refusals_total{code=\"overloaded\"}") >= 500.0);
    assert_eq!(server.metric("refusals_total{code=\"host_fault\"}"), 0.0);
    assert!(!server.read("stderr").contains("Too many open files"));
}

#[test]
fn idle_connections_make_room_for_others() {
    raise_descriptor_limit();
    let (server, flood, other) = two_tenants(&mut oncevm(), "http.client_timeout_ms = 900_000", "");
    let list = |client: &mut Client, token: &str| {
        assert_eq!(client.ask("GET /v1/sandboxes", &[token], b"").unwrap().status, 200);
    };
    let mut kept = server.connect();
    list(&mut kept, &other);
    for token in [Some(&flood), None] {
        let connect = |_| {
            let mut client = server.connect();
            if let Some(token) = token {
                list(&mut client, token);
            }
            client
        };
        let _idle: Vec<_> = (0..1030).map(connect).collect();
        assert_eq!(server.get("/healthz").status, 200);
        list(&mut server.connect(), &other);
        list(&mut kept, &other);
        assert!(server.metric("connections") <= 1024.0);
    }
}

#[test]
fn requests_that_never_end_leave_connections_to_others() {
    let config = "http.max_connections = 16\nhttp.client_timeout_ms = 900_000";
    let (server, flood, other) = two_tenants(&mut oncevm(), config, "");
    let unfinished = |_| {
        let mut client = server.connect();
        client.send(RUNS, &[JSON, &flood, "Content-Length: 9"], b"{").unwrap();
        client
    };
    let held: Vec<_> = (0..7).map(unfinished).collect();
    server.wait_for_metric("requests", 7);
    let list = |token: &str| server.ask("GET /v1/sandboxes", &[token], "");
    let refusal = list(&flood);
    refusal.assert_problem(429, "overloaded", "as many requests");
    assert_eq!((refusal.header("connection"), list(&other).status), (Some("close"), 200));
    let deletion = server.ask("DELETE /v1/sandboxes/none", &[&flood], "");
    deletion.assert_problem(404, "unknown_sandbox", "");
    assert_eq!(deletion.header("connection"), Some("close"));
    drop(held);
    server.wait_for_metric("requests", 0);
    assert_eq!(list(&flood).status, 200);
}

#[test]
fn unread_responses_leave_buffers_to_others() {
    let config = "http.buffer_mib = 1\nhttp.client_timeout_ms = 900_000";
    let (server, flood, other) = two_tenants(&mut oncevm(), config, "");
    for token in [&flood, &other] {
        assert_served(&server, token);
    }
    // Each of these bytes takes six in JSON, which is more than the sockets hold.
    let mut request = python("import sys; sys.stdout.buffer.write(bytes(3 << 20))");
    request["limits"]["output_bytes"] = (4 << 20).into();
    let _unread = server.submit(&[&flood], &request);
    wait_until(|| server.metric("buffered_bytes") > 9e6);
    server.wait_for_metric("requests", 1);

    server.post(&[&flood], &python("")).assert_problem(429, "overloaded", "buffers");
    let large = python(&format!("print(1) #{}", "-".repeat(100_000)));
    server.post(&[&other], &large).assert_prints("1\n");
}

#[test]
fn the_audit_log_keeps_room_for_others_and_a_full_disk_is_not_ready() {
    let disk = tempfile::tempdir().unwrap();
    let path = disk.path().to_str().unwrap();
    let script = "mount -t tmpfs -o size=16m small \"$0\" && exec \"$@\"";
    let mut command = through(&["unshare", "--map-root-user", "--mount", "sh", "-c", script, path]);
    let config = format!("audit.path = '{path}/audit'");
    let (server, flood, other) = two_tenants(&mut command, &config, "");
    let at = |name| PathBuf::from(format!("/proc/{}/root{path}/{name}", server.process.id()));
    assert_served(&server, &flood);

    let request = python(&format!("#{}", "\u{1}".repeat(1 << 20)));
    for _ in 0..2 {
        server.post(&[&flood], &request).assert_prints("");
    }
    server.post(&[&flood], &request).assert_problem(429, "overloaded", "share of the audit log");
    assert!(server.read("stderr").contains("tenant flood has used its share"));
    assert_served(&server, &other);
    let log = fs::read_to_string(at("audit")).unwrap();
    assert!(log.len() < 3 << 20 && log.matches("\"code_base64\":\"IwEBAQEB").count() == 2);
    fs::remove_file(at("audit")).unwrap();
    server.post(&[&flood], &request).assert_prints("");

    server.wait_until_ready();
    io::copy(&mut io::repeat(0), &mut File::create(at("ballast")).unwrap()).unwrap_err();
    retry_while(200, || server.get("/readyz")).assert_problem(503, "not_ready", "audit log");
    fs::remove_file(at("ballast")).unwrap();
    server.wait_until_ready();
    assert!(fs::read_to_string(at("audit")).unwrap().contains("\"resumed\""));
}

#[test]
fn websockets_to_ports_count_and_leave_some_to_others() {
    const LISTEN: &str = "
import _socket, _thread
server, clients = _socket.socket(), []
server.bind(('127.0.0.1', 8000))
server.listen()
def serve():
    while True:
        clients.append(_socket.socket(fileno=server._accept()[0]))
        clients[-1].recv(9999)
        clients[-1].send(b'HTTP/1.1 101 OK\\r\\nUpgrade: websocket\\r\\nConnection: upgrade\\r\\n\\r\\n')
_thread.start_new_thread(serve, ())";
    let (server, flood, other) = two_tenants(&mut with_1024_descriptors(), "", "");
    let headers = [[flood.as_str()], [other.as_str()]];
    let [greedy, modest] = headers.each_ref().map(|headers| {
        let spec = json!({"language": "python", "idle_ms": 600_000});
        let sandbox = Remote::start(&server, headers, spec);
        cell(&sandbox, LISTEN);
        sandbox
    });
    let open = |sandbox: &Remote| {
        let (route, mut client) = (format!("GET {}/ports/8000/", sandbox.path), server.connect());
        let headers = [sandbox.headers[0], "Connection: Upgrade", "Upgrade: websocket"];
        (client.ask(&route, &headers, b"").unwrap(), client)
    };
    let held: Vec<_> =
        std::iter::repeat_with(|| open(&greedy)).take_while(|it| it.0.status == 101).collect();
    server.wait_for_metric("requests", held.len() as u32);
    open(&greedy).0.assert_problem(429, "overloaded", "connections to ports");
    assert_eq!(open(&modest).0.status, 101);
    drop(held);
    server.wait_for_metric("requests", 0);
}

#[test]
fn connections_to_grants_wait_for_their_own_tenants_alone() {
    const CONNECT: &str = "
import _socket
def connect(request):
    gateway = _socket.socket()
    gateway.connect(('127.0.0.1', 7879))
    gateway.send(request)
    return gateway
WHOLE = b'GET / HTTP/1.0\\r\\n\\r\\n'
";
    let config = "executor.max_grant_connections = 2\ngrants.web.egress = ['example.test']";
    let (server, flood, other) = two_tenants(&mut oncevm(), config, "grants = ['web']");
    let headers = [[flood.as_str()], [other.as_str()]];
    let spec = json!({"language": "python", "grants": ["web"], "idle_ms": 600_000});
    let [greedy, modest] = headers.each_ref().map(|it| Remote::start(&server, it, spec.clone()));
    // The first is the VM's own, and the second is the tenant's half.
    let code = "held = [connect(b'GET '), connect(b'GET ')]\nlast = connect(WHOLE)";
    cell(&greedy, &format!("{CONNECT}{code}"));
    let code = "held = connect(b'GET ')\nconnect(WHOLE).recv(12).decode()";
    assert_eq!(cell(&modest, &format!("{CONNECT}{code}")), "HTTP/1.1 404");

    let code = "
try: early = last.recv(12, _socket.MSG_DONTWAIT).decode()
except BlockingIOError: early = None
held[1].close()
[early, last.recv(12).decode()]";
    assert_eq!(cell(&greedy, code), json!([null, "HTTP/1.1 404"]));
}

#[test]
fn output_for_a_slow_collector_leaves_its_queue_room_for_others() {
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = exporting_to(deaf.local_addr().unwrap());
    command.envs([
        ("OTEL_TRACES_EXPORTER", "none"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"),
        ("OTEL_BLRP_MAX_QUEUE_SIZE", "8"),
    ]);
    let (server, flood, other) = two_tenants(&mut command, "", "");
    assert_served(&server, &flood);
    let _stuck = deaf.accept().unwrap();
    let dropped =
        || server.metric("telemetry_dropped_total{signal=\"logs\",reason=\"queue_full\"}");
    server.post(&[&flood], &python("print('y\\n' * 19 + 'y')")).assert_prints(&"y\n".repeat(20));
    assert_eq!(dropped(), 16.0);
    assert_served(&server, &other);
    assert_eq!(dropped(), 16.0);
    assert!(server.read("stderr").contains("OTLP logs are being dropped"));
}

#[test]
fn queued_jobs_hold_no_threads() {
    let server = serve("executor.max_running = 1");
    let threads = || fs::read_dir(format!("/proc/{}/task", server.process.id())).unwrap().count();
    let mut clients = vec![server.submit(&[], &python(SLEEP))];
    server.wait_for_metric("running", 1);
    let before = threads();
    for queued in 1..=32 {
        clients.push(server.submit(&[], &python(SLEEP)));
        server.wait_for_metric("queued", queued);
    }
    assert!(threads() < before + 16, "{before} threads became {}", threads());
}
