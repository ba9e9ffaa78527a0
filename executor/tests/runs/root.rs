//! Root in a guest gains nothing outside it, and the ordinary images have no way to root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use oncevm_executor::{Executor, Grant, Job, Project, SandboxSpec, Status};
use serde_json::json;

use crate::support::*;

fn as_root(script: &str) -> Job {
    job("bash", script).user("root")
}

#[test]
fn it_changes_neither_the_disk_nor_another_clone() {
    let (neighbour, attacker) = (sandbox("bash"), sandbox("bash"));
    let copy = attacker.fork().unwrap();
    let script = "echo spoiled >/etc/hostname; echo spoiled >/dev/vda || echo refused";
    assert_eq!(succeeded(run_in(&attacker, as_root(script))).stdout, "refused\n");
    let read = "echo $(</etc/hostname)";
    assert_eq!(output(job("bash", read)), "oncevm\n");
    for (sandbox, name) in [(&attacker, "spoiled\n"), (&neighbour, "oncevm\n"), (&copy, "oncevm\n")]
    {
        assert_eq!(
            std::io::read_to_string(sandbox.read_file("/etc/hostname").unwrap()).unwrap(),
            name
        );
    }
    store().find("bash").unwrap().unwrap().verify().unwrap();
}

#[test]
fn its_limits_hold() {
    let flood = as_root("printf %9999s; kill -KILL 1; while :; do :; done").output_bytes(100);
    let run = EXECUTOR.run_attached(flood.clone(), cancel_on_output()).unwrap();
    assert_eq!((run.status, run.stdout.len()), (Status::Cancelled, 100));
    let run = run_expecting(Status::Timeout, flood.cpu_time(Duration::from_secs(1)));
    assert_eq!(error_kind(&run), "CpuTimeLimit");
}

#[test]
fn it_has_only_its_grants_and_no_network_device() {
    let executor = Executor::builder()
        .grant("given", Grant::function(|_| Ok(json!(1))))
        .grant("withheld", Grant::function(|_| Ok(json!(2))))
        .start()
        .unwrap();
    let script = r#"echo /sys/class/net/*
        for name in given withheld; do
            exec 5<>/dev/tcp/127.0.0.1/7879 || exit 0
            printf 'POST /call/%s HTTP/1.1\r\nContent-Length: 1\r\n\r\n0' $name >&5
            read -r _ status _ <&5; echo $status
        done"#;
    let run = succeeded(executor.run(as_root(script).grants(["given"])).unwrap());
    assert_eq!(run.stdout, "/sys/class/net/lo\n200\n403\n");
    assert_eq!(executor.run(as_root(script)).unwrap().stdout, "/sys/class/net/lo\n");
}

#[test]
fn no_owner_or_set_id_bit_reaches_the_host() {
    let directory = tempfile::tempdir().unwrap();
    let project = Project::open(directory.path()).unwrap();
    let sandbox = EXECUTOR.sandbox(SandboxSpec::new("bash").project(&project)).unwrap();
    succeeded(run_in(&sandbox, as_root("echo text >made; chown 4321:4321 made")));
    let plain = sandbox.diff().unwrap();

    succeeded(run_in(&sandbox, as_root("exec chmod 6755 made")));
    assert_refused(project.apply(&sandbox.diff().unwrap()), "set-user-ID");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    let mut archive = Vec::new();
    sandbox.read_tar("", &mut archive).unwrap();
    let header = tar::Header::from_byte_slice(&archive[..512]);
    assert_eq!((header.mode().unwrap(), header.uid().unwrap()), (0o755, 0));

    project.apply(&plain).unwrap();
    let owner = |path: &std::path::Path| path.metadata().unwrap().uid();
    assert_eq!(owner(&directory.path().join("made")), owner(directory.path()));
}

#[test]
#[ignore = "walks whole images"]
fn the_ordinary_images_have_nothing_that_raises_a_programs_rights() {
    let search = "find / -xdev ( -type f -perm /6000 -o -name sudoers* -o -writable -path /etc/* ! -type l ) -print";
    for image in ["bash", "python", "javascript", "ruby", "c", "java"] {
        assert_eq!(run(command(image, search.split(' '))).stdout, "", "{image}");
        let status = output(command(image, ["grep", "^Cap[EPA]", "/proc/self/status"]));
        assert_eq!(status.matches("\t0000000000000000\n").count(), 3, "{image}: {status}");
    }
}
