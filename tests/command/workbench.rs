use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

const EDIT: &str = r"ls -A; echo more >> main.sh.txt; rm old; printf '\0' > new; touch a.log";

fn project() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for name in ["main.sh.txt", "main.sh", "old", "secret.log"] {
        fs::write(dir.path().join(name), "ours\n").unwrap();
    }
    fs::write(dir.path().join(".gitignore"), "*.log\n").unwrap();
    git(dir.path(), &["init", "-q"], "");
    dir
}

fn git(dir: &Path, arguments: &[&str], input: &str) {
    finish(Command::new("git").args(arguments).current_dir(dir), input).assert(0, "");
}

fn within(dir: &TempDir, arguments: &[&str], input: &str) -> Finished {
    finish(oncevm(arguments).current_dir(dir).env("TMPDIR", dir.path()), input)
}

fn apply(dir: &TempDir, script: &str) -> Finished {
    within(dir, &["run", "bash", "-t", "10m", "--dir", ".", "--apply", "-c", script], "")
}

#[track_caller]
fn assert_edited(dir: &TempDir) {
    let read = |name| fs::read_to_string(dir.path().join(name)).ok();
    let found = ["main.sh.txt", "main.sh", "new", "old", "a.log"].map(read);
    let expected = [Some("ours\nmore\n"), Some("ours\n"), Some("\0"), None, None];
    assert_eq!(found.each_ref().map(Option::as_deref), expected);
}

#[test]
#[ignore = "starts processes"]
fn a_projects_changes_come_back_as_a_patch_or_in_place() {
    let [patched, applied] = [(); 2].map(|()| project());
    let run = ["run", "bash", "-t", "10m", "--dir", ".", "-c", EDIT];
    let finished = within(&patched, &[&run[..], &["--patch", "-"]].concat(), "");
    assert!(finished.stderr.contains("left out \"/workspace/a.log\""), "{finished:?}");
    git(patched.path(), &["apply"], &finished.stdout);
    assert_edited(&patched);

    let finished = within(&applied, &[&run[..], &["--apply", "--diff"]].concat(), "");
    finished.assert(0, ".gitignore\n_oncevm_main.sh\nmain.sh\nmain.sh.txt\nold\n");
    assert!(finished.stderr.contains("deleted  /workspace/old"), "{finished:?}");
    assert_edited(&applied);
}

#[test]
#[ignore = "starts processes"]
fn changes_that_are_refused_are_kept_in_a_file() {
    let dir = project();
    let hook = "mkdir -p .git/hooks; touch .git/hooks/pre-commit; rm old";
    let finished = apply(&dir, hook);
    finished.assert_refused("it is in .git");
    assert!(kept_file(&finished).contains("pre-commit") && dir.path().join("old").exists());

    call(&["run", "bash", "-c", "", "--apply"]).assert_refused("--dir");
    call(&["run", "bash", "-c", "", "--dir", "/no/such"])
        .assert_refused("cannot open \"/no/such\"");
    within(&dir, &["run", "bash", "-c", "", "--dir", ".", "--patch", "no/p"], "")
        .assert_refused("no/p");
    within(&dir, &["run", "bash", "-t", "10m", "-f", "a/b=old", "-c", "cat a/b"], "")
        .assert(0, "ours\n");
}

#[test]
#[ignore = "starts processes"]
fn a_shell_has_a_real_terminal_or_reads_its_commands() {
    let arguments = ["-c", include_str!("terminal.py"), ONCEVM];
    finish(Command::new("python3").args(arguments), "").assert(0, "7\n");

    let dir = project();
    let finished =
        within(&dir, &["shell", "bash", "--dir", ".", "--apply"], &format!("{EDIT}; exit 3"));
    assert_eq!(finished.code, 3, "{finished:?}");
    assert_edited(&dir);
}

/// The file that the last line of standard error names.
fn kept_file(finished: &Finished) -> String {
    let path = finished.stderr.trim().rsplit(' ').next().unwrap();
    fs::read_to_string(path).unwrap_or_else(|_| panic!("no file is named in {finished:?}"))
}

#[test]
#[ignore = "starts processes"]
fn a_killed_program_writes_nothing_back_and_its_changes_are_kept() {
    let assert_withheld = |dir: &TempDir, finished: &Finished, code| {
        assert_eq!(finished.code, code, "{finished:?}");
        assert_eq!(fs::read_to_string(dir.path().join("old")).unwrap(), "ours\n");
        git(dir.path(), &["apply"], &kept_file(finished));
        assert_eq!(fs::read_to_string(dir.path().join("old")).unwrap(), "");
    };
    let (run, script) = (["run", "bash", "--dir", ".", "--apply"], ": > old; kill -s KILL $$");
    let shell = ["shell", "bash", "--dir", ".", "--apply"];
    let ample = [&run[..], &["-t", "10m"]].concat();
    let (json, plain) = (["--json", "-c", script], ["-c", script]);
    for (arguments, code) in [
        ([&ample[..], &plain].concat(), 137),
        ([&ample[..], &json].concat(), 125),
        (shell.to_vec(), 137),
    ] {
        let dir = project();
        assert_withheld(&dir, &within(&dir, &arguments, script), code);
    }

    // The program exits, and leaves a process that has yet to write the file.
    let script = "exec 3> old; sleep 1000 &";
    for arguments in [&[&ample[..], &["-c", script]].concat()[..], &shell] {
        let dir = project();
        assert_withheld(&dir, &within(&dir, arguments, script), 125);
    }

    // With nobody to read its output, it is cancelled.
    let (dir, (_, closed)) = (project(), std::io::pipe().unwrap());
    let mut command = oncevm(&[&ample[..], &["-c", ": > old; while :; do echo on; done"]].concat());
    command.current_dir(&dir).env("TMPDIR", dir.path()).stdout(closed);
    assert_withheld(&dir, &command.output().unwrap().into(), 141);

    // The limit may also pass before the file is opened.
    let dir = project();
    let late = [&run[..], &["-t", "3s", "-c", ": > old; echo opened; sleep 1000"]].concat();
    let finished = within(&dir, &late, "");
    assert_eq!(finished.code, 124, "{finished:?}");
    assert_eq!(fs::read_to_string(dir.path().join("old")).unwrap(), "ours\n");
    if finished.stdout == "opened\n" {
        assert_withheld(&dir, &finished, 124);
    }
}

#[test]
#[ignore = "starts processes"]
fn what_moves_to_an_ignored_name_is_written_back_or_kept() {
    let dir = project();
    let script = "mv old old.log; mv main.sh.txt edited.log; echo more >> edited.log";
    fs::write(dir.path().join("old"), "only copy\n").unwrap();
    let finished = apply(&dir, script);
    finished.assert(0, "");
    assert_eq!(fs::read_to_string(dir.path().join("old.log")).unwrap(), "only copy\n");
    let kept = finished.stderr.lines().find_map(|line| line.split_once("They are in ")).unwrap().1;
    assert!(fs::read_to_string(kept).unwrap().contains(r#""ours\nmore\n""#));
}

#[test]
#[ignore = "starts processes"]
fn a_wildcard_moves_the_projects_main_file_and_never_the_source() {
    let dir = project();
    let script = "mkdir to; mv *.sh to; exec 3> new.txt 4>> old; echo more >&4; sleep 1000 &";
    apply(&dir, script).assert(0, "");
    let moved = fs::read_dir(dir.path().join("to")).unwrap().map(|it| it.unwrap().file_name());
    assert_eq!(Vec::from_iter(moved), ["main.sh"]);
    assert!(!dir.path().join("main.sh").exists());
    // A leftover process that has a new file open, or is appending to one, does not block the
    // write-back.
    assert_eq!(fs::read_to_string(dir.path().join("old")).unwrap(), "ours\nmore\n");
}
