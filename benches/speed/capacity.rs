//! How many runs a host sustains, and how many VMs it holds.

use std::num::NonZero;
use std::time::{Duration, Instant};
use std::{fs, thread};

use oncevm_executor::{Executor, Job, Progress, SandboxSpec};
use oncevm_test_support::processes::workers;
use oncevm_test_support::samples::Samples;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::progress::Bars;
use crate::requests::{ONE_PLUS_ONE, executor, request};
use crate::{Bench, Outcome, python_recipe, repeat, rest};

const IDLE_TIMEOUT: Duration = Duration::from_secs(900);

/// Two clients for each core ask again as soon as they have their answers. The clock stops when the
/// last VM is gone, so refilling and teardown are both paid for.
pub(crate) fn throughput(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let clients = 2 * cores;
    let job = Job::new("python", ONE_PLUS_ONE);
    for (name, pool) in [("sustained Python runs", clients), ("sustained Python runs, no pool", 0)]
    {
        bench.bars.step(&format!("Counting {name}"), None);
        let executor = executor()?;
        executor.keep_warm("python", pool)?;
        let started = Instant::now();
        let client = || {
            let runs = std::iter::repeat_with(|| request(&executor, &job).map(|_| 1.0));
            runs.take_while(|_| started.elapsed() < bench.period).sum::<Outcome<f64>>()
        };
        let runs: Outcome<f64> = thread::scope(|scope| {
            let threads: Vec<_> = (0..clients).map(|_| scope.spawn(client)).collect();
            threads.into_iter().map(|thread| thread.join().expect("no client panics")).sum()
        });
        drop(executor);
        let rate = runs? / started.elapsed().as_secs_f64();
        samples.add_in("/s", name, rate);
        samples.add(&format!("a core's time for each of the {name}"), 1000.0 * cores as f64 / rate);
    }
    bench.bars.finish();
    Ok(())
}

pub(crate) fn memory(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    allow_many_files()?;
    let (executor, count) = (executor()?, bench.waiting_vms);
    let before = available_mib()?;
    bench.bars.step(&format!("Keeping {count} VMs waiting"), Some(count as u64));
    for waiting in 1..=count {
        executor.keep_warm("python", waiting)?;
        bench.bars.advance(waiting as u64);
    }
    bench.bars.finish();
    let taken = (before - available_mib()?) / count as f64;

    let workers = workers(std::process::id());
    for worker in &workers {
        let totals = fs::read_to_string(format!("/proc/{worker}/smaps_rollup"))?;
        let private = kib(&totals, "Private_Clean:")? + kib(&totals, "Private_Dirty:")?;
        samples.add_in("MiB", "private memory of a waiting VM and its worker", private / 1024.0);
    }
    samples.add_in("MiB", "all that a waiting VM costs the host, its kernel's too", taken);
    samples.add_in("", "VMs alive at once", workers.len() as f64);
    let job = Job::new("python", ONE_PLUS_ONE);
    samples.add("Python, while they all wait", request(&executor, &job)?);
    Ok(())
}

/// Each sandbox imports pandas in a cell, and computes with it.
pub(crate) fn sandboxes(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    const CELL: &str = "import pandas\nint(pandas.DataFrame({'n': [1, 1]})['n'].sum())";
    allow_many_files()?;
    let count = bench.waiting_vms.min(200);
    // By default an executor reserves each guest's whole memory.
    let builder = Executor::builder().max_sandboxes(count + 1).memory_mib(1 << 20);
    let executor = builder.progress(Bars::default()).start()?;
    let start = || -> Outcome<_> {
        let sandbox =
            executor.sandbox(SandboxSpec::new("python-data").idle_timeout(IDLE_TIMEOUT))?;
        match sandbox.run(Job::cell(CELL))? {
            run if run.result == Some(2.into()) => Ok(sandbox),
            run => Err(format!("a cell went wrong: {run:?}").into()),
        }
    };
    drop(start()?);
    rest(&executor);
    let (before, mut sandboxes) = (available_mib()?, Vec::new());
    bench.in_turns(&format!("Starting {count} sandboxes"), count, |turn| {
        repeat(turn, || start().map(|sandbox| sandboxes.push(sandbox)))
    })?;
    let taken = (before - available_mib()?) / count as f64;
    samples.add_in("MiB", "all that a sandbox with pandas costs the host", taken);
    for worker in workers(std::process::id()) {
        let totals = fs::read_to_string(format!("/proc/{worker}/smaps_rollup"))?;
        let share = kib(&totals, "Pss:")? / 1024.0;
        samples.add_in("MiB", "its worker's memory, with its share of the snapshot", share);
    }
    Ok(())
}

fn allow_many_files() -> Outcome<()> {
    let max = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max })?)
}

fn available_mib() -> Outcome<f64> {
    Ok(kib(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:")? / 1024.0)
}

fn kib(table: &str, label: &str) -> Outcome<f64> {
    let value = table.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
    Ok(value.ok_or_else(|| format!("the kernel does not report {label}"))?.trim().parse()?)
}
