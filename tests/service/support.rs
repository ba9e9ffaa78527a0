use std::process::Command;

pub(crate) use oncevm_test_support::client::{Client, JSON, RUNS, Response};
pub(crate) use oncevm_test_support::server::Server;
use oncevm_test_support::server::clean_command;
pub(crate) use oncevm_test_support::{eventually, wait_until};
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
    let printed = String::from_utf8(oncevm().arg("token").output().unwrap().stdout).unwrap();
    let token = printed.lines().find(|line| line.starts_with("oncevm_")).unwrap();
    let section = &printed[printed.find("[tenants").unwrap()..];
    (section.replace("NAME", name), format!("Authorization: Bearer {token}"))
}
