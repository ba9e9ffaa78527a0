//! Drives a Firecracker binary through its API, with our kernel, agent, disk and memory size.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use oncevm_executor::unstable::Blueprint;
use oncevm_protocol::{PORT, ToHost};
use oncevm_vmm::Host;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Outcome;
use crate::samples::{Samples, timed};
use crate::stages::wait_for;

pub(crate) struct Firecracker {
    binary: PathBuf,
    folder: TempDir,
}

impl Firecracker {
    /// Boots to the same warm Python as ours, and takes a full snapshot.
    pub(crate) fn snapshot(binary: PathBuf, host: &Host, blueprint: &Blueprint) -> Outcome<Self> {
        // Beside our own snapshot, so that both are on the same file system.
        let folder = TempDir::new_in(oncevm_image::Store::default_path()?)?;
        let at = |name: &str| folder.path().join(name);
        fs::write(at("initramfs"), blueprint.initramfs())?;
        let agent = UnixListener::bind(at(&format!("vsock_{PORT}")))?;
        let machine = &blueprint.image.recipe().machine;
        let arguments = format!("{} {}", host.kernel_arguments(), blueprint.kernel_arguments());

        let mut process = Process::start(&binary, folder.path())?;
        process.call(
            "PUT /boot-source",
            json!({"kernel_image_path": blueprint.kernel, "initrd_path": at("initramfs"),
                   "boot_args": arguments}),
        )?;
        process.call(
            "PUT /machine-config",
            json!({"vcpu_count": machine.vcpus, "mem_size_mib": machine.memory_mib}),
        )?;
        process.call(
            "PUT /drives/root",
            json!({"drive_id": "root", "path_on_host": blueprint.image.root_disk(),
                   "is_root_device": false, "is_read_only": true}),
        )?;
        process.call("PUT /vsock", json!({"guest_cid": 3, "uds_path": at("vsock")}))?;
        process.call("PUT /actions", json!({"action_type": "InstanceStart"}))?;
        agent.set_nonblocking(true)?;
        let (connection, _) = process.retry(Duration::from_secs(600), || agent.accept())?;
        wait_for(&connection, |message| *message == ToHost::Ready)?;
        sleep(Duration::from_millis(250));
        process.call("PATCH /vm", json!({"state": "Paused"}))?;
        process.call(
            "PUT /snapshot/create",
            json!({"snapshot_path": at("state"), "mem_file_path": at("memory")}),
        )?;
        Ok(Self { binary, folder })
    }

    pub(crate) fn restore(&self, samples: &mut Samples) -> Outcome<()> {
        let at = |name: &str| self.folder.path().join(name);
        let load = json!({
            "snapshot_path": at("state"),
            "mem_backend": {"backend_type": "File", "backend_path": at("memory")},
            "resume_vm": true,
        });
        let (process, elapsed) = timed(|| Process::start(&self.binary, self.folder.path()));
        let mut process = process?;
        samples.add("Firecracker: start its process", elapsed);
        let (loaded, elapsed) = timed(|| process.call("PUT /snapshot/load", load));
        loaded?;
        samples.add("Firecracker: load and resume", elapsed);
        samples.add("Firecracker: teardown", timed(|| drop(process)).1);
        Ok(())
    }
}

struct Process {
    child: Child,
    api: Option<BufReader<UnixStream>>,
}

impl Process {
    fn start(binary: &Path, folder: &Path) -> Outcome<Self> {
        let socket = folder.join("api");
        for stale in [&socket, &folder.join("vsock")] {
            let _ = fs::remove_file(stale);
        }
        let mut command = Command::new(binary);
        command.arg("--api-sock").arg(&socket).stdin(Stdio::null()).stdout(Stdio::null());
        let child = command.spawn().map_err(|error| format!("{}: {error}", binary.display()))?;
        let mut process = Self { child, api: None };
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
                Err(_) => sleep(started.elapsed() / 50),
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
