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

use oncevm_executor::unstable::Blueprint;
use oncevm_executor::{Executor, Job, Status};
use oncevm_image::{Silent, Store};
use oncevm_vmm::Host;

use crate::firecracker::Firecracker;
use crate::samples::{Samples, timed};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const PROGRAM: &str = "print(1+1)";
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
    // The contenders take turns, so that a change in the machine's load falls on all of them.
    for _ in 0..count.div_ceil(TURN) {
        turn(|| stages::restore(&blueprint, &mut samples))?;
        if let Some(peer) = &peer {
            turn(|| peer.restore(&mut samples))?;
        }
        turn(|| stages::run_and_tear_down(&blueprint, &job, &mut samples))?;
        turn(|| request(&executor, job.clone()).map(|ms| samples.add("request to result", ms)))?;
        turn(|| bare_python().map(|ms| samples.add("python3 -c on the host, no sandbox", ms)))?;
        let cold = Job::command("python", ["python3", "-c", PROGRAM]);
        samples.add("request to result, Python started cold", request(&executor, cold)?);
    }
    samples.print();
    samples.compare("restore", "Firecracker: load and resume");
    samples.compare("request to result", "request to result, Python started cold");
    Ok(())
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
