//! `doctor` and `image`, and the advice that a host in need of setting up gets.

use std::process::{Command, Stdio};

use crate::support::*;

#[test]
fn doctor_passes_on_a_host_that_runs_the_tests() {
    let report = call(&["doctor", "--json"]);
    assert_eq!((report.code, &report.json()["ok"]), (0, &true.into()), "{report:?}");
}

#[test]
fn a_missing_tool_is_named_with_its_package() {
    let empty = tempfile::tempdir().unwrap();
    let bare = |arguments| {
        finish(oncevm(arguments).env("PATH", empty.path()).env("ONCEVM_HOME", empty.path()), "")
    };
    let report = bare(&["doctor"]);
    assert_eq!(report.code, 1);
    assert!(report.stdout.contains("fix: sudo apt-get install bc"), "{report:?}");
    bare(&["run", "python", "-c", ""])
        .assert_refused("sudo apt-get install erofs-utils mmdebstrap");
}

#[test]
fn a_missing_kvm_is_named_with_its_fix() {
    let mut hidden = Command::new("unshare");
    hidden.args(["--map-root-user", "--mount", "sh", "-c"]);
    hidden.args([
        "mount -t tmpfs none /dev && exec $0 run python -c ''",
        env!("CARGO_BIN_EXE_oncevm"),
    ]);
    hidden.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    finish(&mut hidden, "").assert_refused("sudo modprobe kvm_intel");
}

#[test]
fn images_are_listed_and_inspected() {
    let built = call(&["image", "build", "py"]);
    let inspected = call(&["image", "inspect", "PY"]).json();
    built.assert(0, &format!("python {}\n", inspected["digest"].as_str().unwrap()));
    let listed = call(&["image", "list", "--json"]).json();
    assert!(listed.as_array().unwrap().iter().any(|row| row["digest"] == inspected["digest"]));
    call(&["image", "remove", "no-such-image"]).assert_refused("no image has the name");
    call(&["image", "build", "missing.toml"]).assert_refused("recipe missing.toml: cannot read");
}
