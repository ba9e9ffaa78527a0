//! Starts the real command on a free port of loopback.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::client::{Answer, Client};

pub(crate) struct Server {
    pub(crate) process: Child,
    pub(crate) address: SocketAddr,
    pub(crate) folder: TempDir,
}

#[track_caller]
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(started.elapsed() < Duration::from_secs(600), "it never happened");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// With none of the caller's telemetry or proxy settings.
pub(crate) fn oncevm() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_oncevm"));
    for (name, _) in std::env::vars() {
        if name.starts_with("OTEL_") || name.to_lowercase().ends_with("_proxy") {
            command.env_remove(name);
        }
    }
    command
}

impl Server {
    pub(crate) fn start(config: &str) -> Self {
        Self::start_with(&mut oncevm(), config)
    }

    /// Its tenants share their snapshots, which spares a boot for each.
    pub(crate) fn start_with(command: &mut Command, config: &str) -> Self {
        let config = match config.split_once("[executor]\n") {
            _ if !config.contains("[tenants") => config.into(),
            Some((before, after)) => format!("{before}[executor]\nshare_snapshots = true\n{after}"),
            None => format!("executor.share_snapshots = true\n{config}"),
        };
        Self::start_exactly(command, &config)
    }

    pub(crate) fn start_exactly(command: &mut Command, config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (file, log) = (folder.path().join("oncevm.toml"), folder.path().join("stderr"));
        fs::write(&file, config).unwrap();
        command.args(["serve", "--listen", "127.0.0.1:0", "--config"]).arg(file);
        let process = command.stderr(File::create(log).unwrap()).spawn().unwrap();
        let mut server = Self { process, address: ([127, 0, 0, 1], 0).into(), folder };
        server.address = eventually(|| {
            let has_ended = server.process.try_wait().unwrap().is_some();
            let log = server.read("stderr");
            let address = log.split_once("://").and_then(|(_, rest)| rest.split_once('\n'));
            assert!(address.is_some() || !has_ended, "{log}");
            address.map(|(address, _)| address.parse().unwrap())
        });
        server
    }

    /// A file beside the configuration.
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    pub(crate) fn connect(&self) -> Client {
        Client::connect(self.address).unwrap()
    }

    pub(crate) fn get(&self, path: &str) -> Answer {
        self.connect().ask(&format!("GET {path}"), &[], b"").unwrap()
    }

    pub(crate) fn wait_until_ready(&self) {
        eventually(|| (self.get("/readyz").status == 200).then_some(()));
    }

    /// Zero for a series that has not begun.
    pub(crate) fn metric(&self, series: &str) -> f64 {
        let (text, prefix) = (self.get("/metrics").body, format!("oncevm_{series} "));
        text.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .map_or(0.0, |it| it.parse().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
