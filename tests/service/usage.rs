//! The request log, and usage by tenant.

use serde_json::json;

use crate::support::*;

#[test]
fn each_request_is_one_line_without_its_token_or_query() {
    let (section, header) = tenant("acme");
    let mut server = serve(&format!("request_log.path = 'requests'\n{section}"));
    server.ask("GET /v1/sandboxes/a%0Ab/file?path=private", &[&header], "");
    server.ask("GET /v1/usage", &["Authorization: Bearer guess"], "");
    server.get("/healthz");
    let left = server.submit(&[&header], &python(SLEEP));
    server.wait_for_metric("running", 1);
    drop(left);
    server.wait_for_metric("running", 0);
    server.stop();

    let mut records = server.records("requests");
    records.retain(|it| it["path"] != "/metrics");
    let mut lines = Vec::from_iter(records.iter().map(|it| {
        assert!(it["ms"].is_f64() && it["peer"].as_str().unwrap().starts_with("127.0.0.1:"));
        json!([it["method"], it["path"], it["tenant"], it["status"], it["code"]])
    }));
    lines.sort_by_key(|it| it[1].to_string());
    let expected = json!([
        ["POST", "/v1/runs", "acme", null, null],
        ["GET", "/v1/sandboxes/a%0Ab/file", "acme", 404, "unknown_sandbox"],
        ["GET", "/v1/usage", null, 401, "unauthorized"],
    ]);
    assert_eq!(json!(lines), expected);
    assert!(!["private", "guess", "oncevm_"].iter().any(|it| server.read("requests").contains(it)));
}

#[test]
fn a_tenant_sees_its_own_usage_and_only_the_metrics_token_sees_all() {
    let (metrics, as_operator) = tenant("unused");
    let hash = metrics.split('"').nth(1).unwrap();
    let (server, busy, idle) =
        two_tenants(&mut oncevm(), &format!("metrics_token_sha256 = '{hash}'"), "");
    let run = server.post(&[&busy], &python("print(1)")).json();
    server.post(&[&busy], &json!({"language": "cobol"}));
    let headers = [&*busy];
    Remote::start(&server, &headers, json!({"language": "python"})).json("DELETE", "", json!(null));

    let [usage, none] = [&busy, &idle].map(|it| server.ask("GET /v1/usage", &[it], "").json());
    let counts = ["requests", "refusals", "runs", "sandboxes"];
    assert_eq!(
        json!([counts.map(|it| &usage[it]), counts.map(|it| &none[it])]),
        json!([[5, 1, 1, 1], [1, 0, 0, 0]])
    );
    assert_eq!(usage["run_ms"], run["usage"]["run_ms"]);
    assert!(
        usage["cpu_ms"].as_f64() > run["usage"]["cpu_ms"].as_f64()
            && usage["sandbox_ms"].as_f64() > Some(0.0)
    );
    let text = server.ask("GET /metrics", &[&as_operator], "").body;
    assert!(text.contains("oncevm_tenant_runs_total{tenant=\"flood\"} 1.0\n"), "{text}");

    let (open, header, _) = two_tenants(&mut oncevm(), "", "");
    open.ask("GET /v1/usage", &[&header], "");
    assert!(!open.get("/metrics").body.contains("flood"));
}
