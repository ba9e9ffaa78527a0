//! Drives a Firecracker binary through its API, with our kernel, agent, disk and memory size.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use oncevm_executor::Progress;
use oncevm_executor::unstable::{SnapshotSpec, seed};
use oncevm_image::Recipe;
use oncevm_protocol::{BOOTED, NO_REPLY, PORT, READY, Tag};
use oncevm_test_support::samples::{Samples, timed};
use oncevm_vmm::Host;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::requests::run_on;
use crate::{Bench, Outcome, wait_for};

pub(crate) struct Firecracker {
    binary: PathBuf,
    directory: TempDir,
    /// The store may be on a file system that cannot hold any.
    sockets: TempDir,
    /// The calls that describe the machine.
    configuration: Vec<(&'static str, Value)>,
    agent: UnixListener,
}

impl Firecracker {
    pub(crate) fn new(binary: &Path, host: &Host, snapshot: &SnapshotSpec) -> Outcome<Self> {
        // Beside our own snapshot, so that both are on the same file system.
        let directory = TempDir::new_in(oncevm_image::Store::default_path()?)?;
        let at = |name: &str| directory.path().join(name);
        fs::write(at("initramfs"), snapshot.initramfs())?;
        let sockets = TempDir::new()?;
        let agent = UnixListener::bind(sockets.path().join(format!("vsock_{PORT}")))?;
        agent.set_nonblocking(true)?;
        let machine = &snapshot.image.recipe().machine;
        let arguments = format!("{} {}", host.kernel_arguments(), snapshot.kernel_arguments());
        let configuration = vec![
            (
                "PUT /boot-source",
                json!({"kernel_image_path": snapshot.kernel, "initrd_path": at("initramfs"),
                       "boot_args": arguments}),
            ),
            (
                "PUT /machine-config",
                json!({"vcpu_count": machine.vcpus, "mem_size_mib": machine.memory_mib}),
            ),
            (
                "PUT /drives/root",
                json!({"drive_id": "root", "path_on_host": snapshot.image.root_disk(),
                       "is_root_device": false, "is_read_only": true}),
            ),
            ("PUT /vsock", json!({"guest_cid": 3, "uds_path": sockets.path().join("vsock")})),
        ];
        Ok(Self { binary: binary.into(), directory, sockets, configuration, agent })
    }

    /// Also gives the milliseconds from the order to start until the agent has answered `last`.
    fn boot_until(&self, last: Tag) -> Outcome<(Process, f64)> {
        let mut process = Process::start(&self.binary, self.sockets.path())?;
        for (route, body) in &self.configuration {
            process.call(route, body.clone())?;
        }
        let (booted, elapsed) = timed(|| {
            process.call("PUT /actions", json!({"action_type": "InstanceStart"}))?;
            let (connection, _) =
                process.retry(Duration::from_secs(600), || self.agent.accept())?;
            wait_for(process.connection.insert(connection), last)
        });
        booted.map(|()| (process, elapsed))
    }

    pub(crate) fn boot_to_init(&self) -> Outcome<f64> {
        Ok(self.boot_until(BOOTED)?.1)
    }

    /// `None` unless the benchmark was given a Firecracker.
    pub(crate) fn with_snapshot(bench: &Bench, spec: &SnapshotSpec) -> Outcome<Option<Self>> {
        let Some(binary) = &bench.firecracker else { return Ok(None) };
        bench.bars.step("Booting the guest in Firecracker", None);
        Self::new(binary, &bench.host, spec)?.snapshot().map(Some)
    }

    /// Boots to the same warm Python as ours, and takes a full snapshot.
    fn snapshot(self) -> Outcome<Self> {
        let at = |name: &str| self.directory.path().join(name);
        let (mut process, _) = self.boot_until(READY)?;
        sleep(Duration::from_millis(250));
        process.call("PATCH /vm", json!({"state": "Paused"}))?;
        process.call(
            "PUT /snapshot/create",
            json!({"snapshot_path": at("state"), "mem_file_path": at("memory")}),
        )?;
        Ok(self)
    }

    /// Also gives the milliseconds of the start, and of the load.
    fn start_and_load(&self) -> Outcome<(Process, f64, f64)> {
        let at = |name: &str| self.directory.path().join(name);
        let load = json!({
            "snapshot_path": at("state"),
            "mem_backend": {"backend_type": "File", "backend_path": at("memory")},
            "resume_vm": true,
        });
        // An earlier guest may have left its connection.
        while self.agent.accept().is_ok() {}
        let (process, starting) = timed(|| Process::start(&self.binary, self.sockets.path()));
        let mut process = process?;
        let (loaded, loading) = timed(|| process.call("PUT /snapshot/load", load));
        loaded.map(|()| (process, starting, loading))
    }

    /// Firecracker resets a guest's connections at a restore, so the agent first connects again.
    pub(crate) fn run_python(&self, recipe: &Recipe, samples: &mut Samples) -> Outcome<()> {
        let (_process, _, loading) = self.start_and_load()?;
        let (channel, running) = timed(|| -> Outcome<_> {
            let timeout = Timespec { tv_sec: 60, tv_nsec: 0 };
            poll(&mut [PollFd::new(&self.agent, PollFlags::IN)], Some(&timeout))?;
            let (mut channel, mut frame) = (self.agent.accept()?.0, Vec::new());
            oncevm_protocol::encode(&(NO_REPLY, seed()?), &mut frame)?;
            channel.write_all(&frame)?;
            channel.set_nonblocking(true)?;
            run_on(&channel, recipe).map(|()| channel)
        });
        channel.map(|_| samples.add("Firecracker: load, resume and run Python", loading + running))
    }

    pub(crate) fn restore(&self, size: &str, samples: &mut Samples) -> Outcome<()> {
        let (process, starting, loading) = self.start_and_load()?;
        samples.add(&format!("Firecracker: load and resume, {size}"), loading);
        samples.add(&format!("Firecracker: start, load and resume, {size}"), starting + loading);
        samples.add(&format!("Firecracker: teardown, {size}"), timed(|| drop(process)).1);
        Ok(())
    }
}

struct Process {
    child: Child,
    api: Option<BufReader<UnixStream>>,
    /// The agent ends the guest if this closes.
    connection: Option<UnixStream>,
}

impl Process {
    fn start(binary: &Path, directory: &Path) -> Outcome<Self> {
        let socket = directory.join("api");
        for stale in [&socket, &directory.join("vsock")] {
            let _ = fs::remove_file(stale);
        }
        let mut command = Command::new(binary);
        command.arg("--api-sock").arg(&socket).stdin(Stdio::null()).stdout(Stdio::null());
        let child = command.spawn().map_err(|error| format!("{}: {error}", binary.display()))?;
        let mut process = Self { child, api: None, connection: None };
        let api = process.retry(Duration::from_secs(10), || UnixStream::connect(&socket))?;
        process.api = Some(BufReader::new(api));
        Ok(process)
    }

    fn retry<T>(
        &mut self,
        limit: Duration,
        attempt: impl Fn() -> std::io::Result<T>,
    ) -> Outcome<T> {
        let started = Instant::now();
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(error) if started.elapsed() > limit || self.child.try_wait()?.is_some() => {
                    return Err(format!("Firecracker did not come up: {error}").into());
                }
                Err(_) => sleep((started.elapsed() / 50).min(Duration::from_millis(1))),
            }
        }
    }

    fn call(&mut self, route: &str, body: Value) -> Outcome<()> {
        let api = self.api.as_mut().ok_or("not connected")?;
        let body = body.to_string();
        let request = format!("{route} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        api.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while api.read_line(&mut head)? > "\r\n".len() {}
        if head.starts_with("HTTP/1.1 204") {
            return Ok(());
        }
        let mut reason = [0; 1024];
        let length = api.read(&mut reason)?;
        Err(format!("Firecracker refused {route}: {}", String::from_utf8_lossy(&reason[..length]))
            .into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
