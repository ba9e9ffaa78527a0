//! Runs Python as a job does, in confined workers, and checks its clock and its random numbers.

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use oncevm_executor::{Error, Executor, Job, Mode, Run, SandboxSpec, Status};
use serde::Deserialize;

use super::check::Check;
use crate::progress::ProgressBars;

const IMAGE: &str = "python";
const SLEEP: Duration = Duration::from_millis(200);
const CLOCK_TOLERANCE_SECONDS: f64 = 0.5;

const PROBE: &str = "\
import os, random, time
now, started = time.time(), time.monotonic()
time.sleep(0.2)
{'time': now, 'slept': time.monotonic() - started, 'kept': globals().get('kept'),
 'random': [os.urandom(16).hex(), str(random.getrandbits(128))]}";

#[derive(Deserialize)]
struct Answer {
    time: f64,
    slept: f64,
    kept: Option<u32>,
    random: [String; 2],
}

/// An answer, and the host's clock around it.
struct Probe {
    answer: Answer,
    began: f64,
    took: Duration,
}

pub(super) fn checks() -> Vec<Check> {
    let started = Instant::now();
    let executor = Executor::builder().progress(ProgressBars::default()).on_warning(|_| {}).start();
    let executor = match executor.and_then(|it| it.prepare(IMAGE).map(|_| it)) {
        Ok(executor) => executor,
        Err(error) => return vec![Check::failed("boot", &error)],
    };
    let seconds = started.elapsed().as_secs_f64();
    let boot = format!("image {IMAGE} has booted on this host, and was ready in {seconds:.1} s");
    let mut probes = Vec::new();
    let mut checks = vec![
        Check::of("boot", Ok(boot)),
        Check::of("run", run(&executor, &mut probes)),
        Check::of("fork", fork(&executor, &mut probes)),
    ];
    if !probes.is_empty() {
        checks.extend([Check::of("clock", clock(&probes)), Check::of("entropy", entropy(&probes))]);
    }
    checks
}

fn cell(code: &str) -> Job {
    Job::new(IMAGE, code).mode(Mode::Cell)
}

fn succeed(run: Result<Run, Error>) -> Result<Run> {
    let run = run?;
    let cause = run.error.as_ref().map_or("", |error| &error.message);
    ensure!(run.status == Status::Ok, "a job ended as {}: {cause}", run.status);
    Ok(run)
}

fn probe(run: impl FnOnce(Job) -> Result<Run, Error>) -> Result<Probe> {
    let (began, started) = (SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64(), Instant::now());
    let result = succeed(run(cell(PROBE)))?.result.context("a job gave no result")?;
    Ok(Probe { answer: serde_json::from_value(result)?, began, took: started.elapsed() })
}

fn run(executor: &Executor, probes: &mut Vec<Probe>) -> Result<String> {
    let time = || {
        let started = Instant::now();
        let run = succeed(executor.run(Job::new(IMAGE, "print(6*7)")))?;
        ensure!(run.stdout == "42\n", "a job printed {:?} for 42", run.stdout);
        Ok(started.elapsed().as_secs_f64() * 1000.0)
    };
    probes.push(probe(|job| executor.run(job))?);
    let alone = time()?;
    executor.keep_warm(IMAGE, 2)?;
    let pooled = time()?;
    probes.push(probe(|job| executor.run(job))?);
    executor.keep_warm(IMAGE, 0)?;
    Ok(format!("print(6*7) took {alone:.1} ms, and {pooled:.1} ms from a pool"))
}

fn fork(executor: &Executor, probes: &mut Vec<Probe>) -> Result<String> {
    let original = executor.sandbox(SandboxSpec::new(IMAGE))?;
    succeed(original.run(cell("import random; kept = 42")))?;
    let started = Instant::now();
    let checkpoint = original.checkpoint()?;
    let ms = started.elapsed().as_secs_f64() * 1000.0;
    for sandbox in [checkpoint.start()?, checkpoint.start()?, original] {
        let probe = probe(|job| sandbox.run(job))?;
        ensure!(probe.answer.kept == Some(42), "a variable was lost");
        probes.push(probe);
    }
    Ok(format!("a sandbox was saved in {ms:.0} ms, and it and two copies have its variables"))
}

fn clock(probes: &[Probe]) -> Result<String> {
    for Probe { answer, began, took } in probes {
        let (took, ahead) = (took.as_secs_f64(), answer.time - began);
        let allowed = -CLOCK_TOLERANCE_SECONDS..took + CLOCK_TOLERANCE_SECONDS;
        ensure!(allowed.contains(&ahead), "a guest's clock is off by {ahead:.1} s");
        ensure!(
            (SLEEP.as_secs_f64() * 0.99..took * 1.01).contains(&answer.slept),
            "a guest counted {:.3} s for a sleep of {SLEEP:?}, in a job of {took:.3} s",
            answer.slept
        );
    }
    Ok(format!("{} VMs have the host's time, and their timers wake them", probes.len()))
}

fn entropy(probes: &[Probe]) -> Result<String> {
    let distinct: HashSet<_> = probes.iter().flat_map(|probe| &probe.answer.random).collect();
    ensure!(distinct.len() == 2 * probes.len(), "two VMs drew the same random number");
    Ok(format!("{} VMs of one snapshot drew different random numbers", probes.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probe_at(time: f64, slept: f64, random: &str) -> Probe {
        let random = [format!("{time}"), random.into()];
        let answer = Answer { time, slept, kept: None, random };
        Probe { answer, began: 1000.0, took: Duration::from_millis(300) }
    }

    #[test]
    fn a_wrong_clock_and_a_repeated_number_are_found() {
        let sound = [probe_at(1000.05, 0.21, "a"), probe_at(999.9, 0.2, "b")];
        assert!(clock(&sound).is_ok() && entropy(&sound).is_ok());
        for (time, slept) in [(990.0, 0.2), (1002.0, 0.2), (1000.0, 0.1), (1000.0, 0.5)] {
            assert!(clock(&[probe_at(time, slept, "")]).is_err(), "{time} {slept}");
        }
        assert!(entropy(&[probe_at(1.0, 0.0, "a"), probe_at(2.0, 0.0, "a")]).is_err());
    }
}
