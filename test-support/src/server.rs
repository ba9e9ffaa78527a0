//! Runs `oncevm serve` on a free loopback port.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::client::{Client, JSON, RUNS, Response};
use crate::util::{eventually, wait_until};

pub struct Server {
    pub process: Child,
    pub address: SocketAddr,
    pub dir: TempDir,
}

/// A command for `program`, without the caller's telemetry or proxy settings.
pub fn clean_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars() {
        if name.starts_with("OTEL_") || name.to_lowercase().ends_with("_proxy") {
            command.env_remove(name);
        }
    }
    command
}

impl Server {
    /// Starts `command`, which is `oncevm`. Its tenants share snapshots, to save a boot for each.
    pub fn start(command: &mut Command, config: &str) -> Self {
        let config = match config.split_once("[executor]\n") {
            _ if !config.contains("[tenants") => config.into(),
            Some((before, after)) => format!("{before}[executor]\nshare_snapshots = true\n{after}"),
            None => format!("executor.share_snapshots = true\n{config}"),
        };
        // The store lasts, and other tests would list the sandboxes that a drain has paused.
        let retention = "keep_saved_for_ms = 1\n";
        let config = match config.split_once("[executor]\n") {
            _ if config.contains("keep_saved_for_ms") => config,
            Some((before, after)) => format!("{before}[executor]\n{retention}{after}"),
            None => format!("executor.{retention}{config}"),
        };
        Self::start_exactly(command, &config)
    }

    pub fn start_exactly(command: &mut Command, config: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (file, log) = (dir.path().join("oncevm.toml"), dir.path().join("stderr"));
        fs::write(&file, config).unwrap();
        command.args(["serve", "--listen", "127.0.0.1:0", "--config"]).arg(file);
        let process = command.stderr(File::create(log).unwrap()).spawn().unwrap();
        let mut server = Self { process, address: ([127, 0, 0, 1], 0).into(), dir };
        server.address = eventually(|| {
            let has_ended = server.process.try_wait().unwrap().is_some();
            let log = server.read("stderr");
            let address = log.split_once("://").and_then(|(_, rest)| rest.split_once('\n'));
            assert!(address.is_some() || !has_ended, "{log}");
            address.map(|(address, _)| address.parse().unwrap())
        });
        server
    }

    /// Reads a file in the configuration's directory.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address).unwrap()
    }

    /// Makes one request on a new connection.
    pub fn ask(&self, route: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Response {
        self.connect().ask(route, headers, body.as_ref()).unwrap()
    }

    pub fn get(&self, path: &str) -> Response {
        self.ask(&format!("GET {path}"), &[], "")
    }

    pub fn wait_until_ready(&self) {
        wait_until(|| self.get("/readyz").status == 200);
    }

    /// The value of a series, or zero if it does not exist yet.
    pub fn metric(&self, series: &str) -> f64 {
        let (text, prefix) = (self.get("/metrics").body, format!("oncevm_{series} "));
        let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
        value.map_or(0.0, |it| it.parse().unwrap())
    }

    /// Sends a request, and leaves the answer unread.
    pub fn submit(&self, headers: &[&str], request: &Value) -> Client {
        let mut client = self.connect();
        client.send(RUNS, &[&[JSON], headers].concat(), request.to_string().as_bytes()).unwrap();
        client
    }

    pub fn post(&self, headers: &[&str], request: &Value) -> Response {
        self.submit(headers, request).response().unwrap()
    }

    pub fn wait_for_metric(&self, series: &str, value: u32) {
        wait_until(|| self.metric(series) == f64::from(value));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// Sends SIGTERM, and waits for a successful exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.process.wait().unwrap().success());
    }

    /// The complete records of an audit log.
    pub fn records(&self, name: &str) -> Vec<Value> {
        let text = self.read(name);
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
