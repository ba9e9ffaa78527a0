//! Each way in which a run can end.

use std::time::Duration;

use oncevm_executor::{Attach, Cancel, Status};

use crate::support::*;

#[test]
fn a_loop_without_end_is_stopped_at_its_limit() {
    let endless = python("while True: pass").wall_time(Duration::from_secs(1));
    let run = run_expecting(Status::Timeout, endless);
    assert_eq!(error_kind(&run), "WallTimeLimit");
    assert!(run.usage.run_ms >= 1000.0);
    assert_eq!(serde_json::to_value(&run).unwrap()["usage"].get("peak_memory_bytes"), None);
}

#[test]
fn cpu_time_counts_work_and_not_sleep() {
    let limited = |code| python(code).cpu_time(Duration::from_secs(3));
    assert_eq!(output(limited("import time; time.sleep(4); print('rested')")), "rested\n");
    let busy = run_expecting(Status::Timeout, limited("while True: pass"));
    assert_eq!(error_kind(&busy), "CpuTimeLimit");
}

#[test]
fn a_run_is_cancelled_from_another_thread() {
    let cancel = Cancel::new().unwrap();
    let (started, has_started) = std::sync::mpsc::channel();
    let switch = cancel.clone();
    let other = std::thread::spawn(move || has_started.recv().map(|()| switch.cancel()));
    let attach = Attach::new().cancel(&cancel).on_output(move |_| _ = started.send(()));
    let job = python("import os; os.write(1, b'on')\nwhile True: pass");
    let run = EXECUTOR.run_attached(job, attach).unwrap();
    assert_eq!((run.status, run.stdout.as_str()), (Status::Cancelled, "on"));
    other.join().unwrap().unwrap();
}

#[test]
fn a_command_that_does_not_exist_ends_as_in_a_shell() {
    let run = run_expecting(Status::Error, command("python", ["no-such-program"]));
    assert_eq!(run.exit_code, Some(127));
    assert!(run.stderr.contains("cannot run no-such-program"), "{}", run.stderr);
}

#[test]
fn an_exit_that_the_runner_reports_has_code_output_and_memory() {
    let code = "const kept = Buffer.alloc(1 << 20, 1); console.log(kept[9]); process.exit(259)";
    let run = run_expecting(Status::Error, job("javascript", code));
    assert_eq!((run.exit_code, run.stdout.as_str()), (Some(3), "1\n"));
    assert!((1 << 20..512 << 20).contains(&run.usage.peak_memory_bytes), "{:?}", run.usage);
}
