//! Pruning, and the leases that block it and other removals.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use oncevm_image::{Error, Image, Lease, Silent};

use crate::support::{FROM_DIR, Fixture, age, names, succeed};

const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

fn snapshot(fixture: &Fixture, image: &Image, key: &str) -> PathBuf {
    let slot = fixture.store.snapshot(image, key);
    slot.lock(&Silent).unwrap().publish().unwrap();
    slot.path().into()
}

fn dir(fixture: &Fixture, name: &str) -> PathBuf {
    let dir = fixture.store.path().join(name);
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("content"), [1; 8192]).unwrap();
    dir
}

/// Prunes, and checks that a dry run predicted the same.
fn prune(fixture: &Fixture) -> Vec<(&'static str, PathBuf)> {
    let foretold = fixture.store.prunable(WEEK).unwrap();
    assert!(foretold.iter().all(|item| item.path.exists()));
    assert_eq!(fixture.store.prune(WEEK).unwrap(), foretold);
    assert!(foretold.iter().all(|item| !item.path.exists()));
    foretold.into_iter().map(|item| (item.kind, item.path)).collect()
}

#[test]
fn only_stale_or_abandoned_entries_are_pruned() {
    let fixture = Fixture::with_dir();
    assert_eq!(prune(&fixture), []);
    let image = fixture.build_here(FROM_DIR);
    let [stale, recent] = ["stale", "recent"].map(|key| snapshot(&fixture, &image, key));
    let working = fixture.store.temp_dir().unwrap();
    let [dead, orphan, volume, in_volume, kernel, _, _] = [
        "tmp/dead",
        "snapshots/orphan",
        "volumes/aa",
        "volumes/bb/snapshots/old",
        "kernels/old",
        "kernels/recent",
        "volumes/bb/snapshots/recent",
    ]
    .map(|name| dir(&fixture, name));
    let disk = fixture.store.path().join("disks/orphan.erofs");
    fs::write(&disk, "").unwrap();
    let lookups = fixture.store.path().join("volumes/by-request");
    fs::create_dir(&lookups).unwrap();
    fs::write(lookups.join("one"), "aa").unwrap();
    fs::write(lookups.join("two"), "bb").unwrap();
    for old in [&stale, &dead, &volume, &in_volume, &kernel, &lookups, working.path()] {
        age(old, 14);
    }
    age(image.root_disk(), 14);

    assert!(fixture.store.prunable(WEEK).unwrap()[0].size_bytes >= 8192);
    let expected = [
        ("scratch", dead),
        ("snapshot", orphan),
        ("disk", disk),
        ("snapshot", stale),
        ("volume", volume),
        ("snapshot", in_volume),
        ("kernel", kernel),
    ];
    assert_eq!(prune(&fixture), expected);
    assert_eq!(names(lookups), "two");
    assert!(recent.exists() && working.path().exists());
    assert!(fixture.store.find("demo").unwrap().is_some());
    assert_eq!((prune(&fixture), fixture.count("tmp")), (Vec::new(), 1));
}

#[test]
fn a_child_that_another_thread_starts_keeps_no_lock_of_a_dry_run() {
    let fixture = Fixture::new();
    age(&dir(&fixture, "tmp/dead"), 14);
    thread::scope(|scope| {
        let starter = scope.spawn(|| {
            for _ in 0..300 {
                succeed(&mut Command::new("true"));
            }
        });
        loop {
            assert_eq!(fixture.store.prunable(WEEK).unwrap().len(), 1);
            if starter.is_finished() {
                break;
            }
        }
    });
}

#[test]
fn a_lease_keeps_its_directory_and_what_holds_it() {
    let fixture = Fixture::with_dir();
    let slot = snapshot(&fixture, &fixture.build_here(FROM_DIR), "key");
    let [inner, outer, volume, kernel] =
        ["volumes/aa/snapshots/key", "volumes/aa", "volumes/bb", "kernels/old"]
            .map(|name| dir(&fixture, name));
    for path in [&slot, &inner, &outer, &volume, &kernel] {
        age(path, 14);
    }
    let leases = [&slot, &inner, &volume, &kernel].map(|path| Lease::hold(path).unwrap());
    drop(Lease::hold(&slot).unwrap());
    assert_eq!(prune(&fixture), []);

    drop(leases);
    assert_eq!(prune(&fixture).len(), 4);
    let gone = Lease::hold(&slot).unwrap_err();
    assert!(matches!(gone, Error::Io { cause, .. } if cause.kind() == ErrorKind::NotFound));
}

#[test]
fn replacing_or_removing_an_image_spares_what_is_being_served() {
    let fixture = Fixture::with_dir();
    let build = |text: &str| {
        fixture.write("root/a", text);
        fixture.build_here(FROM_DIR)
    };
    let replaced = build("replaced");
    let slot = snapshot(&fixture, &replaced, "key");
    let on_snapshot = Lease::hold(&slot).unwrap();
    let unused = build("unused");
    let removed = build("removed");
    let on_disk = Lease::hold(removed.root_disk()).unwrap();
    fixture.store.rebuild(&fixture.recipe("demo", FROM_DIR), &Silent).unwrap();
    fixture.store.remove("demo").unwrap();

    assert!(fixture.store.find("demo").unwrap().is_none());
    assert_eq!(prune(&fixture), []);
    assert!(slot.exists() && replaced.root_disk().exists() && removed.root_disk().exists());
    assert!(!unused.root_disk().exists());
    drop((on_snapshot, on_disk));
    prune(&fixture);
    assert_eq!(["disks", "snapshots"].map(|dir| fixture.count(dir)), [0; 2]);
}

#[test]
fn a_new_snapshot_does_not_displace_a_leased_one() {
    let fixture = Fixture::with_dir();
    let image = fixture.build_here(FROM_DIR);
    let [leased, idle] = ["leased", "idle"].map(|key| snapshot(&fixture, &image, key));
    let _lease = Lease::hold(&leased).unwrap();
    for path in [&leased, &idle] {
        age(path, 14);
    }
    for key in ["a", "b", "c"] {
        snapshot(&fixture, &image, key);
    }
    assert!(leased.exists() && !idle.exists());
}

#[test]
fn a_manifest_of_a_newer_release_keeps_every_disk() {
    let fixture = Fixture::with_dir();
    let image = fixture.build_here(FROM_DIR);
    snapshot(&fixture, &image, "key");
    fs::write(fixture.store.path().join("images/demo.json"), r#"{"format": 99}"#).unwrap();
    assert_eq!(prune(&fixture), []);
}
