//! Snapshot slots.

use std::fs::{self, File};
use std::sync::mpsc::channel;
use std::{io, thread};

use oncevm_image::{Silent, SnapshotSlot};

use crate::support::{Fixture, OnStep, age};

fn fill(slot: &SnapshotSlot, text: &str) {
    let guard = slot.lock(&Silent).unwrap();
    fs::write(guard.staging().join("memory"), text).unwrap();
    guard.publish().unwrap();
}

#[test]
fn publishing_replaces_the_directory_but_not_the_bytes_of_an_open_file() {
    let fixture = Fixture::new();
    let slot = fixture.store.snapshot(&fixture.build("demo", ""), "any / text ..");
    assert!(!slot.path().exists());
    fill(&slot, "old");
    let in_use = File::open(slot.path().join("memory")).unwrap();

    let abandoned = slot.lock(&Silent).unwrap();
    assert_eq!(fs::read_dir(abandoned.staging()).unwrap().count(), 0);
    fs::write(abandoned.staging().join("memory"), "half").unwrap();
    drop(abandoned);
    assert_eq!(fs::read_to_string(slot.path().join("memory")).unwrap(), "old");

    fill(&slot, "new");
    assert_eq!(fs::read_to_string(slot.path().join("memory")).unwrap(), "new");
    assert_eq!(io::read_to_string(in_use).unwrap(), "old");
    assert_eq!(fixture.count("tmp"), 0);
}

#[test]
fn a_second_builder_says_that_it_waits_and_then_finds_the_snapshot() {
    let fixture = Fixture::new();
    let slot = fixture.store.snapshot(&fixture.build("demo", ""), "key");
    let first = slot.lock(&Silent).unwrap();
    let (sender, steps) = channel();
    let second = thread::spawn(move || {
        let _guard =
            slot.lock(&OnStep(|label: &str| sender.send(label.to_owned()).unwrap())).unwrap();
        slot.path().exists()
    });
    assert_eq!(steps.recv().unwrap(), "Waiting for another build of this snapshot");
    first.publish().unwrap();
    assert!(second.join().unwrap());
}

#[test]
fn only_snapshots_that_are_long_unused_and_not_among_the_last_three_are_dropped() {
    let fixture = Fixture::new();
    let image = fixture.build("demo", "");
    let slots = ["a", "b", "c", "d", "e"].map(|key| fixture.store.snapshot(&image, key));
    let present = || slots.each_ref().map(|slot| slot.path().exists());
    for slot in slots.iter() {
        fill(slot, "");
    }
    assert_eq!(present(), [true; 5]);

    for (slot, days) in slots.iter().zip([9, 8, 7, 6, 5]) {
        age(slot.path(), days);
    }
    fixture.store.snapshot(&image, "a");
    fill(&fixture.store.snapshot(&image, "f"), "");
    assert_eq!(present(), [true, false, false, false, true]);
}
