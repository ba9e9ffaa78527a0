//! A sandbox's patch, which the host's Git applies.

use std::fs;
use std::path::Path;
use std::process::Command;

use oncevm_executor::{Ceilings, Edit, Executor, Project, Quota, Sandbox, SandboxSpec};
use oncevm_test_support::succeed;

use crate::support::*;

fn sh(directory: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    succeed(
        command.args(["-ec", script]).current_dir(directory).env("GIT_CONFIG_GLOBAL", "/dev/null"),
    )
}

fn write(sandbox: &Sandbox, files: &[(&str, &str)]) {
    for (path, text) in files {
        sandbox.write_file(path, text.as_bytes()).unwrap();
    }
}

fn paths(patch: &[u8]) -> String {
    let patch = String::from_utf8_lossy(patch);
    let names =
        patch.lines().filter_map(|line| line.strip_prefix("diff --git a/")?.split(' ').next());
    Vec::from_iter(names).join(" ")
}

fn apply(directory: &Path, patch: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, patch).unwrap();
    sh(directory, &format!("git apply --whitespace=nowarn {}", file.path().display()));
}

#[test]
fn a_patch_has_the_projects_changes_and_a_copy_goes_on_from_the_same_baseline() {
    let host = tempfile::tempdir().unwrap();
    let script = r"git init -q; printf '*.log\nbuild/\n' >.gitignore; printf 'a\r\nb\r\n' >crlf
        echo 1 | tee gone kept.log mode to-dir same; ln -s .//same link; git add -f .";
    sh(host.path(), script);
    let project = Project::open(host.path()).unwrap().with_history().unwrap();
    let spec = SandboxSpec::new("bash").project(&project);
    drop(project);
    let sandbox = EXECUTOR.sandbox(spec).unwrap();
    assert!(sandbox.read_lines(".git/HEAD", 1, 1).unwrap().text.starts_with("ref: "));
    assert_eq!(sandbox.patch().unwrap(), b"");

    assert_eq!(sandbox.edit_file("crlf", &Edit::new("a\nb", "a\nc\nd")).unwrap(), 1);
    sandbox.write_file_with_mode("mode", &b"1\n"[..], 0o755).unwrap();
    for path in ["gone", "to-dir"] {
        sandbox.remove(path).unwrap();
    }
    let ignored =
        ["new.log", "build/a", ".git/HEAD", "a/__pycache__/b", "env/pyvenv.cfg", "/tmp/a"];
    write(&sandbox, &ignored.map(|path| (path, "no")));
    write(&sandbox, &[("kept.log", "2\n"), ("to-dir/binary", "\0"), ("same", "1\n")]);
    sandbox.write_file_as(Some("root"), "same", &b"1\n"[..], Some(0o600)).unwrap();
    let (patch, copy) = (sandbox.patch().unwrap(), sandbox.fork().unwrap());
    assert_eq!(paths(&patch), "crlf gone kept.log mode to-dir to-dir/binary");
    let changes = sandbox.workspace_changes().unwrap();
    assert_eq!(Project::open(host.path()).unwrap().patch(&changes).unwrap(), patch);

    sandbox.reset_diff().unwrap();
    write(&sandbox, &[("kept.log", "3\n")]);
    assert_eq!(copy.patch().unwrap(), patch);
    apply(host.path(), &patch);
    apply(host.path(), &sandbox.patch().unwrap());
    let after = sh(host.path(), "cat crlf kept.log to-dir/binary; find . -name 'mode' -perm -100");
    assert_eq!(after, "a\r\nc\r\nd\r\n3\n\0./mode\n");
}

#[test]
fn what_moves_to_an_ignored_name_is_in_the_patch() {
    let host = tempfile::tempdir().unwrap();
    let script = r"git init -q; printf '*.bak\nold/\n' >.gitignore; mkdir src
        echo mine >notes; echo same >src/a; echo first >src/b; echo gone >gone";
    sh(host.path(), script);
    let project = Project::open(host.path()).unwrap();
    let sandbox = EXECUTOR.sandbox(SandboxSpec::new("bash").project(&project)).unwrap();
    for path in ["notes", "src", "gone"] {
        sandbox.remove(path).unwrap();
    }
    write(&sandbox, &[("notes.bak", "mine\n"), ("old/a", "same\n"), ("old/b", "edited\n")]);
    write(&sandbox, &[("other.bak", "size\n"), ("old/new", "new\n")]);

    let patch = sandbox.patch().unwrap();
    assert_eq!(paths(&patch), "gone notes notes.bak old/a old/b src/a src/b");
    assert_eq!(project.patch(&sandbox.workspace_changes().unwrap()).unwrap(), patch);
    apply(host.path(), &patch);
    assert_eq!(sh(host.path(), "cat notes.bak old/*"), "mine\nsame\nedited\n");
}

#[test]
fn a_clone_or_an_archive_becomes_the_baseline_with_its_tracked_files() {
    let host = tempfile::tempdir().unwrap();
    let script = r"git init -q --template= --object-format=sha256 clone; cd clone; echo '*.log' >.gitignore
        printf '\0' >a.log; git add -f .; echo 1 >untracked.log; rm -r .git/objects/??; cd ..
        tar cf clone.tar clone; tar cf plain.tar -C clone .gitignore a.log";
    sh(host.path(), script);
    let (sandbox, tar) = (sandbox("bash"), |name| fs::File::open(host.path().join(name)).unwrap());
    sandbox.write_tar("", tar("clone.tar")).unwrap();
    assert_eq!(paths(&sandbox.patch().unwrap()), "clone/.gitignore clone/a.log");
    sandbox.write_tar_as_baseline(None, "plain", tar("plain.tar")).unwrap();
    write(&sandbox, &[("clone/a.log", "\0\0"), ("clone/untracked.log", "2"), ("plain/a.log", "")]);
    assert_eq!(paths(&sandbox.patch().unwrap()), "clone/a.log plain/a.log");
    apply(&host.path().join("clone"), &sandbox.patch_of("/workspace/clone/").unwrap());
    assert_eq!(fs::read(host.path().join("clone/a.log")).unwrap(), b"\0\0");
    sh(host.path(), "tar cf again.tar -C clone .");
    let again = sandbox.write_tar_as_baseline(None, "clone", tar("again.tar"));
    assert_refused(again, "already has a repository");
    assert_refused(sandbox.patch_of("clone/missing"), "is not a directory");
    assert_refused(sandbox.patch_of("clone/../.."), "must be in /workspace");
}

#[test]
#[ignore = "boots from saved files"]
fn a_patch_is_the_same_in_another_executor_with_or_without_the_memory() {
    let sandbox =
        EXECUTOR.sandbox(SandboxSpec::new("bash").file("a", "1\n").file("b", "")).unwrap();
    write(&sandbox, &[("a", "2\n")]);
    let (patch, id) = (sandbox.patch().unwrap(), sandbox.pause().unwrap().name);
    assert_eq!(paths(&patch), "a");
    let start = |spec| Executor::builder().start().unwrap().sandbox(spec).unwrap();
    let resumed = start(SandboxSpec::resume(&id));
    assert_eq!(resumed.patch().unwrap(), patch);
    resumed.pause().unwrap();
    let booted = start(SandboxSpec::resume(&id).reboot());
    assert_eq!((booted.has_lost_processes(), booted.patch().unwrap()), (true, patch));
    booted.destroy();
}

#[test]
fn a_baseline_and_a_patch_keep_to_their_limits() {
    let mut ceilings = Ceilings::default();
    ceilings.changes_bytes = 10_000;
    let builder = Executor::builder().share_snapshots(true).ceilings(ceilings);
    let executor = builder.tenant("a", Quota::new().disk_mib(1)).start().unwrap();
    let spec = || SandboxSpec::new("bash").tenant("a").file("large", [b'a'; 20_000]);
    let (first, second) = (executor.sandbox(spec()).unwrap(), executor.sandbox(spec()).unwrap());
    assert_refused(second.patch(), "share of the disk");
    assert_eq!(first.patch().unwrap(), b"");
    first.edit_file("large", &Edit::new("a", "b").all(true)).unwrap();
    assert_refused(first.patch(), "with \"large\", the changed files exceed");

    drop(first);
    second.reset_diff().unwrap();
    write(&second, &[("small", "")]);
    assert_eq!(paths(&second.patch().unwrap()), "small");
    write(&second, &[(".gitignore", &"#".repeat(10_000))]);
    assert_refused(second.patch(), ".gitignore\" is too large");
}
