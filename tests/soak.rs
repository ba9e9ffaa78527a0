//! Restores and runs many VMs, and looks for hangs and leaks. `make soak` runs the long form.
//!
//! This file holds one test, so that nothing else in the process opens descriptors or threads.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, process, thread};

use oncevm_executor::{Error, Executor, Job, Run, Status};
use oncevm_test_support::processes::{children, kill_child, status, workers};

/// A run that takes longer has hung.
const TIMEOUT: Duration = Duration::from_secs(300);

/// What the allocator may keep without its being a leak. One VM's private pages are more.
const MEMORY_SLACK_KIB: usize = 2048;

#[derive(Debug)]
struct Resources {
    descriptors: usize,
    threads: usize,
    mappings: usize,
    anonymous_kib: usize,
}

fn field(name: &str) -> usize {
    let value = status(process::id(), name).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

/// The kernel counts a thread for a moment after it was joined, so this gives any above
/// `idle_threads` time to go.
fn resources(idle_threads: usize) -> Resources {
    let started = Instant::now();
    while field("Threads") > idle_threads && started.elapsed() < Duration::from_secs(5) {
        thread::sleep(Duration::from_millis(10));
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    Resources {
        descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        threads: field("Threads"),
        mappings: maps.lines().filter(|it| it.contains("kvm") || it.contains("/memory")).count(),
        anonymous_kib: field("RssAnon"),
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
}

fn cycle_in_process(count: usize) {
    let executor = Executor::builder().in_process().start().unwrap();
    for number in 0..count {
        let code = format!("import time; print({number} * 2, int(time.time()))");
        let before = now();
        let run = executor.run(Job::new("python", code).wall_time(TIMEOUT)).unwrap();
        assert_eq!(run.status, Status::Ok, "cycle {number}: {run:?}");
        let (answer, time) = run.stdout.trim().split_once(' ').unwrap();
        assert_eq!(answer, (number * 2).to_string());
        assert!((before..=now()).contains(&time.parse().unwrap()), "cycle {number}: {time}");
    }
}

/// A job, and the status and the output or result that it must give.
fn mixed_job(number: usize) -> (Job, Status, String) {
    let function = |language, code| Job::new(language, code).inputs(number.into());
    let (job, status) = match number % 100 {
        0 => (Job::new("bash", format!("echo $(({number} * 2))")), Status::Ok),
        1..=2 => (Job::new("python", format!("print({number} * 2); exit(3)")), Status::Error),
        3 => (
            Job::new("python", format!("import os; print({number} * 2); os.abort()")),
            Status::Signaled,
        ),
        rest => match rest % 8 {
            0 => (function("javascript", "exports.handler = (n) => n * 2"), Status::Ok),
            1 => (function("ruby", "def handler(n) = n * 2"), Status::Ok),
            2 => (Job::new("ruby", "puts gets.to_i * 2").stdin(number.to_string()), Status::Ok),
            3 | 4 => (function("python", "def handler(n): return n * 2"), Status::Ok),
            _ => (Job::new("python", format!("print({number} * 2)")), Status::Ok),
        },
    };
    (job.wall_time(TIMEOUT), status, (number * 2).to_string())
}

/// Runs jobs from three threads, and kills a worker for about every tenth: one that is starting,
/// waiting, running or dying, as chance has it.
fn mix_with_kills(count: usize) {
    let executor = Executor::builder().warm("python", 2).warm("ruby", 1).max_running(2);
    let executor = executor.queue_timeout(TIMEOUT).start().unwrap();
    let [next, kills, lost] = [0; 3].map(AtomicUsize::new);
    let client = || {
        while let number = next.fetch_add(1, SeqCst)
            && number < count
        {
            let (job, status, answer) = mixed_job(number);
            match executor.run(job) {
                Ok(run) if run.status == status => {
                    assert_eq!(run.result_json().unwrap_or(run.stdout.trim()), answer);
                }
                Ok(Run { status: Status::Crashed, .. }) | Err(Error::Worker { .. }) => {
                    lost.fetch_add(1, SeqCst);
                }
                other => panic!("run {number}: {other:?}"),
            }
        }
    };
    thread::scope(|scope| {
        let clients = [(); 3].map(|()| scope.spawn(client));
        while !clients.iter().all(|client| client.is_finished()) {
            let chance = RandomState::new().hash_one(0) as usize;
            thread::sleep(Duration::from_micros(chance as u64 % 200_000));
            if kills.load(SeqCst) < next.load(SeqCst) / 10 {
                let all = workers(process::id());
                let Some(&victim) = all.get((chance >> 32) % all.len().max(1)) else { continue };
                let mut launchers = children(process::id()).into_iter();
                kills.fetch_add(launchers.any(|it| kill_child(it, victim)).into(), SeqCst);
            }
        }
    });
    let (kills, lost) = (kills.into_inner(), lost.into_inner());
    println!("{count} mixed runs, {kills} workers killed, {lost} runs lost");
    assert!(lost <= kills, "a run was lost though its worker was not killed");
}

fn assert_leaks_nothing(count_variable: &str, work: fn(usize)) {
    let count = env::var(count_variable).map_or(30, |text| text.parse().unwrap());
    if count == 0 {
        return println!("{count_variable} is 0");
    }
    let idle_threads = field("Threads");
    work(10);
    let before = resources(idle_threads);
    work(count);
    let after = resources(idle_threads);
    println!("{count_variable}={count}\nbefore: {before:?}\nafter:  {after:?}");
    assert_eq!((after.descriptors, after.threads), (before.descriptors, before.threads));
    assert_eq!((after.mappings, children(process::id())), (0, vec![]));
    assert!(after.anonymous_kib <= before.anonymous_kib + MEMORY_SLACK_KIB);
}

#[test]
fn many_runs_give_no_wrong_answer_hang_or_leak() {
    assert_leaks_nothing("ONCEVM_SOAK_CYCLES", cycle_in_process);
    assert_leaks_nothing("ONCEVM_SOAK_MIXED", mix_with_kills);
}
