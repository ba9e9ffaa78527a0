use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use oncevm_test_support::mock::{Mock, reply};
use serde_json::{Value, json};

use crate::collector::Collector;
use crate::support::*;
use crate::telemetry::{TRACEPARENT, attribute};

/// Without urllib, which takes many seconds to import on software KVM.
const ASK: &str = "
import _socket, os
def ask(line):
    gateway = _socket.socket()
    gateway.connect(('127.0.0.1', 7879))
    gateway.send(f'{line} HTTP/1.0\\r\\n\\r\\n'.encode())
    print(b''.join(iter(lambda: gateway.recv(9999), b'')).decode().splitlines()[0])
";

fn granted(code: &str, grants: &[&str]) -> Value {
    let mut request = python(code);
    request["grants"] = json!(grants);
    request
}

#[test]
fn each_grant_and_use_is_audited_and_traced_and_another_tenants_is_refused() {
    let (mock, collector) =
        (Mock::start(|_, it| reply(it, "200 OK", "7")), Collector::start(false));
    let [(ours, token), (theirs, their_token)] = ["acme", "other"].map(tenant);
    let (url, address) = (mock.url(), mock.address);
    let config = format!(
        "audit.path = 'audit'
        grants.'db.query'.webhook = '{url}/hook'
        grants.api = {{ upstream = '{url}', allow = ['GET /items'] }}
        grants.web.egress = ['{address}']
        {ours}\ngrants = ['db.query', 'API', 'web']\n{theirs}"
    );
    let mut server = Server::start(&mut exporting_to(collector.address), &config);
    let names = ["api", "db.query", "web"];
    let code = format!(
        "{ASK}import oncevm; print(oncevm.call('db.query', [1]))
ask('GET /upstream/api/items?private')
ask('GET {url}/page')
ask('CONNECT other.test:443')"
    );
    let answer = server.post(&[&token, TRACEPARENT], &granted(&code, &names));
    answer.assert_prints(
        "7\nHTTP/1.1 200 OK\nHTTP/1.1 200 OK\nHTTP/1.1 403 no grant allows other.test:443\n",
    );
    let id = &answer.json()["id"];
    assert!(mock.requests()[0].contains(&format!(r#""tenant":"acme","run":{id}"#)));
    for name in names {
        let answer = server.post(&[&their_token, TRACEPARENT], &granted("", &[name]));
        answer.assert_problem(400, "invalid_request", "this tenant has none named");
    }
    server.stop();

    let records = server.records("audit");
    let of = |event: &'static str, fields: &[&str]| -> Value {
        let found = records.iter().filter(|record| record["event"] == event);
        found.map(|record| Value::from_iter(fields.iter().map(|it| record[it].clone()))).collect()
    };
    assert_eq!(of("start", &["grants"]), json!([[names]]));
    let uses = json!([
        [id, "acme", "function", "db.query", true],
        [id, "acme", "upstream", "api GET /items", true],
        [id, "acme", "egress", address, true],
        [id, "acme", "egress", "other.test:443", false],
        [null, "other", "upstream", "api", false],
        [null, "other", "function", "db.query", false],
        [null, "other", "egress", "web", false],
    ]);
    assert_eq!(of("use", &["id", "tenant", "kind", "target", "allowed"]), uses);
    assert_eq!(of("use_end", &["address", "status"]), json!(vec![json!([address, 200]); 3]));

    let spans = &collector.received.lock().unwrap().spans;
    let runs: Vec<_> = spans.iter().filter(|span| span.name == "POST /v1/runs").collect();
    assert!(runs[0].attributes.iter().any(|it| it.key == "oncevm.grants"));
    let traced = spans.iter().filter(|span| span.name.starts_with("grant ")).map(|span| {
        let run = runs.iter().position(|run| run.span_id == span.parent_span_id);
        (run.unwrap(), attribute(&span.attributes, "oncevm.use.target"))
    });
    let targets = uses.as_array().unwrap().iter().map(|it| it[3].as_str().unwrap());
    let expected = [0, 0, 0, 0, 1, 2, 3].into_iter().zip(targets);
    assert_eq!(Vec::from_iter(traced), Vec::from_iter(expected));
}

fn is_in_a_file(text: &str, dir: &Path) -> bool {
    let found = Command::new("grep").args(["-rlaF", text]).arg(dir).output().unwrap();
    !found.stdout.is_empty()
}

#[test]
fn an_api_gets_its_key_and_no_memory_snapshot_log_or_error_has_it() {
    let [key, control] = ["key", "data"].map(|it| format!("{it}-{}-7f3a9c1e", std::process::id()));
    let (wanted, data) = (format!("Authorization: Bearer {key}\r\n"), control.clone());
    let mock = Mock::start(move |request, stream| match request.contains(&wanted) {
        true => reply(stream, "200 OK", format!("{data} {request}")),
        false => reply(stream, "401 Unauthorized", ""),
    });
    let (section, token) = tenant("acme");
    let config = format!(
        "audit.path = 'audit'
        [grants.api]
        upstream = '{}'
        allow = ['GET /items']
        url_env = 'API_URL'
        headers = [{{ name = 'Authorization', prefix = 'Bearer', env = 'API_KEY' }}]
        {section}grants = ['api']",
        mock.url()
    );
    let server = Server::start(oncevm().env("API_KEY", &key), &config);
    let headers = [token.as_str()];
    let sandbox =
        Remote::start(&server, &headers, json!({"language": "python", "grants": ["api"]}));
    let code = "import os, urllib.request as web
print(web.urlopen(os.environ['API_URL'] + '/items').read(), file=open('answer', 'w'), flush=True)
print(open('answer').read(), os.environ, flush=True)
web.urlopen(os.environ['API_URL'] + '/admin')";
    let run = sandbox.json("POST", "/runs", python(code)).to_string();
    assert!(run.contains(&control) && run.contains("Bearer ****") && !run.contains(&key), "{run}");
    assert!(run.contains("403: the grant does not allow GET /admin"), "{run}");

    // A checkpoint has all of the guest's memory, and stays in the store while a copy lives.
    sandbox.json("POST", "/forks", Value::Null);
    let checkpoints = oncevm_image::Store::default_path().unwrap().join("tmp");
    assert!(is_in_a_file(&control, &checkpoints) && !is_in_a_file(&key, &checkpoints));
    assert!(is_in_a_file("api GET /admin", server.dir.path()));
    assert!(!is_in_a_file(&key, server.dir.path()));
}

#[test]
fn an_upstream_must_have_a_certificate_that_the_host_trusts() {
    let dir = tempfile::tempdir().unwrap();
    let script = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE 2>/dev/null
        exec timeout 900 openssl s_server -www -naccept 2 -accept 127.0.0.1:0 -key key -cert cert &>log";
    let mut tls = Command::new("bash").args(["-ec", script]).current_dir(&dir).spawn().unwrap();
    let address = eventually(|| {
        let log = fs::read_to_string(dir.path().join("log")).ok()?;
        Some(log.split_once("ACCEPT ")?.1.split_once('\n')?.0.to_owned())
    });
    let config = format!("grants.api = {{ upstream = 'https://{address}', allow = ['GET /'] }}");
    for (trusted, expected) in [("cert", "HTTP/1.1 200"), ("key", "502 invalid peer certificate")] {
        let mut command = oncevm();
        command.env("SSL_CERT_FILE", dir.path().join(trusted)).env_remove("SSL_CERT_DIR");
        let request = granted(&format!("{ASK}ask('GET /upstream/api')"), &["api"]);
        let answer = Server::start(&mut command, &config).post(&[], &request);
        assert!(answer.body.contains(expected), "{answer:?}");
    }
    tls.wait().unwrap();
}

#[test]
fn a_plain_connection_leaves_through_the_configured_proxy() {
    let proxy = Mock::start(|_, mut it| it.write_all(b"HTTP/1.1 200 OK\r\n\r\nhello").unwrap());
    let server = serve(&format!(
        "grants.db.egress = ['db.test:5432']
        proxy = {{ url = 'http://me:word@{}', resolves_names = true }}",
        proxy.address
    ));
    let code =
        "import _socket; it = _socket.socket(); it.connect((b'db.test', 5432)); print(it.recv(5))";
    server.post(&[], &granted(code, &["db"])).assert_prints("b'hello'\n");
    let asked = &proxy.requests()[0];
    assert!(asked.starts_with("CONNECT db.test:5432 ") && asked.contains("Basic bWU6d29yZA=="));
}
