//! Good and bad requests.

use serde_json::json;

use crate::support::*;

#[test]
fn a_run_is_answered_whole_and_its_image_is_then_kept_warm() {
    let server = serve("");
    let request = br#"{"language": "PY", "code": "def handler(n): return n + 1", "inputs": 18446744073709551616}"#;
    let answer = server.ask(RUNS, &[JSON], request);
    assert!(answer.body.contains(r#""result":18446744073709551617,"#), "{answer:?}");
    let failed = server.post(&[], &python("1 / 0"));
    assert_eq!(failed.status, 200);
    assert_eq!(failed.json()["error"]["type"], "ZeroDivisionError");

    server.wait_for_metric("pool_waiting{image=\"python\"}", 2);
    assert_eq!(server.metric("runs_total{image=\"python\",status=\"error\"}"), 1.0);
    assert_eq!(server.metric("stage_seconds_count{image=\"python\",stage=\"restore\"}"), 2.0);
    server.wait_for_metric("guest_memory_bytes", 0);
    server.wait_for_metric("buffered_bytes", 0);
}

#[test]
fn a_run_streams_its_events() {
    let server = serve("");
    let mut client =
        server.submit(&[NDJSON], &python("import sys; print('☕' * 50_000); sys.exit('bad')"));
    assert_eq!(client.response().unwrap().header("content-type"), Some("application/x-ndjson"));
    let events: Vec<_> = std::iter::from_fn(|| client.event()).collect();
    let [start, .., response] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&start["event"], &response["event"]], ["start", "response"]);
    assert_eq!((&start["id"], &response["exit_code"]), (&response["id"], &json!(1)));
    for (stream, expected) in [("stdout", "☕".repeat(50_000) + "\n"), ("stderr", "bad\n".into())]
    {
        let pieces = events.iter().filter(|event| event["event"] == stream);
        let text: String = pieces.map(|event| event["text"].as_str().unwrap()).collect();
        assert!(text == expected && response[stream] == expected);
    }
    let unknown = json!({"language": "cobol", "code": ""});
    server.post(&[NDJSON], &unknown).assert_problem(404, "unknown_image", "python");
}

#[test]
fn a_bad_body_is_refused_by_field_or_limit() {
    let server = serve("ceilings.request_bytes = 100_000");
    let post = |headers: &[&str], body: &str| server.ask(RUNS, headers, body);
    let too_long = r#"{"language": "py", "code": "", "limits": {"wall_ms": 600001}}"#;
    for (body, field, detail) in [
        ("", "request", "JSON object"),
        ("{", "request", "EOF"),
        (r#"{"cod": ""}"#, "cod", "unknown field"),
        (r#"{"args": [1]}"#, "args", "[0]: invalid type"),
        (too_long, "limits.wall_ms", "600000"),
        (&format!(r#"{{"inputs": {}"#, "[".repeat(90_000)), "request", "128 deep"),
    ] {
        let answer = post(&[JSON], body);
        answer.assert_problem(400, "invalid_request", detail);
        assert_eq!(answer.json()["field"], field);
    }
    let large = " ".repeat(20_000_000);
    let chunked = format!("{:x}\r\n{large}\r\n0\r\n\r\n", large.len());
    for (header, body) in [
        ("Content-Length: 99999999999", ""),
        ("Accept: */*", &large),
        ("Transfer-Encoding: chunked", &chunked),
    ] {
        let answer = post(&[JSON, header], body);
        answer.assert_problem(413, "request_too_large", "100000 bytes");
        assert_eq!(answer.header("connection"), Some("close"));
    }
    let compressed = post(&[JSON, "Content-Encoding: gzip"], "{}");
    compressed.assert_problem(415, "unsupported_media_type", "compressed");
    server.get("/v1/runs").assert_problem(405, "method_not_allowed", "");
    server.get("/v2").assert_problem(404, "not_found", "");
    assert_eq!(server.metric("refusals_total{code=\"request_too_large\"}"), 3.0);
}

#[test]
fn a_body_may_have_a_byte_order_mark_or_a_charset() {
    let server = serve("");
    let text = python("print('é')").to_string();
    for (charset, body) in [
        ("UTF-8", format!("\u{feff}{text}\r\n").into_bytes()),
        ("\"utf-16\"", text.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("ISO-8859-1", text.chars().map(|it| it as u8).collect()),
        ("ISO-8859-1", text.clone().into_bytes()),
    ] {
        let header = format!("Content-Type: Application/JSON; Charset={charset}");
        server.ask(RUNS, &[&header], &body).assert_prints("é\n");
    }
}

#[test]
fn images_and_the_api_describe_themselves() {
    let server = serve("");
    let python = server.get("/v1/images/PY").json();
    assert_eq!((&python["name"], &python["ready"]), (&json!("python"), &json!(true)));
    assert!(server.get("/v1/images").json()["images"].as_array().unwrap().contains(&python));
    for name in ["..%2F..%2Fetc", "%ff", "%00"] {
        server.get(&format!("/v1/images/{name}")).assert_problem(404, "unknown_image", "");
    }

    let document = server.get("/openapi.json");
    let api = document.json();
    for reference in document.body.split("\"$ref\":\"#").skip(1) {
        assert!(api.pointer(reference.split('"').next().unwrap()).is_some(), "{reference:.50}");
    }
    for path in api["paths"].as_object().unwrap().keys() {
        let route = path.replace("{name}", "python").replace(['{', '}'], "");
        let answer = server.get(&route);
        let is_routed = || {
            ["unknown_sandbox", "unknown_snapshot"]
                .map(|it| json!(it))
                .contains(&answer.json()["code"])
        };
        assert!(answer.status != 404 || is_routed(), "{path}");
    }
    assert!(api["components"]["schemas"]["RunRequest"]["properties"]["stdin_base64"].is_object());
}
