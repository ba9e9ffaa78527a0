//! A sandbox's paths and watchers.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn paths_are_made_moved_described_and_watched() {
    let server = serve("");
    let sandbox = Remote::start(&server, &[], json!({"language": "python"}));
    let watcher = sandbox.json("POST", "/watchers", json!({"recursive": true}))["id"].take();
    sandbox.json("POST", "/directory?path=a", json!(null));
    sandbox.json("PUT", "/file?path=a/b", json!("text"));
    sandbox.json("PATCH", "/attributes?path=a/b", json!({"attributes": {"by": "me"}}));
    sandbox.json("POST", "/move", json!({"from": "a/b", "to": "a/c/d"}));

    let entries = sandbox.json("GET", "/details?path=a&depth=2", json!(null))["entries"].take();
    assert_eq!([&entries[0]["kind"], &entries[1]["path"]], ["directory", "/workspace/a/c/d"]);
    let file = &entries[1];
    assert_eq!(
        json!([file["size"], file["owner"], file["attributes"]]),
        json!([4, "user", {"by": "me"}])
    );

    let route = format!("/watchers/{watcher}/events");
    let events: Vec<Value> = serde_json::from_value(
        sandbox.json("POST", &route, json!({"wait_ms": 60_000}))["events"].take(),
    )
    .unwrap();
    assert_eq!(events[0], json!({"path": "a", "kind": "created"}));
    assert!(events.contains(&json!({"path": "a/b", "kind": "renamed"})), "{events:?}");
    assert!(events.iter().all(|it| !it["path"].as_str().unwrap().contains("oncevm")), "{events:?}");
    sandbox.json("DELETE", &format!("/watchers/{watcher}"), json!(null));

    let usage = sandbox.json("GET", "/usage", json!(null));
    assert!(usage["memory_used_bytes"].as_u64() < usage["memory_bytes"].as_u64());
    for (method, route, body, status, code, detail) in [
        ("POST", &*route, json!(null), 404, "not_found", ""),
        ("POST", "/directory?path=a", json!(null), 409, "guest_refused", "exists"),
        ("POST", "/directory?path=/etc/a", json!(null), 409, "guest_refused", "denied"),
        ("GET", "/details?path=missing", json!(null), 404, "not_found", "No such file"),
        ("POST", "/contexts", json!({"language": "r"}), 400, "invalid_request", "has no cells"),
        ("DELETE", "/contexts/x", json!(null), 404, "not_found", ""),
        (
            "POST",
            "/processes?terminal=80",
            json!({"args": ["sh"]}),
            400,
            "invalid_request",
            "80x24",
        ),
    ] {
        sandbox.ask(method, route, &body).assert_problem(status, code, detail);
    }
}
