//! Tokens, quotas, and what guards a service that has no tokens.

use std::process::Command;

use serde_json::json;

use crate::support::*;

#[test]
fn a_token_is_needed_and_brings_its_tenants_ceilings_and_rate() {
    let ((small, as_small), (other, as_other)) = (tenant("small"), tenant("other"));
    let server = serve(&format!(
        "{other}\n{small}\nruns_per_second = 0.0001\nburst = 2\nceilings.code_bytes = 10"
    ));
    let request = python("print(1)");
    let hash = format!("Authorization: Bearer {}", small.split('"').nth(1).unwrap());
    for headers in [&[][..], &["Authorization: Bearer "], &["Authorization: Basic YTpi"], &[&hash]]
    {
        server.post(headers, &request).assert_problem(401, "unauthorized", "");
    }
    server.get("/v1/images").assert_problem(401, "unauthorized", "");
    assert_eq!(server.get("/healthz").status, 200);

    let long = python("print(1 + 0)");
    server.post(&[&as_small], &long).assert_problem(400, "invalid_request", "ceiling of 10");
    server.post(&[&as_small], &request).assert_prints("1\n");
    server
        .post(&[&as_small.replace("Bearer", "bEARER "), "Host: any.example"], &request)
        .assert_prints("1\n");
    let limited = server.post(&[&as_small], &request);
    limited.assert_problem(429, "rate_limited", "");
    assert!(limited.header("retry-after").unwrap().parse::<u32>().unwrap() > 5000);
    server.post(&[&as_other], &long).assert_prints("1\n");
    assert!(!server.get("/metrics").body.contains("small"));
}

#[test]
fn a_flood_starves_no_other_tenant() {
    let ((flood, as_flood), (other, as_other)) = (tenant("flood"), tenant("other"));
    let bounds = "executor.max_running = 2\nexecutor.max_queued = 4";
    let server = serve(&format!("{bounds}\n{flood}\n{other}\nmax_running = 2"));
    let _flood = [(); 5].map(|()| server.submit(&[&as_flood], &python(SLEEP)));
    server.wait_for_metric("queued", 4);
    server.post(&[&as_flood], &python("")).assert_problem(429, "overloaded", "");
    server.post(&[&as_other], &python("print(1)")).assert_prints("1\n");

    // With both slots taken, the other's next job takes a place of the flood's, and goes first.
    let own = server.submit(&[&as_other], &python(SLEEP));
    server.wait_for_metric("running", 2);
    let mut next = server.submit(&[&as_other], &python("print(2)"));
    server.wait_for_metric("refusals_total{code=\"overloaded\"}", 2);
    drop(own);
    next.response().unwrap().assert_prints("2\n");
}

#[test]
#[ignore = "compiles"]
fn a_tenant_gets_no_program_that_another_compiled() {
    let name = |prefix| format!("{prefix}{}", std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos());
    let ((first, as_first), (second, as_second)) = (tenant(&name("a")), tenant(&name("b")));
    let server = serve(&format!("{first}\n{second}"));
    let status = |token: &str, compile_ms: u32| {
        let limits = json!({"compile_ms": compile_ms});
        let request =
            json!({"language": "go", "code": "package main; func main() {}", "limits": limits});
        server.post(&[token], &request).json()["status"].clone()
    };
    let statuses = [status(&as_first, 600_000), status(&as_first, 1), status(&as_second, 1)];
    assert_eq!(statuses, ["ok", "ok", "timeout"]);
}

#[test]
fn a_tenant_sees_only_the_images_on_its_list() {
    let open = serve("");
    let [python_digest, bash_digest] = ["python", "bash"].map(|name| {
        open.get(&format!("/v1/images/{name}")).json()["digest"].as_str().unwrap().to_owned()
    });
    for (entry, shown) in [("PY", "python"), (&python_digest, &python_digest)] {
        let (section, token) = tenant("acme");
        let server = serve(&format!("{section}images = ['{entry}']"));
        let ask = |route: &str, body: &serde_json::Value| {
            server.ask(route, &[JSON, &token], body.to_string())
        };
        ask("GET /metrics", &json!({})).assert_problem(401, "unauthorized", "metrics_token");
        let listed = ask("GET /v1/images", &json!({})).json()["images"].take();
        assert_eq!((&listed[0]["digest"], &listed[1]), (&json!(python_digest), &json!(null)));
        for name in ["python", "py", &python_digest] {
            ask(RUNS, &json!({"image": name, "code": "print(1)"})).assert_prints("1\n");
        }
        for name in ["bash", "sh", &bash_digest, "browser", "none"] {
            for answer in [
                ask(RUNS, &json!({"image": name, "code": ""})),
                ask(RUNS, &json!({"language": name, "code": ""})),
                ask("POST /v1/sandboxes", &json!({"image": name})),
                ask(&format!("GET /v1/images/{name}"), &json!({})),
            ] {
                answer.assert_problem(404, "unknown_image", "");
                let detail = answer.json()["detail"].take();
                assert!(detail.as_str().unwrap().ends_with(&format!("are {shown}")), "{detail}");
            }
        }
    }
}

#[test]
fn a_grant_with_a_secret_needs_tokens_and_a_tenants_images_must_exist() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let grant = "grants.a = {webhook = 'http://a.test', headers = [{name = 'Key', env = 'PATH'}]}";
    let with_tenant = format!("{grant}\n{}grants = ['a']", tenant("acme").0);
    for (config, code, message) in [
        (grant.into(), 125, "line 1: grant \"a\" has a secret"),
        (format!("{with_tenant}\nimages = ['pyhton']"), 125, "no image or language named"),
        (with_tenant, 0, "is valid"),
    ] {
        std::fs::write(&file, config).unwrap();
        let output = finish(oncevm().args(["serve", "--check", "--config"]).arg(file.path()), "");
        assert!(output.code == code && output.stderr.contains(message), "{output:?}");
    }
}

#[test]
fn metrics_can_have_a_token_of_their_own() {
    let (section, as_scraper) = tenant("unused");
    let server = serve(&format!("metrics_token_sha256 = '{}'", section.split('"').nth(1).unwrap()));
    server.get("/metrics").assert_problem(401, "unauthorized", "");
    assert_eq!(server.ask("GET /metrics", &[&as_scraper], "").status, 200);
}

#[test]
fn without_tokens_a_web_page_cannot_drive_the_service() {
    let server = serve("");
    let request = python("print(1)");
    for header in [
        "Origin: https://page.example",
        "Origin: null",
        "Host: page.example:7878",
        "Host: localhost.page.example",
        "Host: 127.0.0.1.page.example",
    ] {
        server.post(&[header], &request).assert_problem(403, "forbidden", "tokens");
        assert_eq!(server.ask("GET /metrics", &[header], "").status, 403);
    }
    for headers in [&[][..], &["Content-Type: text/plain; application/json"]] {
        let answer = server.ask(RUNS, headers, request.to_string());
        answer.assert_problem(415, "unsupported_media_type", "application/json");
    }
    for host in ["Host: LOCALHOST:1", "Host: [::1]:7878", "Host: 127.0.0.1"] {
        assert_eq!(server.ask("GET /healthz", &[host], "").status, 200);
    }
}

#[test]
fn listening_beyond_loopback_needs_tokens() {
    // With --check, nothing would listen even if the guard were gone.
    for address in ["0.0.0.0:0", "[::]:0", "192.0.2.1:0"] {
        let refused = finish(oncevm().args(["serve", "--check", "--listen", address]), "");
        refused.assert_refused("without tokens");
    }
}

#[test]
fn tls_is_served_with_the_configured_certificate() {
    let dir = tempfile::tempdir().unwrap();
    let (certificate, key) = make_certificate(&dir.path().join("service"));
    let server = serve(&format!("[tls]\ncertificate = {certificate:?}\nkey = {key:?}"));

    let mut curl = Command::new("curl");
    curl.args(["-q", "--noproxy", "*", "-H", JSON, "-d", &python("print(42)").to_string()]);
    curl.arg("--cacert").arg(&certificate).arg(format!("https://{}/v1/runs", server.address));
    let output = succeed(&mut curl);
    assert!(output.contains(r#""stdout":"42\n""#), "{output}");
    assert_eq!([server.get("/healthz").status, server.get("/readyz").status], [200; 2]);
    for plain in
        [server.post(&[], &python("")), server.get("/metrics"), server.get("/openapi.json")]
    {
        plain.assert_problem(403, "forbidden", "HTTPS");
    }
}
