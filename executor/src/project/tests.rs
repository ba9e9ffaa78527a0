//! Changes that a hostile guest could send, tested against real directories and Git.

use std::fmt::Debug;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::*;

mod history;
mod repositories;
mod write_back;

fn directory(files: &[(&str, &[u8])]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match bytes.strip_prefix(b"-> ") {
            Some(target) => symlink(str::from_utf8(target).unwrap(), path).unwrap(),
            None => fs::write(path, bytes).unwrap(),
        }
    }
    directory
}

fn change(path: &str, kind: FileKind) -> Change {
    let (path, change) = (format!("/workspace/{path}").into(), ChangeKind::Added);
    Change { path, change, kind, mode: 0o644, size: 0, content: None, target: None }
}

fn file(path: &str, bytes: &[u8]) -> Change {
    Change { content: Some(bytes.into()), ..change(path, FileKind::File) }
}

fn link(path: &str, target: &str) -> Change {
    Change { target: Some(target.into()), ..change(path, FileKind::Symlink) }
}

fn deleted(path: &str, kind: FileKind) -> Change {
    Change { change: ChangeKind::Deleted, ..change(path, kind) }
}

fn changes(list: impl Into<Vec<Change>>) -> Changes {
    Changes { list: list.into(), ..Changes::default() }
}

#[track_caller]
fn assert_refused(outcome: Result<impl Debug, Error>, cause: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

/// Each file and link, with whether it is executable.
fn contents(root: &Path) -> BTreeMap<PathBuf, (bool, Vec<u8>)> {
    let project = Project::open_with_ignored(root).unwrap();
    let read = |path: &PathBuf| {
        let whole = root.join(path);
        let target = fs::read_link(&whole).map(|it| format!("-> {}", it.display()).into_bytes());
        let mode = whole.symlink_metadata().unwrap().permissions().mode();
        Some((path.clone(), (mode & 0o100 != 0, target.or_else(|_| fs::read(&whole)).ok()?)))
    };
    project.entries.keys().filter_map(read).collect()
}

fn git(directory: &Path, arguments: &[&str], input: &[u8]) -> String {
    let mut command = Command::new("git");
    command.args(arguments).current_dir(directory).env("GIT_CONFIG_GLOBAL", "/dev/null");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("install git");
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{arguments:?} {}", String::from_utf8_lossy(input));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn ignore_files_count_as_in_git_however_they_were_saved() {
    let top = directory(&[
        (".git/info/exclude", b"private\n"),
        (".gitignore", b"\xef\xbb\xbf*.log\r\nbuild/\r\n[\r\n"),
        ("app/.gitignore", b"!keep.log\n/here\n"),
        ("app/a.log", b""),
        ("app/keep.log", b""),
        ("app/here", b""),
        ("app/private", b""),
        ("app/build/out", b""),
        ("app/src/here", b""),
        ("app/src/.git", b"gitdir: elsewhere"),
        ("app/outside", b"-> /etc"),
    ]);
    let project = Project::open(top.path().join("app")).unwrap();
    let listed: Vec<_> = project.entries.keys().map(|path| path.to_str().unwrap()).collect();
    assert_eq!(listed, [".gitignore", "keep.log", "outside", "src", "src/here"]);

    let elsewhere = Change { path: "/tmp/a".into(), ..file("", b"") };
    let left_out = [file("new.log", b""), file("src/build/a", b""), elsewhere, file("src/a", b"")];
    assert_eq!(left_out.each_ref().map(|it| project.leaves_out(it)), [true, true, true, false]);
    let patch = project.patch(&changes(left_out)).unwrap();
    assert!(patch.starts_with(b"diff --git a/app/src/a b/app/src/a\n"));
}

#[test]
fn git_apply_of_the_patch_gives_the_same_files_as_apply() {
    let long: String = (0..100).map(|line| format!("line {}\n", line % 40)).collect();
    let edited = long.replacen("line 0\n", "", 1).replace("line 20\n", "a\nb\nc\n") + "end";
    let noise: Vec<u8> = (0..5000u32).map(|it| (it * it % 251) as u8).collect();
    let before: &[(&str, &[u8])] = &[
        ("long", long.as_bytes()),
        ("crlf", b"a\r\nb\rc\r\n"),
        ("unended", b"a"),
        ("binary", b"\0old"),
        ("gone binary", b"\0"),
        ("gone empty", b""),
        ("emptied", b"a\n"),
        ("mode only", b"a\n"),
        ("to link", b"a\n"),
        ("to file", b"-> long"),
        ("retargeted", b"-> long"),
        ("to directory", b"a\n"),
        ("link to directory", b"-> kept"),
        ("kept/a", b"kept\n"),
        ("was directory/deep/a", b"a\n"),
    ];
    let changes = changes([
        file("long", edited.as_bytes()),
        file("crlf", b"a\r\nb\rd\r\n"),
        file("unended", b"a\n"),
        file("binary", &noise),
        deleted("gone binary", FileKind::File),
        deleted("gone empty", FileKind::File),
        file("emptied", b""),
        Change { mode: 0o755, ..file("mode only", b"a\n") },
        link("to link", "long"),
        file("to file", b"a\n"),
        link("retargeted", "./kept/a"),
        change("to directory", FileKind::Directory),
        link("to directory/up", "../long"),
        change("link to directory", FileKind::Directory),
        file("link to directory/a", b"new\n"),
        file("was directory", b"\x1b[2J"),
        deleted("was directory/deep", FileKind::Directory),
        deleted("was directory/deep/a", FileKind::File),
        file("new/empty", b""),
        file("-\"é\"\t\\\n name", b"--- a\n\xff\n"),
    ]);
    let [patched, applied] = [(); 2].map(|()| directory(before));
    git(patched.path(), &["init", "-q"], b"");
    let patch = Project::open(patched.path()).unwrap().patch(&changes).unwrap();
    git(patched.path(), &["apply", "--whitespace=nowarn"], &patch);
    assert_eq!(Project::open(applied.path()).unwrap().apply(&changes).unwrap(), changes.list.len());

    let after = contents(applied.path());
    assert_eq!(contents(patched.path()), after);
    assert_eq!(after[Path::new("binary")].1, noise);
    assert_eq!(after[Path::new("kept/a")].1, b"kept\n");
}

#[test]
fn one_harmful_change_keeps_all_from_being_written() {
    let outside = directory(&[("secret", b"old")]);
    let out = format!("-> {}", outside.path().display());
    for (list, cause) in [
        (vec![file("../escape", b"")], "has .."),
        (vec![file("out/secret", b"new")], "behind a link"),
        (vec![link("a", "src"), file("a/b", b"")], "behind a link"),
        (vec![file(".git/hooks/pre-commit", b"")], "in .git"),
        (vec![file("src/.GIT/config", b"")], "in .git"),
        (vec![link("a", "/etc/passwd")], "lead out"),
        (vec![link("src/a", "../..")], "lead out"),
        (vec![link("a", "."), link("b", "a/..")], "lead out"),
        (vec![link("a", ".git/config")], "into .git"),
        (vec![link("src/a", "../out/secret")], "lead out"),
        (vec![file(&"a/".repeat(2000), b"")], "over 128 directories"),
        (vec![file(&"a".repeat(256), b"")], "over 255 bytes"),
        (vec![Change { mode: 0o4755, ..file("a", b"") }], "set-user-ID"),
        (vec![Change { mode: 0o2755, ..file("a", b"") }], "set-user-ID"),
        (vec![change("a", FileKind::Other)], "a device"),
        (vec![change("a", FileKind::File)], "lacks its content"),
        (vec![file("src", b""), deleted("src/code", FileKind::File)], "were not copied"),
        (vec![file("edited", b"theirs")], "has changed here"),
        (vec![file("appeared", b"theirs")], "has changed here"),
    ] {
        let root = directory(&[
            (".gitignore", b"*.o"),
            ("src/code", b""),
            ("src/a.o", b""),
            ("edited", b""),
            ("out", out.as_bytes()),
        ]);
        let project = Project::open(root.path()).unwrap();
        for it in ["edited", "appeared"] {
            fs::write(root.path().join(it), "ours").unwrap();
        }
        let before = contents(root.path());
        assert_refused(project.apply(&changes([vec![file("0 fine", b"")], list].concat())), cause);
        assert_eq!(contents(root.path()), before);
    }
    assert_eq!(fs::read(outside.path().join("secret")).unwrap(), b"old");
}

fn apply_to_links(list: &[Change]) -> Result<usize, Error> {
    let root = directory(&[
        (".git/config", b""),
        ("deep/out", b"-> /"),
        ("deep/git", b"-> ../.git"),
        ("alias", b"-> deep"),
        ("dangling", b"-> absent"),
        ("dangling out", b"-> ../absent"),
        ("loop", b"-> loop"),
        ("waiting", b"-> absent/out"),
    ]);
    Project::open(root.path()).unwrap().apply(&changes(list))
}

#[test]
fn a_link_that_will_stay_inside_or_lead_nowhere_is_written() {
    for list in [
        vec![link("a", "dangling")],
        vec![link("a", "loop")],
        vec![link("a", "b"), link("b", "a/c")],
        vec![change("dangling", FileKind::Directory), link("dangling/a", "b")],
        vec![change("alias", FileKind::Directory), link("alias/a", "out")],
        vec![deleted("deep/out", FileKind::Symlink), link("a", "deep/out")],
    ] {
        assert_eq!(apply_to_links(&list).unwrap(), list.len());
    }
}

#[test]
fn links_that_lead_out_only_together_are_refused() {
    for list in [
        vec![link("a", "b/out"), link("b", "deep")],
        vec![link("a", "b/git/config"), link("b", "alias")],
        vec![link("a", "dangling out")],
        vec![link("absent", "deep")],
        vec![link("a", "deep/out"), Change { kind: FileKind::Directory, ..link("deep", "b") }],
        vec![link("a", "deep/out"), Change { change: ChangeKind::Deleted, ..link("deep", "b") }],
        vec![link("a", &("b/".repeat(1000) + "deep/out")), link("b", ".")],
    ] {
        assert_refused(apply_to_links(&list), "lead out");
    }
}

#[test]
fn what_the_guest_never_saw_is_not_deleted_and_a_truncated_diff_is_refused() {
    let root = directory(&[(".gitignore", b".env"), ("src/a", b""), ("src/.env", b"secret")]);
    let project = Project::open(root.path()).unwrap();
    let all = ["src/a", "src/.env"].map(|path| deleted(path, FileKind::File));
    let all = changes([&all[..], &[deleted("src", FileKind::Directory)]].concat());
    let cut = Changes { is_truncated: true, ..all.clone() };
    assert!(project.apply(&cut).is_err() && project.patch(&cut).is_err());
    let omitted = Change { path: "/tmp/large".into(), ..change("", FileKind::File) };
    let list = [all.list, vec![omitted]].concat();
    let lacking = Changes { is_truncated: true, lacks_only_content: true, ..changes(list) };
    let interrupted = Changes { is_interrupted: true, ..lacking.clone() };
    assert!(project.apply(&interrupted).unwrap_err().to_string().contains("half written"));
    project.apply(&lacking).unwrap();
    let kept = Vec::from_iter(contents(root.path()).into_keys());
    assert_eq!(kept, [".gitignore", "src/.env"].map(PathBuf::from));
}

#[test]
fn a_patch_has_the_edit_and_none_of_the_caches_that_tools_left() {
    let root = directory(&[("app.py", b"old\n")]);
    let changes = changes([
        Change { change: ChangeKind::Modified, ..file("app.py", b"new\n") },
        file(".pytest_cache/.gitignore", b"# Created by pytest automatically.\n*\n"),
        file(".pytest_cache/v/cache/nodeids", b"[]"),
        file("__pycache__/app.cpython-313.pyc", b"\0"),
        file("logs/.gitignore", b"*\n!.gitignore\n"),
    ]);
    let paths = |project: Project| {
        let list = git(root.path(), &["apply", "--numstat"], &project.patch(&changes).unwrap());
        Vec::from_iter(list.lines().map(|line| line.rsplit('\t').next().unwrap().to_owned()))
    };
    assert_eq!(paths(Project::open(root.path()).unwrap()), ["app.py", "logs/.gitignore"]);
    assert_eq!(Project::open(root.path()).unwrap().left_out(&changes).len(), 3);
    assert_eq!(paths(Project::open_with_ignored(root.path()).unwrap()).len(), 5);
}
