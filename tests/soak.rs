//! Restores and runs many VMs, and looks for hangs and leaks. `make soak` runs the long form.
//!
//! This file holds one test, so that nothing else in the process opens descriptors or threads.

use std::time::{Duration, SystemTime};
use std::{env, fs};

use oncevm_executor::{Executor, Job, Status};

/// What the allocator may keep without its being a leak. One VM's private pages are more.
const MEMORY_SLACK_KIB: usize = 2048;

#[derive(Debug)]
struct Held {
    descriptors: usize,
    threads: usize,
    mappings: usize,
    anonymous_kib: usize,
}

fn held() -> Held {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let field = |name| {
        let rest = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    Held {
        descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        threads: field("Threads:"),
        mappings: maps
            .lines()
            .filter(|line| line.contains("kvm") || line.contains("/memory"))
            .count(),
        anonymous_kib: field("RssAnon:"),
    }
}

fn cycle(count: usize) {
    let executor = Executor::builder().start().unwrap();
    let now = || SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    for number in 0..count {
        let code = format!("import time; print({number} * 2, int(time.time()))");
        let before = now();
        let run =
            executor.run(Job::new("python", code).wall_time(Duration::from_secs(120))).unwrap();
        assert_eq!(run.status, Status::Ok, "cycle {number}: {run:?}");
        let (answer, time) = run.stdout.trim().split_once(' ').unwrap();
        assert_eq!(answer, (number * 2).to_string());
        assert!((before..=now()).contains(&time.parse().unwrap()), "cycle {number}: {time}");
    }
}

#[test]
fn many_cycles_hang_and_leak_nothing() {
    let cycles = env::var("ONCEVM_SOAK_CYCLES").map_or(40, |text| text.parse().unwrap());
    cycle(5);
    let before = held();
    cycle(cycles);
    let after = held();
    println!("{cycles} cycles\nbefore: {before:?}\nafter:  {after:?}");
    assert_eq!((after.descriptors, after.threads), (before.descriptors, before.threads));
    assert_eq!(after.mappings, 0);
    assert!(after.anonymous_kib <= before.anonymous_kib + MEMORY_SLACK_KIB);
}
