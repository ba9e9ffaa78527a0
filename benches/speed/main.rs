//! Restore, request to result, and teardown. `docs/performance.md` explains each row.
//!
//! `ONCEVM_BENCH_FIRECRACKER=PATH` adds Firecracker, side by side, and `ONCEVM_BENCH_SAMPLES=N`
//! sets the number of samples.

mod firecracker;
mod samples;
mod stages;

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use oncevm_executor::unstable::Blueprint;
use oncevm_executor::{Executor, Job, Status};
use oncevm_image::{Silent, Store};
use oncevm_vmm::{Backend, Host};

use crate::firecracker::Firecracker;
use crate::samples::{Samples, timed};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const PROGRAM: &str = "print(1+1)";
const UNPOOLED: &str = "python, no pool";
const COLD: &str = "python, started cold in the same guest";
/// How many samples of one kind are taken in a row.
const TURN: usize = 20;

fn main() -> Outcome<()> {
    let count: usize = env::var("ONCEVM_BENCH_SAMPLES").map_or(Ok(200), |text| text.parse())?;
    let host = Host::open()?;
    println!("Host: {}", host.fingerprint());
    eprintln!("Preparing the Python image...");
    let executor = Executor::builder().start()?;
    executor.prepare("python")?;
    let store = Store::open(Store::default_path()?)?;
    let image = store.find("python")?.ok_or("the Python image is gone")?;
    let blueprint = Blueprint::new(&host, &store, image, &Silent)?;
    let peer = env::var_os("ONCEVM_BENCH_FIRECRACKER").map(|binary| {
        eprintln!("Booting the same guest in Firecracker...");
        Firecracker::snapshot(PathBuf::from(binary), &host, &blueprint)
    });
    let peer = peer.transpose()?;

    eprintln!("Taking {count} samples...");
    let mut samples = Samples::default();
    let job = Job::new("python", PROGRAM);
    let in_process = Executor::builder().in_process().start()?;
    let pooled = Executor::builder().start()?;
    // The contenders take turns, so that a change in the machine's load falls on all of them.
    for _ in 0..count.div_ceil(TURN) {
        turn(|| stages::restore(&blueprint, &mut samples))?;
        if let Some(peer) = &peer {
            turn(|| peer.restore(&mut samples))?;
        }
        turn(|| stages::run_and_tear_down(&blueprint, &job, &mut samples))?;
        for (name, executor) in
            [(UNPOOLED, &executor), ("python, no pool, in process", &in_process)]
        {
            turn(|| request(executor, job.clone()).map(|ms| samples.add(name, ms)))?;
        }
        turn(|| from_pool(&pooled, "python", &job).map(|ms| samples.add("python", ms)))?;
        turn(|| bare_python().map(|ms| samples.add("python3 -c on the host, no sandbox", ms)))?;
        let cold = Job::command("python", ["python3", "-c", PROGRAM]);
        samples.add(COLD, request(&executor, cold)?);
    }
    other_languages(&pooled, host.backend(), count, &mut samples)?;
    samples.print();
    samples.compare("restore", "Firecracker: load and resume");
    samples.compare("python", COLD);
    samples.compare(UNPOOLED, COLD);
    Ok(())
}

fn other_languages(
    executor: &Executor,
    backend: Backend,
    count: usize,
    samples: &mut Samples,
) -> Outcome<()> {
    for (language, code, count) in [
        ("javascript", "console.log(1+1)", count / 4),
        ("ruby", "puts 1+1", count / 4),
        ("bash", "echo $((1+1))", count / 10),
    ] {
        eprintln!("Measuring {language}...");
        for _ in 0..count.max(1) {
            samples.add(language, from_pool(executor, language, &Job::new(language, code))?);
        }
    }
    let go = Job::new("go", "package main; import \"fmt\"; func main() { fmt.Println(1+1) }");
    let go = go.compile_time(Duration::from_secs(600));
    if backend == Backend::Software {
        eprintln!("Measuring go, if its program is cached: this host is too slow to compile it...");
        let probe = executor.run(go.clone().compile_time(Duration::from_millis(1)))?;
        if probe.usage.compile_ms > 0.0 {
            println!("Go is left out until a run in the rig has compiled it");
            return Ok(());
        }
    } else {
        eprintln!("Measuring go...");
        request(executor, go.clone())?;
        for _ in 0..count.div_ceil(20) {
            let stranger = go.clone().tenant(format!("{:?}", SystemTime::now()));
            samples.add("go, compiling", from_pool(executor, "go", &stranger)?);
        }
    }
    for _ in 0..count.div_ceil(10) {
        samples.add("go, compiled before", from_pool(executor, "go", &go)?);
    }
    Ok(())
}

/// Below saturation: the pool has been refilled when the request comes.
fn from_pool(executor: &Executor, language: &str, job: &Job) -> Outcome<f64> {
    if executor.stats().pools.iter().all(|pool| pool.image != language || pool.size == 0) {
        executor.keep_warm(language, 1)?;
    }
    while executor.waiting(language) == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    request(executor, job.clone())
}

fn turn(mut sample: impl FnMut() -> Outcome<()>) -> Outcome<()> {
    (0..TURN).try_for_each(|_| sample())
}

fn request(executor: &Executor, job: Job) -> Outcome<f64> {
    let (run, elapsed) = timed(|| executor.run(job));
    let run = run?;
    if (run.status, run.stdout.as_str()) != (Status::Ok, "2\n") {
        return Err(format!("a run went wrong: {run:?}").into());
    }
    Ok(elapsed)
}

fn bare_python() -> Outcome<f64> {
    let mut command = Command::new("/usr/bin/python3");
    let (status, elapsed) = timed(|| command.args(["-c", PROGRAM]).stdout(Stdio::null()).status());
    if status?.success() { Ok(elapsed) } else { Err("python3 failed on the host".into()) }
}
