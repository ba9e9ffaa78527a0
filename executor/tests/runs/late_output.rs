//! What timers and threads do after the last statement of their cell.

use std::time::Duration;

use oncevm_executor::{Job, Mode, Run, Sandbox, Status};
use serde_json::json;

use crate::support::*;

fn only_cell(language: &str, code: &str) -> Job {
    job(language, code).mode(Mode::Cell)
}

/// Runs a cell that leaves work waiting for the file `go`, and waits until that has made `done`.
fn work_between_cells(sandbox: &Sandbox, code: &str) {
    let run = cell(sandbox, code);
    assert_eq!((run.status, &*run.stdout), (Status::Ok, ""), "{run:?}");
    sandbox.write_file("go", &b""[..]).unwrap();
    while !sandbox.list("").unwrap().iter().any(|entry| entry.path.ends_with("done")) {
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn displayed(run: &Run) -> Vec<&str> {
    run.displays.iter().filter_map(|display| display.text()).collect()
}

#[test]
fn a_javascript_run_waits_for_its_cells_timers_but_not_for_its_server() {
    let code = "
        async function main() {
          await new Promise((resume) => setTimeout(resume, 1000));
          console.log('late');
          display('shown');
        }
        require('node:net').createServer().listen(8000);
        main();
        42";
    let run = run_expecting(Status::Ok, only_cell("javascript", code));
    assert_eq!((&*run.stdout, &*run.stderr, displayed(&run)), ("late\n", "", vec!["shown"]));
    assert_eq!(run.result, Some(json!(42)));

    let failed =
        run_expecting(Status::Error, only_cell("javascript", "setTimeout(() => null.a, 500); 1"));
    assert_eq!(error_kind(&failed), "TypeError");
}

#[test]
fn a_ruby_run_waits_for_its_cells_threads_and_runs_its_exit_hooks() {
    let code = "
        at_exit { puts 'hook' }
        Thread.new { Queue.new.pop }
        Thread.new { sleep 0.2; puts 'late' }
        42";
    let run = run_expecting(Status::Ok, only_cell("ruby", code));
    assert_eq!((&*run.stdout, run.result), ("late\nhook\n", Some(json!(42))));
}

#[test]
fn a_run_ends_with_a_notice_if_its_cell_left_endless_work() {
    let endless = [
        ("javascript", "setInterval(() => {}, 1e6); 42", "an interval"),
        ("ruby", "Thread.new { sleep 1e6 }; 42", "a thread"),
    ];
    std::thread::scope(|scope| {
        for (language, code, cause) in endless {
            scope.spawn(move || {
                let run = run_expecting(Status::Ok, only_cell(language, code));
                assert!(run.stderr.contains(cause) && run.result == Some(json!(42)), "{run:?}");
            });
        }
    });
}

#[test]
fn the_next_cell_gets_what_was_printed_and_displayed_before_it() {
    let javascript = "
        const fs = require('node:fs'), timer = setInterval(() => {
          if (!fs.existsSync('go')) return;
          clearInterval(timer);
          console.log('between');
          display('shown');
          setImmediate(() => fs.writeFileSync('done', ''));
          throw new Error('failed between');
        }, 100)";
    let ruby = "
        Thread.new do
          sleep 0.1 until File.exist?('go')
          puts 'between'
          display 'shown'
          warn 'failed between'
          File.write('done', '')
        end
        nil";
    for (language, code, next) in
        [("javascript", javascript, "console.log('own')"), ("ruby", ruby, "puts 'own'")]
    {
        let sandbox = sandbox(language);
        work_between_cells(&sandbox, code);
        let run = cell(&sandbox, next);
        assert_eq!((run.status, &*run.stdout), (Status::Ok, "between\nown\n"), "{run:?}");
        assert!(run.stderr.contains("failed between") && displayed(&run) == ["shown"], "{run:?}");
    }
}

#[test]
fn a_flood_between_cells_leaves_the_next_cell_room() {
    let sandbox = sandbox("ruby");
    let flood = "
        Thread.new do
          sleep 0.1 until File.exist?('go')
          puts 'x' * 300_000
          File.write('done', '')
        end
        nil";
    work_between_cells(&sandbox, flood);
    let run = succeeded(run_in(&sandbox, Job::cell("puts 'own'").output_bytes(200_000)));
    assert!(run.stdout.ends_with("xx\nown\n"));
    assert!(run.stderr.starts_with("oncevm: dropped "), "{}", run.stderr);
}

#[test]
fn each_javascript_cell_has_its_own_process_stdin() {
    let sandbox = sandbox("javascript");
    let read = "await require('node:stream/consumers').text(process.stdin)";
    for given in ["first", "second", ""] {
        let run = run_in(&sandbox, Job::cell(read).stdin(given));
        assert_eq!(run.result, Some(json!(given)), "{run:?}");
    }
}
