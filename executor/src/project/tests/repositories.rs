//! Compares what is copied, and what a patch holds, with what Git does.

use std::collections::BTreeSet;

use super::*;

/// Overrides the Git settings of whoever runs the tests.
fn init(root: &Path, options: &[&str]) {
    git(root, &[&["init", "-q"], options].concat(), b"");
    for (key, value) in [("core.excludesFile", "/dev/null"), ("core.autocrlf", "false")] {
        set(root, key, value);
    }
}

fn set(root: &Path, key: &str, value: &str) {
    git(root, &["config", key, value], b"");
}

fn copied(root: &Path) -> BTreeSet<String> {
    let entries = Project::open(root).unwrap().entries;
    let files = entries.into_iter().filter(|(_, stamp)| *stamp != Stamp::Directory);
    files.map(|(path, _)| path.to_str().unwrap().into()).collect()
}

fn seen_by_git(root: &Path) -> BTreeSet<String> {
    let listed = git(root, &["ls-files", "-zco", "--exclude-standard"], b"");
    listed.split_terminator('\0').map(String::from).collect()
}

#[test]
fn each_pattern_leaves_out_what_it_does_in_git() {
    let names =
        "a.js|a.map|a.{js,map}|{|}|a,b|[|]|[a|a|b|z|A|1|-|!|^|\\|a b|a |Icon|Icon\r|d/a|d/e/a|é";
    let root = directory(&Vec::from_iter(names.split('|').map(|name| (name, &b""[..]))));
    init(root.path(), &[]);
    let patterns = "*.{js,map}|{|}|\\{|a,b|[|[a|[]]|[!]]|[a-z]|[z-a]|[!a-b]|[^a]|[a-]|[-a]|[\\!]|[\\^!]\
        |[\\]a]|[\\\\]|[[:digit:][:upper:]]|[[:punct:]]|[![:alpha:]]|[[:no:]]|[[:a]|[a-c-z]|[{]|a\\ |a  \
        |a\\|Icon\r\r|Icon[\r]|[é][é]|d/**|**/a|d/*/a|/a|*\n!*/\n!a|#[";
    for pattern in patterns.split('|') {
        fs::write(root.path().join(".gitignore"), format!("{pattern}\n")).unwrap();
        assert_eq!(copied(root.path()), seen_by_git(root.path()), "{pattern:?}");
    }
}

#[test]
fn a_tracked_file_is_copied_and_changed_whatever_the_ignore_files_say() {
    let root = directory(&[
        (".gitignore", b"*.log\nbuild/\n"),
        ("mine", b"*.SWP\n"),
        ("a.swp", b""),
        ("app/tracked.log", b""),
        ("app/gone.log", b""),
        ("app/other.log", b""),
        ("app/build/.gitignore", b"!*\n"),
        ("app/build/deep/tracked", b""),
        ("app/build/deep/other", b""),
    ]);
    let root = root.path();
    init(root, &[]);
    set(root, "core.excludesFile", "mine");
    set(root, "core.ignoreCase", "yes");
    git(root, &["add", "-f", "app/tracked.log", "app/gone.log", "app/build/deep/tracked"], b"");
    assert_eq!(copied(root), seen_by_git(root));
    assert!(!copied(root).contains("a.swp"));

    fs::remove_file(root.join("app/gone.log")).unwrap();
    assert_eq!(Vec::from_iter(copied(&root.join("app"))), ["build/deep/tracked", "tracked.log"]);
    let project = Project::open(root.join("app")).unwrap();
    let names = ["tracked.log", "gone.log", "build/deep/tracked", "build/deep/new", "build/x/y"];
    let left_out = names.map(|name| project.leaves_out(&file(name, b"")));
    assert_eq!(left_out, [false, false, false, true, true]);
}

#[test]
fn a_repository_inside_another_has_only_its_own_rules() {
    let root = directory(&[
        (".gitignore", b"*.log\n"),
        ("inner/.gitignore", b"*.o\n"),
        ("inner/a.log", b""),
        ("inner/a.o", b""),
        ("inner/tracked.o", b""),
    ]);
    let inner = root.path().join("inner");
    init(root.path(), &[]);
    init(&inner, &[]);
    git(&inner, &["add", "-f", "tracked.o"], b"");
    let expected = [".gitignore", "inner/.gitignore", "inner/a.log", "inner/tracked.o"];
    assert_eq!(Vec::from_iter(copied(root.path())), expected);
}

#[test]
fn a_repository_runs_no_program_and_a_broken_one_is_named() {
    let top = directory(&[(".gitattributes", b"* filter=mine diff=mine\n"), ("a", b"old")]);
    let root = top.path();
    init(root, &[]);
    git(root, &["add", "."], b"");
    let trace = format!("touch {}/ran; false", root.display());
    for key in ["core.fsmonitor", "core.pager", "filter.mine.clean", "diff.mine.textconv"] {
        set(root, key, &trace);
    }
    assert_refused(
        Project::open(root).unwrap().patch(&changes([file("a", b"new")])),
        "filter=mine",
    );
    assert!(!root.join("ran").exists());
    git(root, &["ls-files"], b"");
    assert!(root.join("ran").exists(), "plain git starts the monitor");

    fs::write(root.join(".git/index"), "damaged").unwrap();
    let error = Project::open(root).unwrap_err().to_string();
    assert!(error.contains("Git repository") && error.contains("index"), "{error}");
}

/// Makes a patch that edits one file and deletes another, and has Git apply it.
fn assert_patch_applies(root: &Path, old: &[u8], new: &[u8]) {
    for name in ["edited", "gone"] {
        fs::write(root.join(name), old).unwrap();
    }
    let list = [file("edited", new), deleted("gone", FileKind::File)];
    let patch = Project::open(root).unwrap().patch(&changes(list)).unwrap();
    git(root, &["apply", "--whitespace=nowarn"], &patch);
    assert_eq!(fs::read(root.join("edited")).unwrap(), new);
    assert!(!root.join("gone").exists());
}

#[test]
fn a_patch_applies_however_git_converts_line_endings() {
    for (attributes, autocrlf, format) in [
        ("* eol=crlf", "false", "sha1"),
        ("* text eol=crlf", "false", "sha256"),
        ("* text=auto eol=crlf", "false", "sha1"),
        ("* text", "false", "sha1"),
        ("* -text eol=crlf", "true", "sha1"),
        ("", "true", "sha1"),
        ("", "input", "sha1"),
    ] {
        let root = directory(&[(".gitattributes", attributes.as_bytes())]);
        init(root.path(), &["--object-format", format]);
        set(root.path(), "core.autocrlf", autocrlf);
        for start in ["plain", "\x1b[1m", "\x1b\r", "\x1b\x01", "\0"] {
            let [old, new] = ["old", "new"].map(|word| format!("{start}a\r\n{word}\r\n"));
            assert_patch_applies(root.path(), old.as_bytes(), new.as_bytes());
        }
    }
}

#[test]
fn a_patch_of_a_git_lfs_file_applies() {
    // What `git lfs clean` prints.
    let clean = r#"cat > .git/in; printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s\n' \
        $(sha256sum < .git/in | cut -c-64) $(wc -c < .git/in)"#;
    let root =
        directory(&[(".gitattributes", b"* filter=lfs -text\n"), (".git/clean", clean.as_bytes())]);
    init(root.path(), &[]);
    for (key, command) in [("clean", "sh .git/clean"), ("smudge", "cat")] {
        set(root.path(), &format!("filter.lfs.{key}"), command);
    }
    assert_patch_applies(root.path(), b"\0old", b"\0new");
    assert_patch_applies(root.path(), b"a,b\nold\n", b"a,b\nnew\n");
}

#[test]
fn a_conversion_that_would_spoil_a_patch_is_named() {
    for attribute in ["ident", "working-tree-encoding=UTF-16"] {
        let line = format!("a {attribute}\nb filter=unknown\n");
        let root =
            directory(&[(".gitattributes", line.as_bytes()), ("a", b"$Id: 1 $"), ("b", b"old")]);
        init(root.path(), &[]);
        let project = Project::open(root.path()).unwrap();
        assert_refused(project.patch(&changes([file("a", b"new")])), attribute);
        git(root.path(), &["apply"], &project.patch(&changes([file("b", b"new")])).unwrap());
    }
}

#[test]
fn a_new_file_that_git_would_encode_again_is_named() {
    let root = directory(&[(".gitattributes", b"*.ps1 text working-tree-encoding=UTF-16LE\n")]);
    init(root.path(), &[]);
    let patch = Project::open(root.path()).unwrap().patch(&changes([file("a.ps1", b"h\0i\0")]));
    assert!(patch.unwrap_err().to_string().contains("working-tree-encoding=UTF-16LE"));
}

#[test]
fn a_dot_git_that_is_no_repository_leaves_its_directory_an_ordinary_one() {
    let root = directory(&[("fixture/.git/HEAD", b"ref: refs/heads/main\n"), ("fixture/a", b"")]);
    init(root.path(), &[]);
    assert!(Project::open(root.path()).unwrap().entries.contains_key(Path::new("fixture/a")));
}
