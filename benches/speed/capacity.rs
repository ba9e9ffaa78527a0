//! How many runs a host sustains, and how many VMs it holds.

use std::num::NonZero;
use std::time::Instant;
use std::{fs, thread};

use oncevm_executor::{Job, Progress};
use oncevm_test_support::samples::Samples;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::requests::{ONE_PLUS_ONE, executor, request};
use crate::{Bench, Outcome, python_recipe};

/// Two clients for each core ask again as soon as they have their answers. The clock stops when the
/// last VM is gone, so refilling and teardown are both paid for.
pub(crate) fn throughput(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    let clients = 2 * thread::available_parallelism().map_or(1, NonZero::get);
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
        samples.add_in("/s", name, runs? / started.elapsed().as_secs_f64());
    }
    bench.bars.finish();
    Ok(())
}

pub(crate) fn memory(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    let max = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max })?;
    let (executor, count) = (executor()?, bench.waiting_vms);
    let available = || kib(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:");
    let before = available()?;
    bench.bars.step(&format!("Keeping {count} VMs waiting"), Some(count as u64));
    for waiting in 1..=count {
        executor.keep_warm("python", waiting)?;
        bench.bars.advance(waiting as u64);
    }
    bench.bars.finish();
    let taken = (before - available()?) / 1024.0 / count as f64;

    let launchers = children_of(&std::process::id().to_string())?;
    let workers = children_of(launchers.first().ok_or("there is no launcher")?)?;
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

fn children_of(parent: &str) -> Outcome<Vec<String>> {
    let is_child = |pid: &String| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.lines().any(|line| line.strip_prefix("PPid:\t") == Some(parent))
    };
    let names = fs::read_dir("/proc")?.flatten().flat_map(|entry| entry.file_name().into_string());
    Ok(names.filter(is_child).collect())
}

fn kib(table: &str, label: &str) -> Outcome<f64> {
    let value = table.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"));
    Ok(value.ok_or_else(|| format!("the kernel does not report {label}"))?.trim().parse()?)
}
