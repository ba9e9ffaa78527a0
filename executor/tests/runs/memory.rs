//! A program's own memory: what is reported, and its limit.

use oncevm_executor::{Job, Machine, Status};

use crate::support::*;

fn peak_mib(job: Job) -> u64 {
    run_expecting(Status::Ok, job).usage.peak_memory_bytes >> 20
}

#[test]
fn the_peak_counts_what_the_program_uses_and_not_the_runners_spare_heap() {
    let idle = peak_mib(python("print(1 + 1)").memory_mib(20));
    assert!((5..16).contains(&idle), "{idle}");
    // These fit in the spare heap, so that the resident set does not grow.
    let busy = peak_mib(python("kept = [bytes(400) + b'.' for _ in range(30_000)]"));
    assert!((idle + 10..idle + 20).contains(&busy), "{idle} and then {busy}");
}

#[test]
#[ignore = "starts cold"]
fn a_warm_runners_peak_is_near_that_of_a_cold_start() {
    for (language, program, code) in
        [("javascript", "node", "console.log(1)"), ("ruby", "ruby", "puts 1")]
    {
        let (warm, cold) =
            (peak_mib(job(language, code)), peak_mib(command(language, [program, "-e", code])));
        assert!(warm.abs_diff(cold) <= cold / 3, "{language}: {warm} and {cold}");
    }
}

#[test]
fn a_program_that_ends_past_its_limit_is_out_of_memory() {
    let code = "def handler(_): return len([bytes(400) + b'.' for _ in range(30_000)])";
    let run = run_expecting(Status::OutOfMemory, python(code).inputs(().into()).memory_mib(18));
    assert_eq!((error_kind(&run), run.exit_code, &run.result), ("MemoryLimit", None, &None));
}

#[test]
#[ignore = "fills memory"]
fn the_limit_stops_all_processes_together_and_counts_no_files() {
    let code = "
import os, signal
for _ in range(2): os.fork()
kept = b'x' * (30 << 20)
signal.pause()";
    let run = run_expecting(Status::OutOfMemory, python(code).memory_mib(64));
    assert_eq!(error_kind(&run), "MemoryLimit");
    let writes = "file = open('big', 'wb')\nfor _ in range(100): file.write(bytes(1 << 20))";
    assert!(peak_mib(python(writes).memory_mib(64)) < 64);
}

#[test]
fn a_limit_that_cannot_hold_is_refused() {
    let small = python("").memory_mib(256).machine(Machine::new().memory_mib(256));
    assert_refused(EXECUTOR.run(small), "limits.memory_mib: 256 MiB and 64 for");
    assert_refused(EXECUTOR.run(python("").memory_mib(9000)), "the 8192 that a machine may have");
    assert_refused(
        sandbox("python").run(shell("true").memory_mib(64)),
        "limits.memory_mib: a sandbox",
    );
}
