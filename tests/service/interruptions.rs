//! Clients that leave in the middle of an upload or a long poll.

use std::io;
use std::net::Shutdown;

use serde_json::json;

use crate::support::*;

/// Returns once the service has noticed, and has closed the connection too.
fn leave(mut client: Client) {
    let _ = client.0.get_ref().shutdown(Shutdown::Write);
    let _ = io::copy(&mut client.0, &mut io::sink());
}

#[test]
#[ignore = "works on many files"]
fn an_upload_that_is_not_whole_replaces_nothing() {
    let server = serve("");
    let files = json!([{"path": "a", "text": "old"}]);
    let sandbox = Remote::start(&server, &[], json!({"image": "bash", "files": files}));
    let route = format!("PUT {}/file?path=a", sandbox.path);
    let names =
        || sandbox.json("GET", "/entries", json!(null))["entries"].as_array().unwrap().len();
    let part = "x".repeat(200_000);
    for (framing, body) in [
        ("Content-Length: 300000", part.clone()),
        ("Transfer-Encoding: chunked", format!("{:x}\r\n{part}\r\n", part.len())),
    ] {
        let mut client = server.connect();
        client.send(&route, &[framing], body.as_bytes()).unwrap();
        // Its temporary file comes, and then goes.
        wait_until(|| names() == 2);
        leave(client);
        wait_until(|| names() == 1);
    }
    for (header, status, code, detail) in [
        ("Content-Range: bytes 3-5/6", 400, "invalid_request", "Content-Range"),
        ("Content-Encoding: gzip", 415, "unsupported_media_type", "Content-Encoding"),
    ] {
        server.ask(&route, &[header], "new").assert_problem(status, code, detail);
    }
    assert_eq!(sandbox.json("GET", "/changes", json!(null))["changes"], json!([]));
}

#[test]
#[ignore = "starts processes"]
fn polls_whose_clients_have_left_take_no_output_and_hold_nothing() {
    let server = serve("");
    let sandbox = Remote::start(&server, &[], json!({"image": "bash"}));
    let cat = sandbox.json("POST", "/processes", json!({"args": ["cat"]}))["id"].take();
    let [input, output] = ["input", "output"].map(|it| format!("/processes/{cat}/{it}"));
    let wait = json!({"wait_ms": 60_000});
    let mut polls = Vec::new();
    // Until the sandbox takes no more requests.
    eventually(|| {
        let (mut client, route) = (server.connect(), format!("POST {}{output}", sandbox.path));
        client.send(&route, &[JSON], wait.to_string().as_bytes()).unwrap();
        polls.push(client);
        (sandbox.get("/processes").status == 429).then_some(())
    });
    for poll in polls {
        leave(poll);
    }
    let served = |route: &str, body| retry_while(429, || sandbox.ask("POST", route, &body)).json();
    served(&input, json!("first"));
    let first = served(&output, wait.clone());
    let after_first = json!({"stdout": 5, "stderr": 0});
    assert_eq!((&first["stdout"], &first["next_offset"]), (&json!("first"), &after_first));

    served(&input, json!("second"));
    let resume = json!({"wait_ms": 60_000, "offset": after_first});
    for request in [resume.clone(), resume, wait] {
        assert_eq!(served(&output, request)["stdout"], "second");
    }
    let beyond = served(&output, json!({"offset": {"stdout": 12, "stderr": 0}}));
    assert_eq!([&beyond["code"], &beyond["field"]], ["invalid_request", "offset"]);
}
