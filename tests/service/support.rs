use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

pub(crate) use oncevm_test_support::client::{Client, JSON, RUNS, Response};
pub(crate) use oncevm_test_support::command::finish;
pub(crate) use oncevm_test_support::server::Server;
use oncevm_test_support::server::clean_command;
pub(crate) use oncevm_test_support::{eventually, succeed, wait_until};
use serde_json::{Value, json};

pub(crate) const NDJSON: &str = "Accept: application/x-ndjson";
pub(crate) const SLEEP: &str = "import time; print('on'); time.sleep(1000)";

pub(crate) fn oncevm() -> Command {
    clean_command(env!("CARGO_BIN_EXE_oncevm"))
}

pub(crate) fn serve(config: &str) -> Server {
    Server::start(&mut oncevm(), config)
}

pub(crate) fn python(code: &str) -> Value {
    json!({"language": "python", "code": code, "limits": {"wall_ms": 600_000}})
}

/// A tenant's section with this one token, and the header that carries the token.
pub(crate) fn tenant(name: &str) -> (String, String) {
    let printed = succeed(oncevm().arg("token"));
    let token = printed.lines().find(|line| line.starts_with("oncevm_")).unwrap();
    let section = &printed[printed.find("[tenants").unwrap()..];
    (section.replace("NAME", name), format!("Authorization: Bearer {token}"))
}

/// A server, and the headers of its two tenants. `each` is added to both tenants' sections.
pub(crate) fn two_tenants(
    command: &mut Command,
    config: &str,
    each: &str,
) -> (Server, String, String) {
    let [(flood, as_flood), (other, as_other)] = ["flood", "other"].map(tenant);
    let server = Server::start(command, &format!("{config}\n{flood}{each}\n{other}{each}"));
    (server, as_flood, as_other)
}

/// The command, with its OTLP collector at `address`.
pub(crate) fn exporting_to(address: SocketAddr) -> Command {
    let mut command = oncevm();
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{address}"));
    command
}

pub(crate) fn with_pip_index(command: &mut Command, index: &TcpListener) {
    command.env("PIP_INDEX_URL", format!("http://{}/simple", index.local_addr().unwrap()));
    command.envs([("PIP_CONFIG_FILE", "/dev/null"), ("NO_PROXY", "*"), ("no_proxy", "*")]);
    command.env_remove("PIP_EXTRA_INDEX_URL");
}

/// Writes a certificate for 127.0.0.1 and its key beside `path`, and returns their paths.
pub(crate) fn make_certificate(path: &Path) -> (PathBuf, PathBuf) {
    let (certificate, key) = (path.with_extension("pem"), path.with_extension("key"));
    let mut openssl = Command::new("openssl");
    openssl.args("req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '));
    openssl.args(["-subj", "/CN=oncevm", "-addext", "subjectAltName=IP:127.0.0.1"]);
    succeed(openssl.arg("-out").arg(&certificate).arg("-keyout").arg(&key));
    (certificate, key)
}

/// Repeats a request until its status is not `status`.
#[track_caller]
pub(crate) fn retry_while(status: u16, ask: impl Fn() -> Response) -> Response {
    eventually(|| Some(ask()).filter(|it| it.status != status))
}

/// A client of one sandbox.
pub(crate) struct Remote<'a> {
    pub(crate) server: &'a Server,
    pub(crate) headers: &'a [&'a str],
    pub(crate) path: String,
}

impl<'a> Remote<'a> {
    pub(crate) fn start(server: &'a Server, headers: &'a [&'a str], request: Value) -> Self {
        let all = Self { server, headers, path: "/v1/sandboxes".into() };
        let answer = retry_while(503, || all.ask("POST", "", &request));
        assert_eq!(answer.status, 200, "{answer:?}");
        all.other(&answer.json())
    }

    pub(crate) fn other(&self, sandbox: &Value) -> Self {
        Self { path: format!("/v1/sandboxes/{}", sandbox["id"].as_str().unwrap()), ..*self }
    }

    /// A string is sent as it is, and null as no body.
    pub(crate) fn ask(&self, method: &str, route: &str, body: &Value) -> Response {
        let text = match body {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let headers = [&[JSON], self.headers].concat();
        self.server.ask(&format!("{method} {}{route}", self.path), &headers, text)
    }

    pub(crate) fn get(&self, route: &str) -> Response {
        self.ask("GET", route, &Value::Null)
    }

    #[track_caller]
    pub(crate) fn json(&self, method: &str, route: &str, body: Value) -> Value {
        let answer = self.ask(method, route, &body);
        assert_eq!(answer.status, 200, "{answer:?}");
        answer.json()
    }

    #[track_caller]
    pub(crate) fn stdout_of(&self, script: &str) -> Value {
        let request = json!({"args": ["sh", "-ec", script], "limits": {"wall_ms": 600_000}});
        self.json("POST", "/runs", request)["stdout"].take()
    }
}
