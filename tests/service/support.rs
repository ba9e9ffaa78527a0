use std::io::BufRead;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

pub(crate) use crate::client::{Answer, Client, JSON};
pub(crate) use crate::server::{Server, eventually, oncevm};

pub(crate) const RUNS: &str = "POST /v1/runs";
pub(crate) const NDJSON: &str = "Accept: application/x-ndjson";
pub(crate) const SLEEP: &str = "import time; print('on'); time.sleep(1000)";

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

impl Server {
    /// Sends a request, and leaves the answer unread.
    pub(crate) fn submit(&self, headers: &[&str], request: &Value) -> Client {
        let mut client = self.connect();
        client.send(RUNS, &[&[JSON], headers].concat(), request.to_string().as_bytes()).unwrap();
        client
    }

    pub(crate) fn post(&self, headers: &[&str], request: &Value) -> Answer {
        self.submit(headers, request).answer().unwrap()
    }

    pub(crate) fn wait_for_metric(&self, series: &str, value: u32) {
        eventually(|| (self.metric(series) == f64::from(value)).then_some(()));
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// The whole lines of an audit log.
    pub(crate) fn records(&self, name: &str) -> Vec<Value> {
        let text = self.read(name);
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Client {
    /// The service sends each event as one chunk.
    pub(crate) fn event(&mut self) -> Option<Value> {
        let mut size = String::new();
        self.0.read_line(&mut size).unwrap();
        let size = usize::from_str_radix(size.trim(), 16).unwrap();
        let line = self.text(size + "\r\n".len()).unwrap();
        (size > 0).then(|| serde_json::from_str(&line).unwrap())
    }
}

impl Answer {
    #[track_caller]
    pub(crate) fn assert_prints(&self, stdout: &str) {
        assert_eq!((self.status, &self.json()["stdout"]), (200, &json!(stdout)), "{self:?}");
    }

    #[track_caller]
    pub(crate) fn assert_problem(&self, status: u16, code: &str, detail: &str) {
        let problem = self.json();
        assert_eq!((self.status, &problem["code"]), (status, &json!(code)), "{self:?}");
        assert!(problem["detail"].as_str().unwrap().contains(detail), "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        assert_eq!(problem["retryable"], self.header("retry-after").is_some());
    }
}
