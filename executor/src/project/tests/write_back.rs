//! Writing back loses no content and no ownership.

use std::os::unix::fs::lchown;

use super::super::transaction::Transaction;
use super::*;

/// Lists files and directories.
fn paths(root: &Path) -> Vec<PathBuf> {
    Project::open_with_ignored(root).unwrap().entries.into_keys().collect()
}

const BEFORE: &[(&str, &[u8])] =
    &[("edited", b"old"), ("gone", b"old"), ("tree/deep/a", b"old"), ("was file", b"old")];

fn of_every_kind() -> Vec<Change> {
    vec![
        file("edited", b"new"),
        deleted("gone", FileKind::File),
        file("new/deep/a", b"new"),
        link("new/link", "deep"),
        file("tree", b"new"),
        deleted("tree/deep", FileKind::Directory),
        deleted("tree/deep/a", FileKind::File),
        change("was file", FileKind::Directory),
        file("was file/a", b"new"),
    ]
}

#[test]
fn a_change_that_cannot_be_written_leaves_the_project_as_it_was() {
    let root = directory(BEFORE);
    let before = (paths(root.path()), contents(root.path()));
    // It passes every check, comes last, and is refused by the system.
    let list = [of_every_kind(), vec![link("z", "a\0b")]].concat();
    assert_refused(Project::open(root.path()).unwrap().apply(&changes(list)), "cannot write back");
    assert_eq!((paths(root.path()), contents(root.path())), before);

    Project::open(root.path()).unwrap().apply(&changes(of_every_kind())).unwrap();
    let expected =
        ["edited", "new", "new/deep", "new/deep/a", "new/link", "tree", "was file", "was file/a"];
    assert_eq!(paths(root.path()), expected.map(PathBuf::from));
}

#[test]
fn renames_that_were_made_before_a_failure_are_undone() {
    let root = directory(BEFORE);
    let before = (paths(root.path()), contents(root.path()));
    let mut transaction = Transaction::begin(root.path()).unwrap();
    for change in of_every_kind().iter().filter(|it| it.change != ChangeKind::Deleted) {
        transaction.stage(below_workspace(change).unwrap(), change).unwrap();
    }
    for path in ["tree/deep/a", "gone"] {
        transaction.delete(path.as_ref(), false).unwrap();
    }
    for path in transaction.destinations() {
        transaction.put_in_place(&path).unwrap();
    }
    assert_eq!(fs::read(root.path().join("tree")).unwrap(), b"new");
    drop(transaction);
    assert_eq!((paths(root.path()), contents(root.path())), before);
}

#[test]
fn owners_stay_and_what_is_new_belongs_to_the_owner_of_its_directory() {
    let root = directory(BEFORE);
    let owner = |path: &str| {
        root.path().join(path).symlink_metadata().map(|it| (it.uid(), it.gid())).unwrap()
    };
    // These fail except for the superuser, and everything then belongs to the current user.
    let _ = lchown(root.path(), Some(1234), Some(2345));
    let _ = lchown(root.path().join("edited"), Some(3456), Some(4567));
    let (of_root, of_edited) = (owner(""), owner("edited"));
    Project::open(root.path()).unwrap().apply(&changes(of_every_kind())).unwrap();
    assert_eq!(owner("edited"), of_edited);
    assert_eq!(["new", "new/deep", "new/deep/a", "new/link"].map(owner), [of_root; 4]);
}

#[test]
fn a_file_that_is_moved_to_an_ignored_name_goes_there() {
    let before: &[(&str, &[u8])] = &[
        (".gitignore", b"*.bak\nbuild/\n"),
        ("notes", b"only copy\n"),
        ("plan", b"another\n"),
        ("taken.bak", b"ours\n"),
    ];
    let all = changes([
        file("build/deep/plan", b"another\n"),
        file("build/output", b"new\n"),
        deleted("notes", FileKind::File),
        file("notes.bak", b"only copy\n"),
        deleted("plan", FileKind::File),
    ]);
    let [patched, applied] = [(); 2].map(|()| directory(before));
    git(patched.path(), &["apply"], &Project::open(patched.path()).unwrap().patch(&all).unwrap());
    let project = Project::open(applied.path()).unwrap();
    assert_eq!(project.left_out(&all), [&all.list[1]]);

    let onto_ours = changes([deleted("notes", FileKind::File), file("taken.bak", b"only copy\n")]);
    assert_refused(project.apply(&onto_ours), "would replace an ignored file");
    let too_large = Change { size: 10, ..change("notes.bak", FileKind::File) };
    assert_refused(
        project.apply(&changes([deleted("notes", FileKind::File), too_large])),
        "lacks its content",
    );
    project.apply(&all).unwrap();
    let after = contents(applied.path());
    assert_eq!(contents(patched.path()), after);
    let expected = [".gitignore", "build/deep/plan", "notes.bak", "taken.bak"];
    assert_eq!(Vec::from_iter(after.into_keys()), expected.map(PathBuf::from));
}

#[test]
fn a_link_that_was_not_copied_cannot_be_led_out_either() {
    for (name, target) in [
        ("ignored", "-> next/../secret"),
        ("build/deep/link", "-> ../../next/../secret"),
        (".git/hooks/pre-commit", "-> ../../next/../secret"),
        ("out already", "-> next/../../secret"),
    ] {
        let root = directory(&[(".gitignore", b"ignored\nbuild/\n"), (name, target.as_bytes())]);
        let project = Project::open(root.path()).unwrap();
        let error = project.apply(&changes([link("next", ".")])).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains("lead out"), "{error}");
        project.apply(&changes([link("other", ".")])).unwrap();
    }
}

#[test]
fn a_directory_that_is_moved_to_an_ignored_name_keeps_its_empty_files_and_duplicates() {
    let files: [(&str, &[u8]); 3] =
        [("pkg/a", b"same"), ("pkg/b", b"same"), ("pkg/sub/empty", b"")];
    let root = directory(&[&files[..], &[(".gitignore", b"build/\n")]].concat());
    let added = files.map(|(path, content)| file(&format!("build/{path}"), content));
    let removed = files.map(|(path, _)| deleted(path, FileKind::File));
    Project::open(root.path()).unwrap().apply(&changes([added, removed].concat())).unwrap();
    for (path, content) in files {
        assert_eq!(fs::read(root.path().join("build").join(path)).unwrap(), content);
    }
}
