//! A job's files in, and its changes out.

use std::time::Duration;

use oncevm_executor::{Changes, Job, Mode, Status};
use serde_json::json;

use crate::support::*;

fn changes(status: Status, job: Job) -> Changes {
    run_expecting(status, job.diff()).changes.unwrap()
}

#[test]
#[ignore = "works on many files"]
fn every_kind_of_change_comes_back_and_nothing_else() {
    let script = r"
        echo new > added; echo more >> edited; rm deleted; chmod 755 mode; ln -s edited link
        printf 'a\377\0' > binary; touch untouched; cp same copy; mv copy same; mkfifo fifo
        rm -r folder; mkdir folder; echo kept > folder/kept; rm replaced; mkdir replaced
        echo outside > /tmp/outside; echo a > $'odd\xff'; echo a > /dev/shm/not-a-file-of-the-root";
    let given = ["edited", "deleted", "mode", "untouched", "same", "folder/gone", "replaced"];
    let job = given.iter().fold(job("bash", script), |job, name| job.file(name, "old\n"));
    let run = run_expecting(Status::Ok, job.file("folder/kept", "kept\n").diff());
    let expected = [
        "Added File /tmp/outside",
        "Added File /workspace/added",
        "Added File /workspace/binary",
        "Deleted File /workspace/deleted",
        "Modified File /workspace/edited",
        "Deleted File /workspace/folder/gone",
        "Added Symlink /workspace/link",
        "Modified File /workspace/mode",
        "Added File /workspace/odd\u{fffd}",
        "Modified Directory /workspace/replaced",
    ];
    assert_eq!(summary(run.changes.as_ref().unwrap()), expected);
    let response = serde_json::to_value(&run).unwrap();
    let listed = &response["changes"];
    assert_eq!(listed[2]["base64"], "Yf8A");
    assert_eq!(listed[4]["text"], "old\nmore\n");
    assert_eq!(listed[6]["target"], "edited");
    assert_eq!(listed[7]["mode"], 0o755);
    assert_eq!(listed[8]["path_base64"], "L3dvcmtzcGFjZS9vZGT/");
    assert_eq!(response["changes_truncated"], false);
}

/// A diff skips directories that look unchanged, and takes a job's own files on trust as it writes them.
#[test]
fn a_diff_finds_changes_that_move_no_time_and_directories_that_were_swapped() {
    let through_a_mapping = "import mmap, os
with open('a', 'r+b') as file: memory = mmap.mmap(file.fileno(), 0)
memory[0] = memory[1]";
    let swapped =
        "import os; os.rename('d', 'e'); os.makedirs('d/d'); open('d/d/a', 'w').write('old')";
    let at_once = "import os; os.rename('a', 'b'); os.mkdir('/home/user/c')";
    for (code, given, expected) in [
        ("pass", "a", &[][..]),
        ("pass", "main.py", &[]),
        (through_a_mapping, "a", &["Modified File /workspace/a"]),
        (
            at_once,
            "a",
            &[
                "Added Directory /home/user/c",
                "Deleted File /workspace/a",
                "Added File /workspace/b",
            ],
        ),
        (
            swapped,
            "d/d/a",
            &[
                "Added Directory /workspace/e",
                "Added Directory /workspace/e/d",
                "Added File /workspace/e/d/a",
            ],
        ),
    ] {
        assert_eq!(
            summary(&changes(Status::Ok, python(code).file(given, "old"))),
            expected,
            "{code}"
        );
    }
}

#[test]
#[ignore = "starts each language"]
fn each_language_uses_its_files_and_leaves_no_trace_of_ours() {
    for (language, code, name, text) in [
        ("python", "import csv\ndef handler(n): return n * csv.TWO", "csv.py", "TWO = 2"),
        (
            "js",
            "import { two } from './lib.js'; export const handler = (n) => n * two",
            "lib.js",
            "export const two = 2",
        ),
        ("ruby", "require_relative 'lib'; def handler(n) = n * TWO", "lib.rb", "TWO = 2"),
        ("bash", ". ./lib; echo $(($(<$ONCEVM_INPUTS) * two)) > $ONCEVM_RESULT", "lib", "two=2"),
        (
            "go",
            "package p; import \"os\"; func Handler(n int) (int, error) { b, e := os.ReadFile(\"two\"); return n * len(b), e }",
            "two",
            "ab",
        ),
    ] {
        let job =
            job(language, code).file(name, text).file("package.json", r#"{"type": "module"}"#);
        let run = run_expecting(Status::Ok, job.inputs(json!(21)).diff());
        let mut left = summary(&run.changes.unwrap());
        left.retain(|line| !line.contains("__pycache__"));
        assert_eq!((run.result, left), (Some(json!(42)), vec![]), "{language}");
    }
}

#[test]
#[ignore = "works on files"]
fn a_job_with_files_handles_input_errors_and_exits_like_any_other() {
    let with_file = |code: &str| python(code).file("a", "");
    let echo = with_file("import sys; print(len(sys.stdin.read()), 'x' * 200_000)");
    let run = run_expecting(Status::Ok, echo.stdin(vec![b'a'; 300_000]).output_bytes(100_000));
    assert!(run.stdout.starts_with("300000 xx"));
    assert_eq!((run.stdout.len(), run.stdout_truncated), (100_000, true));
    assert_eq!(error_kind(&run_expecting(Status::Error, with_file("1 / 0"))), "ZeroDivisionError");
    assert_eq!(run_expecting(Status::Signaled, with_file("import os; os.abort()")).signal, Some(6));
    let tool = command("python", ["./tool"]).file_with_mode("tool", "#!/bin/sh\nls", 0o755);
    assert_eq!(output(tool), "tool\n");

    let run = EXECUTOR.run_attached(with_file("while True: print(1)"), cancel_on_output()).unwrap();
    assert_eq!(run.status, Status::Cancelled);
}

#[test]
#[ignore = "starts processes"]
fn after_a_failure_or_a_timeout_everything_is_dead_and_the_diff_is_taken() {
    let failed = changes(Status::Error, python("open('a', 'w').write('1'); exit(3)"));
    assert_eq!(summary(&failed), ["Added File /workspace/a"]);

    // A writer that was still alive would be further along in the last file than in the first.
    let code = "import os, time\n\
                open('b', 'wb').truncate(1_000_000)\n\
                if os.fork(): time.sleep(1000)\n\
                os.setsid()\n\
                files = [open(name, 'wb', 0) for name in 'ac']\n\
                while True: [file.write(b'.') for file in files]";
    let attempt =
        |seconds| changes(Status::Timeout, python(code).wall_time(Duration::from_secs(seconds)));
    let late = [5, 20, 80].into_iter().map(attempt).find(|it| it.list.len() == 3).unwrap();
    let [first, last] = [0, 2].map(|index| late.list[index].size);
    assert!(!late.is_truncated && (last..=last + 1).contains(&first), "{first} {last}");
}

#[test]
#[ignore = "works on many files"]
fn a_diff_past_a_ceiling_says_so() {
    let executor = with_ceilings(|it| (it.changes, it.changes_bytes) = (3, 1000));
    let diff = |script| executor.run(job("bash", script).diff()).unwrap().changes.unwrap();

    let large = diff("head -c 1001 /dev/zero > a; echo b > b");
    let kept: Vec<_> = large.list.iter().map(|it| (it.size, it.content.is_some())).collect();
    assert_eq!((large.is_truncated, kept), (true, vec![(1001, false), (2, true)]));
    let crowded = diff("head -c 600 /dev/zero | tee /tmp/a > a");
    assert_eq!(Vec::from_iter(crowded.list.iter().map(|it| it.content.is_some())), [false, true]);
    let [fits, many] = ["touch a b c", "touch a b c d"].map(diff);
    assert_eq!([fits, many].map(|it| (it.is_truncated, it.list.len())), [(false, 3), (true, 3)]);
}

#[test]
#[ignore = "starts each language"]
fn a_file_that_a_finished_program_left_open_does_not_interrupt_its_changes() {
    for (language, code) in [
        ("python", "import os; os.write(os.open('a', os.O_WRONLY), b'new')"),
        ("javascript", "const fs = require('fs'); fs.writeSync(fs.openSync('a', 'w'), 'new')"),
        ("ruby", "$file = File.open('a', 'w'); $file.syswrite('new')"),
    ] {
        for mode in [Mode::Script, Mode::Cell] {
            let changes = changes(Status::Ok, job(language, code).mode(mode).file("a", "old"));
            assert!(changes.list.len() == 1 && !changes.is_interrupted, "{language}: {changes:?}");
        }
    }
}
