//! Each file of a store is truncated, changed and deleted in turn.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use oncevm_image::Store;
use oncevm_test_support::tiny::ANSWER;

use crate::fixture::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    Cut,
    Flip,
    /// A flip that leaves the file's time as it was, as a failing drive's would.
    BitRot,
    Delete,
}

impl Damage {
    const PLAIN: [Self; 3] = [Self::Cut, Self::Flip, Self::Delete];

    fn apply(self, path: &Path) {
        fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
        let file = File::options().read(true).write(true).open(path).unwrap();
        let before = file.metadata().unwrap();
        match self {
            Self::Cut => file.set_len(before.len() / 2).unwrap(),
            Self::Delete => fs::remove_file(path).unwrap(),
            Self::Flip | Self::BitRot => {
                let (at, mut byte) = (significant_offset(path).unwrap_or(before.len() / 2), [0]);
                file.read_exact_at(&mut byte, at).unwrap();
                file.write_all_at(&[byte[0] ^ 1], at).unwrap();
            }
        }
        if self == Self::BitRot {
            file.set_modified(before.modified().unwrap()).unwrap();
        }
    }
}

/// Where a flip leaves the file well formed, and changes what a job is given.
fn significant_offset(path: &Path) -> Option<u64> {
    let (bytes, word) = (path.extension().map(|_| fs::read(path).unwrap())?, ANSWER.trim());
    bytes.windows(word.len()).position(|it| it == word.as_bytes()).map(|at| at as u64)
}

fn imported(machine: &str) -> (Fixture, Store) {
    let fixture = Fixture::new(machine);
    fixture.succeed(IMPORT);
    let store = fixture.store();
    (fixture, store)
}

fn is_usable(store: &Store) -> bool {
    matches!((store.find("tiny"), store.cached_kernel_for_vcpus(1)), (Ok(Some(_)), Ok(Some(_))))
}

/// The root disk and the kernel.
fn large_files(store: &Store) -> [PathBuf; 2] {
    let (image, kernel) = (store.find("tiny"), store.cached_kernel_for_vcpus(1));
    [image.unwrap().unwrap().root_disk().into(), kernel.unwrap().unwrap().path().into()]
}

#[test]
fn a_damaged_kernel_disk_or_manifest_is_refused_until_it_is_replaced() {
    let (fixture, store) = imported("");
    let paths = files(store.path());
    assert_eq!(paths.len(), 4, "{paths:?}");
    for (path, damage) in paths.iter().flat_map(|path| Damage::PLAIN.map(|it| (path, it))) {
        let intact = fs::read(path).unwrap();
        damage.apply(path);
        assert!(!is_usable(&store), "{damage:?} {path:?}");
        let refusal = fixture.run().unwrap_err();
        // A kernel is built again, which here fails for want of its source.
        let causes = ["build the image again", "no image or language", "no-source"];
        assert!(causes.iter().any(|it| refusal.contains(it)), "{damage:?} {path:?}: {refusal}");
        fixture.succeed(IMPORT);
        assert!(is_usable(&store) && fs::read(path).unwrap() == intact, "{damage:?} {path:?}");
    }
}

#[test]
fn a_build_replaces_a_damaged_disk_or_manifest() {
    let (fixture, store) = imported("");
    let [disk, _] = large_files(&store);
    for path in [&disk, &store.path().join("images/tiny.json")] {
        for damage in Damage::PLAIN {
            damage.apply(path);
            fixture.succeed(BUILD_DISK);
            store.find("tiny").unwrap().unwrap().verify().unwrap();
            assert_eq!(store.find("tiny").unwrap().unwrap().root_disk(), disk);
        }
    }
}

#[test]
fn a_damaged_manifest_does_not_keep_a_built_in_image_from_being_built() {
    let fixture = Fixture::new("");
    fs::create_dir(fixture.path("store/images")).unwrap();
    fs::write(fixture.path("store/images/python.json"), "{").unwrap();
    let refusal = fixture.call(&["image", "build", "--no-snapshot", "python"]).stderr;
    // It gets as far as the kernel.
    assert!(refusal.contains("no-source"));
}

#[test]
fn an_unstamped_file_is_read_once_and_a_stamped_one_only_on_request() {
    let (fixture, store) = imported("");
    for path in large_files(&store) {
        let time = || path.metadata().unwrap().modified().unwrap();
        let sealed = time();
        File::open(&path).unwrap().set_modified(SystemTime::now()).unwrap();
        assert!(is_usable(&store) && time() == sealed);

        Damage::BitRot.apply(&path);
        assert!(is_usable(&store));
        let refused = fixture.call(&["image", "export", "tiny", "copy.tar"]);
        assert!(refused.stderr.contains("does not match its digest"));
        assert!(!is_usable(&store) && !fixture.path("copy.tar").exists());
        fixture.succeed(IMPORT);
    }
}

#[test]
#[ignore = "boots nine times"]
fn a_damaged_snapshot_is_made_again_by_the_next_run() {
    let (fixture, store) = imported("scratch_mib = 16");
    fixture.run().unwrap();
    let paths = files(&store.path().join("snapshots"));
    assert_eq!(paths.len(), 3, "{paths:?}");
    let dir = || paths[0].parent().unwrap().metadata().unwrap().ino();
    for (path, damage) in paths.iter().flat_map(|path| Damage::PLAIN.map(|it| (path, it))) {
        // One check finds any write to the disk.
        if path.ends_with("disk") && damage == Damage::Cut {
            continue;
        }
        let damaged = dir();
        damage.apply(path);
        assert_eq!(fixture.run(), Ok(()), "{damage:?} {path:?}");
        assert_ne!(dir(), damaged, "{damage:?} {path:?}");
    }
    assert!(children(&fixture.path("store/tmp")).is_empty());
}

#[test]
#[ignore = "boots twice"]
fn bit_rot_never_gets_into_a_snapshot_and_a_build_finds_it() {
    let (fixture, store) = imported("");
    for path in large_files(&store) {
        Damage::BitRot.apply(&path);
        assert!(fixture.run().unwrap_err().contains("does not match its digest"), "{path:?}");
        fixture.succeed(IMPORT);
    }
    fixture.run().unwrap();

    let [disk, _] = large_files(&store);
    Damage::BitRot.apply(&disk);
    assert_ne!(fixture.call(&["image", "build", "tiny"]).code, 0);
    assert!(fixture.run().unwrap_err().contains("does not match its digest"));

    let memory = files(&store.path().join("snapshots")).remove(0);
    Damage::BitRot.apply(&memory);
    let rotten = memory.metadata().unwrap().ino();
    fixture.succeed(BUILD_ALL);
    assert_ne!(memory.metadata().unwrap().ino(), rotten);
    fixture.run().unwrap();
}
