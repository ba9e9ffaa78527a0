use std::io::Write;
use std::sync::mpsc;
use std::thread;

use serde_json::json;

use crate::support::*;

/// Echoes a request, and after an upgrade whatever follows.
const SERVER: &str = r#"
import contextlib, socket
server = socket.create_server(("127.0.0.1", 8000))
silent = socket.create_server(("127.0.0.1", 8002), backlog=99)
print(flush=True)
while True:
    with server.accept()[0] as client, client.makefile("rb") as stream:
        head = b"".join(iter(stream.readline, b"\r\n"))
        if b"/garbage" in head:
            client.sendall(b"\0" * 99)
        elif b"/vast" in head:
            with contextlib.suppress(OSError):
                client.sendall(b"HTTP/1.1 200 OK\r\nA: " + b"a" * 200_000 + b"\r\n\r\n")
        elif b"websocket" in head or b"/switch" in head:
            client.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n")
            client.sendall(stream.readline().upper())
        else:
            echo = head + stream.read(4 if head.startswith(b"PUT") else 0)
            ours = b"Strict-Transport-Security: max-age=9\r\nContent-Length: %d" % len(echo)
            ours += b"\r\nSet-Cookie: domain=1; Domain=example.test; Path=/"
            client.sendall(b"HTTP/1.1 201 OK\r\n%s\r\n\r\n%s" % (ours, echo))
"#;

#[test]
#[ignore = "starts processes"]
fn only_its_owner_reaches_a_sandboxs_port_and_the_guest_never_sees_the_token() {
    let (server, token, their_token) = two_tenants(&mut oncevm(), "audit.path = 'audit'", "");
    let headers = [token.as_str()];
    let sandbox = Remote::start(&server, &headers, json!({"language": "python"}));
    let id = &sandbox.json("POST", "/processes", json!({"args": ["python3", "-c", SERVER]}))["id"];
    let output = format!("/processes/{id}/output");
    wait_until(|| sandbox.json("POST", &output, json!({"wait_ms": 1000}))["stdout"] == "\n");

    let answer = sandbox.ask("PUT", "/ports/8000/a%20b/c?private", &json!("body"));
    let seen = &answer.body;
    assert_eq!(answer.status, 201, "{answer:?}");
    assert!(seen.starts_with("PUT /a%20b/c?private HTTP/1.1"), "{seen}");
    assert!(seen.contains("localhost:8000") && seen.ends_with("body") && !seen.contains("Bearer"));
    assert!(answer.header("content-security-policy").unwrap().starts_with("sandbox"));
    assert_eq!(answer.header("strict-transport-security"), None);
    let cookie = format!("domain=1; Path=/; Path={}/ports/8000", sandbox.path);
    assert_eq!(answer.header("set-cookie"), Some(&*cookie));
    let get = |route| sandbox.get(route);
    assert!(["/ports/8000", "/ports/8000/"].iter().all(|it| get(it).body.starts_with("GET / ")));
    get("/ports/8001/").assert_problem(409, "guest_refused", "nothing listens on port 8001");
    get("/ports/0/").assert_problem(400, "invalid_request", "port");
    get("/ports/8000/garbage").assert_problem(502, "bad_gateway", "no answer");
    get("/ports/8000/vast").assert_problem(502, "bad_gateway", "too large");
    get("/ports/8000/switch").assert_problem(502, "bad_gateway", "");

    let (route, mut client) = (format!("GET {}/ports/8000/", sandbox.path), server.connect());
    client.ask(&route, &[&their_token], b"").unwrap().assert_problem(404, "unknown_sandbox", "");
    let upgrade = [&token, "Connection: Upgrade", "Upgrade: websocket"];
    assert_eq!(client.ask(&route, &upgrade, b"").unwrap().status, 101);
    client.0.get_mut().write_all(b"both ways\n").unwrap();
    assert_eq!(client.text(10).unwrap(), "BOTH WAYS\n");

    // Of these, at most 64 get through to wait for ever.
    let unanswered = format!("GET {}/ports/8002/", sandbox.path);
    let (answered, answers) = mpsc::channel();
    for _ in 0..65 {
        let (mut client, answered) = (server.connect(), answered.clone());
        client.send(&unanswered, &headers, b"").unwrap();
        thread::spawn(move || client.response().map(|answer| answered.send(answer).is_ok()));
    }
    answers.recv().unwrap().assert_problem(429, "overloaded", "");

    let records = server.records("audit");
    let first = records.iter().find(|record| record["event"] == "port").unwrap();
    let recorded = json!([first["port"], first["method"], first["path"]]);
    assert_eq!(recorded, json!([8000, "PUT", "/a%20b/c"]));
}
