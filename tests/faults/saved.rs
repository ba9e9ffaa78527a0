//! Saved sandboxes that have lost their memory or their image, or were saved by an earlier release.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use oncevm_executor::{ChangeKind, Error, Executor, FileKind, Sandbox, SandboxSpec};
use oncevm_image::{SavedKind, Store};
use oncevm_test_support::{exclusive, succeed, tiny};
use tempfile::TempDir;

fn text(sandbox: &Sandbox, path: &str) -> String {
    let mut text = String::new();
    sandbox.read_file(path).unwrap().read_to_string(&mut text).unwrap();
    text
}

fn version(store: &Store, kind: SavedKind, name: &str) -> PathBuf {
    store.saved_slot("", kind, name).current().unwrap().unwrap()
}

fn start(store: &Path) -> Executor {
    Executor::builder().store(store).start().unwrap()
}

#[test]
#[ignore = "boots twice"]
fn it_needs_neither_its_image_nor_its_place_nor_its_memory() {
    let (_lock, directory) = (exclusive(), TempDir::new().unwrap());
    let store = tiny::built(directory.path(), "");
    let sandbox = start(store.path()).sandbox(SandboxSpec::new("tiny").file("a", "kept")).unwrap();
    // A pause links the memory that the VM came from, even if that has left the store.
    fs::remove_dir_all(store.path().join("snapshots")).unwrap();
    let id = sandbox.pause().unwrap().name;
    drop(sandbox);
    store.remove("tiny").unwrap();
    // This copy loses the times of the files.
    let moved = directory.path().join("moved");
    succeed(Command::new("cp").arg("-r").arg(store.path()).arg(&moved));
    fs::remove_dir_all(store.path()).unwrap();

    let (store, executor) = (Store::open(&moved).unwrap(), start(&moved));
    let resume = || executor.sandbox(SandboxSpec::resume(&id));
    let sandbox = resume().unwrap();
    assert!(!sandbox.has_lost_processes());
    sandbox.pause().unwrap();

    let version = version(&store, SavedKind::Sandbox, &id);
    let manifest = fs::read_to_string(version.join("sandbox.json")).unwrap();
    fs::write(version.join("sandbox.json"), manifest.replace("\"format\": 1", "\"format\": 2"))
        .unwrap();
    assert!(resume().unwrap_err().to_string().contains("needs a later oncevm"));
    executor.remove_expired().unwrap();
    fs::write(version.join("sandbox.json"), manifest).unwrap();

    let length = version.join("changes").metadata().unwrap().len();
    fs::remove_file(version.join("changes")).unwrap();
    fs::write(version.join("changes"), vec![1; length as usize]).unwrap();
    let sandbox = resume().unwrap();
    assert!(sandbox.has_lost_processes() && sandbox.warnings()[0].contains("damaged"));
    assert_eq!([text(&sandbox, "a"), text(&sandbox, "/answer")], ["kept", tiny::ANSWER]);
}

/// `tests/golden/README.md` has the rule.
#[test]
#[ignore = "boots twice"]
fn what_format_1_saved_opens_whole() {
    let (_lock, directory) = (exclusive(), TempDir::new().unwrap());
    let store = tiny::store(directory.path());
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/saved.tar.gz");
    succeed(Command::new("tar").args(["--no-same-owner", "-xf", archive, "-C"]).arg(store.path()));
    let executor = start(store.path());
    let paused = executor.paused_sandboxes("acme").unwrap();
    assert_eq!((&*paused[0].labels["team"], paused[0].machine.disk_mib), ("a", None));
    assert_eq!(executor.snapshot("acme", "on-disk").unwrap().machine.disk_mib, Some(16));
    for spec in [SandboxSpec::resume(&paused[0].name), SandboxSpec::snapshot("on-disk")] {
        let sandbox = executor.sandbox(spec.tenant("acme")).unwrap();
        assert!(sandbox.warnings()[0].contains("another release"), "{:?}", sandbox.warnings());
        assert_eq!(
            [text(&sandbox, "given"), text(&sandbox, "/data/kept")],
            ["changed\n", "image\n"]
        );
        assert_eq!(text(&sandbox, "link"), "x".repeat(70_000));
        let removed = sandbox.read_file("/data/removed").map(drop);
        assert!(matches!(removed, Err(Error::Guest { .. })));
        let listed = sandbox.list("/data/replaced").unwrap();
        assert_eq!(
            Vec::from_iter(listed.iter().map(|it| (it.kind, it.mode))),
            [(FileKind::File, 0o750)]
        );
        let changes = sandbox.diff().unwrap().list;
        let changed = changes.iter().filter(|it| it.change != ChangeKind::Added);
        assert_eq!(
            Vec::from_iter(changed.map(|it| it.path.to_str().unwrap())),
            ["/data/removed", "/data/replaced/old", "/workspace/given"]
        );
        assert!(
            String::from_utf8(sandbox.patch().unwrap()).unwrap().contains("-first\n+changed\n")
        );
    }
}
