//! The boot that makes a snapshot is a guest like any other.

use std::process::{Command, Stdio};

use oncevm_test_support::processes::{status, workers};
use oncevm_test_support::{eventually, tiny};
use tempfile::TempDir;

use crate::confinement::{assert_layers, descriptors};
use crate::support::*;

/// The command that boots a tiny image in a store of its own.
fn boot(dir: &TempDir, machine: &str) -> Command {
    let store = tiny::built(dir.path(), machine);
    let mut command = Command::new(ONCEVM);
    command.args(["run", "--image", "tiny", "--mode", "command", "--", "/guest"]);
    command.env("ONCEVM_HOME", store.path()).env("SECRET", "not for workers").stdin(Stdio::null());
    command
}

#[test]
fn an_image_boots_in_a_confined_worker() {
    let (_alone, dir) = (exclusive(), TempDir::new().unwrap());
    // Its kernel waits for a day, so the boot lasts until it is killed.
    let endless = "kernel_arguments = 'rdinit=/none root=/dev/vda rootdelay=86400'";
    let mut command = boot(&dir, endless).stderr(Stdio::null()).spawn().unwrap();
    let id = command.id();
    let inspection = std::panic::catch_unwind(|| {
        let worker = eventually(|| workers(id).into_iter().find(|pid| is_confined(*pid)));
        assert_layers(worker, 64);
        // Neither /dev/kvm, nor the kernel's file, nor a snapshot.
        let held =
            descriptors(worker, &["socket:", "kvm-vm", "kvm-vcpu", ".erofs", "/pagemap", "/null"]);
        assert_eq!(held, [2, 1, 1, 1, 1, 2]);
        worker
    });
    command.kill().and_then(|()| command.wait()).unwrap();
    let worker = inspection.unwrap();
    wait_until(|| has_ended(worker));
}

#[test]
fn the_console_of_a_failed_boot_is_in_its_error() {
    let (_alone, dir) = (exclusive(), TempDir::new().unwrap());
    let no_init = "kernel_arguments = 'rdinit=/none root=/dev/vda rootfstype=erofs init=/absent'";
    let refused = finish(&mut boot(&dir, no_init), "");
    refused.assert_refused("cannot make the snapshot of image tiny: the guest stopped");
    let error = refused.stderr;
    assert!(error.lines().any(|it| it.contains("kernel: ") && it.contains("/absent")), "{error}");
}

/// Whether the worker's seccomp filter is installed. It may also inherit one from the tests.
fn is_confined(pid: u32) -> bool {
    let filters = |pid| status(pid, "Seccomp_filters").and_then(|it| it.parse::<u32>().ok());
    filters(pid) > filters(std::process::id())
}
