//! Pausing and resuming a sandbox that has changed 10 MB, against a sandbox from the golden snapshot.

use std::env;
use std::thread::sleep;
use std::time::Duration;

use oncevm_executor::{Executor, Job, Machine, Sandbox, SandboxSpec, Status};
use oncevm_test_support::samples::{Samples, timed};

use crate::progress::Bars;
use crate::{Bench, Outcome, python_recipe, repeat};

/// For the host's kernel to free the last VM.
const REST: Duration = Duration::from_millis(100);
const IN_MEMORY: &str = "kept = b'x' * 10_000_000";
const IN_A_FILE: &str = "
with open('kept', 'wb') as file:
    for _ in range(100): file.write(b'x' * 100_000)";

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    let large_gib = env::var("ONCEVM_BENCH_PAUSE_GIB").map_or(Ok(2), |text| text.parse())?;
    let mut ceilings = oncevm_executor::Ceilings::default();
    ceilings.memory_mib = u64::MAX;
    let builder = Executor::builder().progress(Bars::default()).ceilings(ceilings);
    let executor = builder.memory_mib(u64::MAX).start()?;
    let (small, large) = (Machine::new(), Machine::new().memory_mib(large_gib << 10));
    for (name, machine, code) in [
        ("10 MB of memory, 256 MiB".into(), small, IN_MEMORY),
        (format!("10 MB of memory, {large_gib} GiB"), large, IN_MEMORY),
        ("10 MB of memory, with a scratch disk".into(), small.disk_mib(1024), IN_MEMORY),
        ("a file of 10 MB, in memory".into(), small, IN_A_FILE),
        ("a file of 10 MB, on a scratch disk".into(), small.disk_mib(1024), IN_A_FILE),
    ] {
        let fresh = || executor.sandbox(SandboxSpec::new("python").machine(machine));
        bench.in_turns(&format!("Pausing after {name}"), bench.samples / 10, |turn| {
            repeat(turn, || {
                sleep(REST);
                let (sandbox, starting) = timed(fresh);
                samples.add(&format!("restore before {name}"), starting);
                change_and_pause(&executor, sandbox?, code, |what, time| {
                    samples.add(&format!("{what} after {name}"), time);
                })
            })
        })?;
    }
    Ok(())
}

fn change_and_pause(
    executor: &Executor,
    sandbox: Sandbox,
    code: &str,
    mut record: impl FnMut(&str, f64),
) -> Outcome<()> {
    let run = sandbox.run(Job::cell(code))?;
    if run.status != Status::Ok {
        return Err(format!("the cell failed: {run:?}").into());
    }
    sleep(REST);
    let (paused, pausing) = timed(|| sandbox.pause());
    record("pause", pausing);
    drop(sandbox);
    sleep(REST);
    let spec = SandboxSpec::resume(paused?.name);
    let (sandbox, resuming) = timed(|| executor.sandbox(spec));
    let sandbox = sandbox?;
    let (listed, listing) = timed(|| sandbox.list("."));
    sandbox.destroy();
    record("resume", resuming);
    record("resume and list a directory", resuming + listing);
    Ok(listed.map(drop)?)
}
