//! Each file of a store is cut short, changed and deleted in turn.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use oncevm_image::Store;
use oncevm_test_support::tiny::ANSWER;

use crate::site::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    Cut,
    Flip,
    /// A flip that leaves the file's time as it was, as a failing drive's would.
    Rot,
    Delete,
}

impl Damage {
    const PLAIN: [Self; 3] = [Self::Cut, Self::Flip, Self::Delete];

    fn inflict(self, path: &Path) {
        fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
        let file = File::options().read(true).write(true).open(path).unwrap();
        let before = file.metadata().unwrap();
        match self {
            Self::Cut => file.set_len(before.len() / 2).unwrap(),
            Self::Delete => fs::remove_file(path).unwrap(),
            Self::Flip | Self::Rot => {
                let (at, mut byte) = (telling_place(path).unwrap_or(before.len() / 2), [0]);
                file.read_exact_at(&mut byte, at).unwrap();
                file.write_all_at(&[byte[0] ^ 1], at).unwrap();
            }
        }
        if self == Self::Rot {
            file.set_modified(before.modified().unwrap()).unwrap();
        }
    }
}

/// Where a flip leaves the file well formed, and changes what a job is given.
fn telling_place(path: &Path) -> Option<u64> {
    let (bytes, word) = (path.extension().map(|_| fs::read(path).unwrap())?, ANSWER.trim());
    bytes.windows(word.len()).position(|it| it == word.as_bytes()).map(|at| at as u64)
}

fn imported(machine: &str) -> (Site, Store) {
    let site = Site::new(machine);
    site.succeed(IMPORT);
    let store = Store::open(site.path("store")).unwrap().with_kernel_source(site.path("no-source"));
    (site, store)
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
    let (site, store) = imported("");
    let paths = files(store.path());
    assert_eq!(paths.len(), 4, "{paths:?}");
    for (path, damage) in paths.iter().flat_map(|path| Damage::PLAIN.map(|it| (path, it))) {
        let intact = fs::read(path).unwrap();
        damage.inflict(path);
        assert!(!is_usable(&store), "{damage:?} {path:?}");
        let refusal = site.run().unwrap_err();
        // A kernel is built again, which here fails for want of its source.
        let causes = ["build the image again", "no image or language", "no-source"];
        assert!(causes.iter().any(|it| refusal.contains(it)), "{damage:?} {path:?}: {refusal}");
        site.succeed(IMPORT);
        assert!(is_usable(&store) && fs::read(path).unwrap() == intact, "{damage:?} {path:?}");
    }
}

#[test]
fn a_build_replaces_a_damaged_disk_or_manifest() {
    let (site, store) = imported("");
    let [disk, _] = large_files(&store);
    for path in [&disk, &store.path().join("images/tiny.json")] {
        for damage in Damage::PLAIN {
            damage.inflict(path);
            site.succeed(BUILD_DISK);
            store.find("tiny").unwrap().unwrap().verify().unwrap();
            assert_eq!(store.find("tiny").unwrap().unwrap().root_disk(), disk);
        }
    }
}

#[test]
fn a_damaged_manifest_does_not_keep_a_built_in_image_from_being_built() {
    let site = Site::new("");
    fs::create_dir(site.path("store/images")).unwrap();
    fs::write(site.path("store/images/python.json"), "{").unwrap();
    let refusal = site.call(&["image", "build", "--no-snapshot", "python"]).stderr;
    // It gets as far as the kernel.
    assert!(String::from_utf8_lossy(&refusal).contains("no-source"));
}

#[test]
fn a_file_without_a_seal_is_read_once_and_a_sealed_one_only_on_request() {
    let (site, store) = imported("");
    for path in large_files(&store) {
        let time = || path.metadata().unwrap().modified().unwrap();
        let sealed = time();
        File::open(&path).unwrap().set_modified(SystemTime::now()).unwrap();
        assert!(is_usable(&store) && time() == sealed);

        Damage::Rot.inflict(&path);
        assert!(is_usable(&store));
        let refused = site.call(&["image", "export", "tiny", "copy.tar"]);
        assert!(String::from_utf8_lossy(&refused.stderr).contains("does not match its digest"));
        assert!(!is_usable(&store) && !site.path("copy.tar").exists());
        site.succeed(IMPORT);
    }
}

#[test]
#[ignore = "boots nine times"]
fn a_damaged_snapshot_is_made_again_by_the_next_run() {
    let (site, store) = imported("scratch_mib = 16");
    site.run().unwrap();
    let paths = files(&store.path().join("snapshots"));
    assert_eq!(paths.len(), 3, "{paths:?}");
    let folder = || paths[0].parent().unwrap().metadata().unwrap().ino();
    for (path, damage) in paths.iter().flat_map(|path| Damage::PLAIN.map(|it| (path, it))) {
        // One check finds any write to the disk.
        if path.ends_with("disk") && damage == Damage::Cut {
            continue;
        }
        let damaged = folder();
        damage.inflict(path);
        assert_eq!(site.run(), Ok(()), "{damage:?} {path:?}");
        assert_ne!(folder(), damaged, "{damage:?} {path:?}");
    }
    assert!(children(&site.path("store/tmp")).is_empty());
}

#[test]
#[ignore = "boots twice"]
fn rot_never_gets_into_a_snapshot_and_a_build_finds_it() {
    let (site, store) = imported("");
    for path in large_files(&store) {
        Damage::Rot.inflict(&path);
        assert!(site.run().unwrap_err().contains("does not match its digest"), "{path:?}");
        site.succeed(IMPORT);
    }
    site.run().unwrap();

    let [disk, _] = large_files(&store);
    Damage::Rot.inflict(&disk);
    assert!(!site.call(&["image", "build", "tiny"]).status.success());
    assert!(site.run().unwrap_err().contains("does not match its digest"));

    let memory = files(&store.path().join("snapshots")).remove(0);
    Damage::Rot.inflict(&memory);
    let rotten = memory.metadata().unwrap().ino();
    site.succeed(BUILD_ALL);
    assert_ne!(memory.metadata().unwrap().ino(), rotten);
    site.run().unwrap();
}
