//! Applying a guest's diff to the baseline must reproduce the guest's tree, whatever it changed.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use oncevm_executor::{Job, Project, SandboxSpec};

use crate::support::*;

/// Each path's kind and mode, and its content or target.
fn read_tree(root: &Path, below: &Path, into: &mut BTreeMap<PathBuf, (u32, Vec<u8>)>) {
    for entry in fs::read_dir(root.join(below)).unwrap().map(Result::unwrap) {
        let (path, metadata) = (below.join(entry.file_name()), entry.metadata().unwrap());
        let target = fs::read_link(entry.path()).map(|it| it.into_os_string().into_vec());
        let bytes = target.or_else(|_| fs::read(entry.path())).unwrap_or_default();
        if metadata.is_dir() {
            read_tree(root, &path, into);
        }
        into.insert(path, (metadata.permissions().mode(), bytes));
    }
}

#[test]
#[ignore = "works on many files"]
fn applying_the_diff_to_the_baseline_gives_the_guests_tree() {
    let seeds: u32 = std::env::var("ONCEVM_DIFF_SEEDS").map_or(6, |it| it.parse().unwrap());
    let (ours, mut changed) = (tempfile::tempdir().unwrap(), 0);
    // Each round's tree is the next one's baseline.
    for seed in 0..seeds {
        let project = Project::open(ours.path()).unwrap();
        let sandbox = EXECUTOR.sandbox(SandboxSpec::new("python").project(&project)).unwrap();
        let shuffle =
            Job::exec(["python3", "-c", include_str!("../cases/shuffle.py"), &seed.to_string()]);
        let run = succeeded(run_in(&sandbox, shuffle.diff()));
        changed += project.apply(&run.changes.unwrap()).unwrap();

        // The guest's own tar is an independent check, which shares no code with the diff.
        stdout_of(&sandbox, "tar --hard-dereference -cf /tmp/tree.tar .");
        let theirs = tempfile::tempdir().unwrap();
        tar::Archive::new(sandbox.read_file("/tmp/tree.tar").unwrap())
            .unpack(theirs.path())
            .unwrap();
        let [applied, actual] = [&ours, &theirs].map(|dir| {
            let mut tree = BTreeMap::new();
            read_tree(dir.path(), "".as_ref(), &mut tree);
            tree
        });
        assert!(applied == actual, "seed {seed}: {:?} {:?}", applied.keys(), actual.keys());
    }
    assert!(changed > 3 * seeds as usize);
}
