//! `oncevm judge`.

use std::fs;
use std::io::{BufRead, BufReader};

use oncevm_test_support::{processes, wait_until};
use tempfile::TempDir;

use crate::support::{Finished, finish, oncevm};

const SUM: &str = "import sys\nprint(sum(map(int, sys.stdin.read().split('\\n')[0].split(' '))))";

fn directory(files: &[(&str, &str)]) -> TempDir {
    let directory = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(directory.path().join(name), text).unwrap();
    }
    directory
}

fn judge(directory: &TempDir, flags: &[&str]) -> Finished {
    let mut command = oncevm(&["judge", "a.py", "--cases", ".", "--timeout", "10m"]);
    finish(command.args(flags).current_dir(directory), "")
}

#[test]
fn files_as_people_save_them_are_judged_in_natural_order() {
    let cases = directory(&[
        ("a.py", SUM),
        ("10.in", "\u{feff}5 5\r\n"),
        ("10.out", "\u{feff}10\r\n"),
        ("2.in", "1 1"),
        ("2.ANS", "2"),
    ]);
    let done = judge(&cases, &["--compare", "exact"]);
    let ends = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        format!("{} {}", words[0], words[words.len() - 1])
    };
    let rows = Vec::from_iter(done.stdout.lines().map(ends));
    assert_eq!(rows, ["VERDICT CASE", "accepted 2", "accepted 10", "2 accepted"], "{done:?}");
    assert_eq!(done.code, 0);
    assert_eq!(judge(&cases, &["--json"]).json()["cases"][1]["name"], "10");

    fs::write(cases.path().join("3.in"), "").unwrap();
    judge(&cases, &[]).assert_refused(r#"has no .out or .ans file for "3.in""#);
}

#[test]
fn a_failure_is_explained_and_cannot_write_to_the_terminal() {
    let cases = directory(&[
        ("a.py", "exec(input())"),
        ("1.in", r"print('a\nb\x1b[2J')"),
        ("1.out", "a\nb\n"),
        ("2.in", r"raise ValueError('\x1b[1A')"),
        ("2.out", ""),
    ]);
    let done = judge(&cases, &[]);
    for part in [
        r#"line 2: expected "b", but got "b\u{1b}[2J""#,
        "\n  | Traceback",
        "0 of 2 accepted, 1 error, 1 wrong_answer\n",
    ] {
        assert!(done.stdout.contains(part), "{done:?}");
    }
    assert!(done.code == 1 && !done.stdout.contains('\x1b'), "{done:?}");
}

#[test]
fn killing_the_command_leaves_no_process_and_no_file() {
    let code = "import time; time.sleep(int(input()))";
    let cases =
        directory(&[("a.py", code), ("1.in", "0"), ("1.out", ""), ("2.in", "1000"), ("2.out", "")]);
    let mut child = oncevm(&["judge", "a.py", "--cases", "."]).current_dir(&cases).spawn().unwrap();
    let mut rows = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(rows.nth(1).unwrap().unwrap().starts_with("accepted"));
    let left = [processes::children(child.id()), processes::workers(child.id())].concat();
    let open = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten();
    let open = open.flat_map(|fd| fs::read_link(fd.path())).map(|it| it.display().to_string());
    let own = Vec::from_iter(open.filter(|path| path.contains("/store/tmp/")));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(!own.is_empty() && own.iter().all(|path| path.ends_with("(deleted)")), "{own:?}");
    let is_alive =
        |pid: &u32| processes::status(*pid, "State").is_some_and(|it| !it.starts_with('Z'));
    wait_until(|| !left.iter().any(is_alive));
}
