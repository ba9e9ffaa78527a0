//! Batches: verdicts, what one case can learn of another, and their place in the queue.

use std::collections::HashSet;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use oncevm_executor::{
    Batch, BatchAttach, BatchRun, Cancel, Case, Compare, Error, Executor, Job, Mode, Status,
    Verdict,
};
use serde_json::json;

use crate::support::*;

const SUM: &str = "print(sum(map(int, input().split())))";

pub(crate) fn case(stdin: &str, expected_stdout: &str) -> Case {
    Case::new().stdin(stdin).expected_stdout(expected_stdout)
}

#[track_caller]
pub(crate) fn judge(batch: Batch, verdicts: &str) -> BatchRun {
    let judged = EXECUTOR.run_batch(batch).unwrap();
    let given = Vec::from_iter(judged.cases.iter().map(|case| case.verdict.to_string())).join(" ");
    assert_eq!(given, verdicts, "{:.6000}", format!("{judged:?}"));
    judged
}

#[test]
fn each_case_gets_its_verdict_in_the_order_given() {
    let cases = [
        case("print(3)", "3\r\n").name("right"),
        case("print(1); print(4)", "1\n3"),
        case("print(3); 1 / 0", "3"),
        case("import os; os.abort()", ""),
        case("print(3); exit(2)", "3"),
        case("while True: print('x' * 999)", ""),
        case("raise MemoryError", ""),
        Case::new().stdin("print('anything')"),
    ];
    let batch = Batch::new(python("exec(input())").output_bytes(5000)).cases(cases);
    let judged =
        judge(batch, "accepted wrong_answer error error error output_limit out_of_memory accepted");
    assert_eq!((judged.passed, judged.total, judged.compile.is_none()), (2, 8, true));
    let [right, wrong, raised, aborted, _, flooded, ..] = &judged.cases[..] else { panic!() };
    assert_eq!((right.name.as_deref(), wrong.index), (Some("right"), 1));
    let difference = json!({"place": "line 2", "expected": "3", "actual": "4"});
    assert_eq!(json!(wrong)["difference"], difference);
    assert_eq!((error_kind(&raised.run), &*raised.run.stdout), ("ZeroDivisionError", "3\n"));
    assert_eq!(aborted.run.signal, Some(6));
    assert_eq!((error_kind(&flooded.run), flooded.run.stdout.len()), ("OutputLimit", 5000));
}

#[test]
fn no_case_sees_another_and_each_has_its_own_random_numbers() {
    let code = "
import os, random, sys
paths = ['left', '/tmp/left', '/dev/shm/left']
assert not any(map(os.path.exists, paths)) and open('given').read() == 'clean'
for path in paths + ['given']: open(path, 'w').write('dirty')
print(random.random(), os.urandom(16).hex(), file=sys.stderr)
print(os.read(0, os.fstat(0).st_size).decode(), *sys.argv[1:])";
    let job = python(code).file("given", "clean").args(["all"]).stdin("default");
    let cases = [
        case("a long first input", "a long first input all"),
        case("b", "b all own").args(["own"]),
        case("", " all"),
        Case::new().expected_stdout("default all"),
    ];
    let judged = judge(Batch::new(job).cases(cases), "accepted accepted accepted accepted");
    let draws = judged.cases.iter().flat_map(|case| case.run.stderr.split_whitespace());
    assert_eq!(HashSet::<&str>::from_iter(draws).len(), 8);
}

#[test]
fn a_result_is_compared_as_a_value_and_a_diff_is_the_cases_own() {
    let code = "def handler(n):\n    open(f'{n}.txt', 'w').close()\n    return {'third': n / 3, 'big': 10**30 + n}";
    let json = format!(
        r#"{{"language": "python", "code": {}, "diff": true, "limits": {{"wall_ms": 600000}}, "cases": [
            {{"inputs": 3, "expected_result": {{"big": 1000000000000000000000000000003, "third": 1}}}},
            {{"inputs": 6, "expected_result": {{"big": 1000000000000000000000000000003, "third": 2}}}}]}}"#,
        json!(code)
    );
    let judged = judge(Batch::from_json(json.as_bytes()).unwrap(), "accepted wrong_answer");
    assert_eq!(judged.cases[1].difference.as_ref().unwrap().place, r#"result["big"]"#);
    assert_eq!(
        summary(judged.cases[1].run.changes.as_ref().unwrap()),
        ["Added File /workspace/6.txt"]
    );

    let cell = python("print('shown'); int(input()) / 3").mode(Mode::Cell);
    let third = case("1", "shown").expected_result(json!(0.3333));
    judge(Batch::new(cell).case(third).compare(Compare::Tokens).tolerance(1e-3), "accepted");
}

#[test]
fn the_cases_after_the_first_failure_are_skipped() {
    let cases = ["1", "2", "9", "4", "9", "6"].iter().zip(1..);
    let batch = Batch::new(python(SUM)).cases(cases.map(|(it, n)| case(it, &n.to_string())));
    let judged =
        judge(batch.stop_on_failure(), "accepted accepted wrong_answer skipped skipped skipped");
    assert_eq!((judged.passed, judged.cases[5].run.status), (2, Status::Cancelled));
    // The interpreter's teardown, which such a program must be spared, would write 10 MiB more.
    assert!(judged.usage.peak_memory_bytes < 16 << 20, "{:?}", judged.usage);
}

#[test]
fn lines_are_written_together_and_those_before_a_timeout_are_kept() {
    // The kernel adds a small write to the pipe's last page, and so only a buffer leaves it empty.
    let code = "
import fcntl, termios
for number in range(100): print(number)
print(fcntl.ioctl(1, termios.FIONREAD, b'....') == bytes(4))
while True: pass";
    let batch = Batch::new(python(code).cpu_time(Duration::from_secs(5))).case(Case::new());
    let run = &judge(batch, "timeout").cases[0].run;
    assert_eq!(error_kind(run), "CpuTimeLimit");
    assert!(run.stdout.starts_with("0\n1\n") && run.stdout.ends_with("99\nTrue\n"), "{run:?}");
}

#[test]
fn buffered_output_arrives_however_python_ends() {
    let cases = [
        "import atexit; sys.stdout = io.StringIO(); atexit.register(sys.__stdout__.write, 'ab')",
        "late = type('Late', (), {'__del__': lambda _: print(end='b')})(); print(end='a')",
        "out = io.TextIOWrapper(sys.stdout.buffer); out.write('ab')",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach()); print(end='ab')",
        "sys.stdout.buffer.write(b'a'); print(end='b'); sys.exit(0)",
        "print(end='ab'); sys.stdout.close()",
    ];
    let batch = Batch::new(python("import io, sys; exec(input())")).compare(Compare::Exact);
    judge(batch.cases(cases.map(|code| case(code, "ab"))), &["accepted"; 6].join(" "));
}

#[test]
#[ignore = "moves megabytes"]
fn large_input_and_output_pass_whatever_the_runner_and_the_pipe() {
    let text = "0123456789abcde\n".repeat(200_000);
    let copy = "import sys; sys.stdout.write(sys.stdin.read())";
    let small_pipe = format!("import fcntl; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 4096)\n{copy}");
    for job in [
        python(copy),
        python(&small_pipe),
        python(&format!("{copy};")).mode(Mode::Cell),
        python(copy).env("PYTHONHASHSEED", "1").user("root"),
        job("javascript", "process.stdout.write(require('fs').readFileSync(0))"),
        job("ruby", "print $stdin.read"),
        job("bash", "cat"),
        command("python", ["cat", "/dev/stdin"]),
    ] {
        let cases = [case(&text, &text), case("short", "short")];
        judge(Batch::new(job).cases(cases).compare(Compare::Exact), "accepted accepted");
    }
}

#[test]
fn a_batch_that_cannot_start_says_why() {
    let batch = |job: Job| Batch::new(job).cases([Case::new(), Case::new()]);
    assert_refused(EXECUTOR.run_batch(batch(python("").user("nobody-at-all"))), "user: ");
    assert_refused(EXECUTOR.run_batch(batch(job("cobol", ""))), "no image or language named");
    let judged = judge(batch(python("").file("main.py/inside", "")), "error error");
    assert_eq!(error_kind(&judged.compile.unwrap()), "FileError");
}

#[test]
fn a_large_batch_lets_other_work_in_and_cancelling_ends_it() {
    let executor = Executor::builder().max_running(1).queue_timeout(LONG_TIMEOUT).start().unwrap();
    let (cancel, (ended, has_ended)) = (Cancel::new().unwrap(), mpsc::channel());
    let attach =
        BatchAttach::new().cancel(&cancel).on_case(move |case| _ = ended.send(case.verdict));
    let large = Batch::new(python(SUM)).cases(vec![case("1 2", "3"); 100_000]);
    thread::scope(|scope| {
        let large = scope.spawn(|| executor.run_batch_attached(large, attach));
        assert_eq!(has_ended.recv(), Ok(Verdict::Accepted));
        let run = executor.run(python("print(1)"));
        let small = executor.run_batch(Batch::new(python(SUM)).case(case("2 2", "4")));
        cancel.cancel();
        assert!(matches!(large.join().unwrap(), Err(Error::Cancelled)));
        assert_eq!((&*run.unwrap().stdout, small.unwrap().passed), ("1\n", 1));
    });
    assert_eq!((executor.stats().running, executor.stats().queued), (0, 0));
}
