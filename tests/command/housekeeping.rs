//! `doctor` and `image`, and the advice that a host in need of setting up gets.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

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
    bare(&["run", "python", "-c", ""]).assert_refused("sudo apt-get install curl erofs-utils");
}

#[test]
fn the_self_test_passes_and_times_each_call_of_a_restore() {
    let report = call(&["doctor", "--self-test"]);
    assert_eq!(report.code, 0, "{report:?}");
    for name in ["host", "vectors", "restore", "boot", "run", "fork", "clock", "entropy", "seccomp"]
    {
        assert!(report.stdout.contains(&format!("ok       {name:<12} ")), "{name}: {report:?}");
    }
    assert!(report.stdout.contains(" ms  create a vCPU"), "{report:?}");
}

#[test]
fn make_names_the_packages_of_each_kind_of_system() {
    let dir = tempfile::tempdir().unwrap();
    let link = |name: &str, target: &str| {
        let found =
            oncevm_test_support::succeed(Command::new("bash").args(["-c", "type -P $0", target]));
        std::os::unix::fs::symlink(found.trim(), dir.path().join(name)).unwrap();
    };
    for name in ["bash", "cargo", "dirname", "grep", "rustc", "sed", "sort"] {
        link(name, name);
    }
    for (installer, command, package) in [
        ("zypper", "sudo zypper install gcc", " glibc-devel-static "),
        ("pacman", "sudo pacman -S --needed gcc", " glibc "),
        ("dnf", "sudo dnf install gcc", " glibc-static "),
    ] {
        link(installer, "false");
        let mut setup = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/setup"));
        let advice = finish(setup.arg("run").env("PATH", dir.path()), "");
        let last = advice.stderr.lines().last().unwrap_or_default();
        assert!(advice.code == 1 && last.contains(command) && last.contains(package), "{advice:?}");
    }
}

#[test]
fn a_missing_kvm_is_named_with_its_fix() {
    let mut hidden = Command::new("unshare");
    hidden.args(["--map-root-user", "--mount", "sh", "-c"]);
    hidden.args(["mount -t tmpfs none /dev && exec $0 run python -c ''", ONCEVM]);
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

#[test]
fn an_exported_image_is_imported_only_if_every_digest_matches() {
    let dir = tempfile::tempdir().unwrap();
    let [file, store] = ["bash.tar", "store"].map(|name| dir.path().join(name));
    let file = file.to_str().unwrap();
    let digest = call(&["image", "export", "sh", file]).stdout.trim().to_uppercase();
    let elsewhere = |arguments: &[&str]| finish(oncevm(arguments).env("ONCEVM_HOME", &store), "");
    let import = |digest: &str| elsewhere(&["image", "import", file, "--digest", digest]);

    import("blake3:0123").assert_refused("its digest is blake3:");
    let archive = File::options().read(true).write(true).open(file).unwrap();
    let length = archive.metadata().unwrap().len();
    for (offset, cause) in [
        (0, "not an exported image"),
        (length / 2, "its root.erofs does not match its digest"),
        (length - 100_000, "its vmlinux does not match its digest"),
    ] {
        let mut byte = [0];
        archive.read_exact_at(&mut byte, offset).unwrap();
        archive.write_all_at(&[!byte[0]], offset).unwrap();
        import(&digest).assert_refused(cause);
        archive.write_all_at(&byte, offset).unwrap();
    }
    elsewhere(&["image", "inspect", "bash"]).assert_refused("no image named");

    let own = call(&["image", "inspect", "bash"]).json();
    let line = format!("bash {}\n", own["digest"].as_str().unwrap());
    import(&digest).assert(0, &line);
    // The kernel came with it, so this has nothing to build.
    let built = elsewhere(&["image", "build", "bash", "--no-snapshot"]);
    assert_eq!((built.stdout, built.stderr.as_str()), (line, ""));

    archive.set_len(length / 2).unwrap();
    import(&digest).assert_refused("bytes instead of");
}
