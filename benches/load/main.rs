//! The service under load. `docs/performance.md` explains each row.
//!
//! `ONCEVM_BENCH_SECONDS=N` sets how long each level of load lasts.

use std::collections::BTreeMap;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use oncevm_executor::{Executor, Job};
use oncevm_test_support::client::{Client, JSON};
use oncevm_test_support::samples::{Samples, timed};
use oncevm_test_support::server::{Server, clean_command};
use oncevm_test_support::{eventually, wait_until};

const REQUEST: &[u8] = br#"{"language": "python", "code": "print(1+1)"}"#;
const POOL: usize = 4;
const CONFIG: &str = "pools.python = 4\nexecutor.max_queued = 64\naudit.path = 'audit'";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let seconds = std::env::var("ONCEVM_BENCH_SECONDS").map_or(Ok(20), |text| text.parse())?;
    let period = Duration::from_secs(seconds);
    println!("Host: {}", oncevm_vmm::Host::open()?.fingerprint());
    let executor = Executor::builder().warm("python", POOL).start()?;
    let server = Server::start(&mut clean_command(env!("CARGO_BIN_EXE_oncevm")), CONFIG);
    server.wait_until_ready();

    let mut samples = Samples::default();
    against_the_library(&server, &executor, period, &mut samples);
    let rates = [1, 8, 64].map(|clients| closed_loop(&server, clients, period, &mut samples));
    samples.print();
    if let [Some(http), Some(library)] = ["HTTP", "library"].map(|it| samples.percentile(it, 50)) {
        println!("HTTP takes {:.3} times as long as the library", http / library);
    }
    println!("Runs per second with 1, 8 and 64 clients: {rates:.1?}");
    overload(&server, 10.0 * rates.into_iter().fold(0.0, f64::max), period * 2);
    Ok(())
}

fn post(client: &mut Client) -> u16 {
    let answer = client.ask("POST /v1/runs", &[JSON], REQUEST).expect("the service answers");
    assert!(answer.status != 200 || answer.json()["stdout"] == "2\n", "{answer:?}");
    answer.status
}

/// Alternates between HTTP and the library, each with a full pool.
fn against_the_library(
    server: &Server,
    executor: &Executor,
    period: Duration,
    samples: &mut Samples,
) {
    eprintln!("HTTP against the library...");
    let (started, mut client) = (Instant::now(), server.connect());
    while started.elapsed() < period * 2 {
        let (status, ms) = timed(|| post(&mut client));
        assert_eq!(status, 200);
        samples.add("HTTP", ms);
        eventually(|| {
            (server.metric("pool_waiting{image=\"python\"}") == POOL as f64).then_some(())
        });
        let (run, ms) = timed(|| executor.run(Job::from_json(REQUEST).expect("it is valid")));
        assert_eq!(run.expect("it runs").stdout, "2\n");
        samples.add("library", ms);
        wait_until(|| executor.waiting("python") == POOL);
    }
}

/// Each client sends its next request as soon as it has a response. Returns the runs per second.
fn closed_loop(server: &Server, clients: usize, period: Duration, samples: &mut Samples) -> f64 {
    eprintln!("{clients} clients...");
    let started = Instant::now();
    let work = || {
        let (mut client, mut times) = (server.connect(), Vec::new());
        while started.elapsed() < period {
            let (status, ms) = timed(|| post(&mut client));
            assert_eq!(status, 200);
            times.push(ms);
        }
        times
    };
    let times: Vec<f64> = thread::scope(|scope| {
        let threads: Vec<_> = (0..clients).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("no client fails")).collect()
    });
    for ms in times.iter() {
        samples.add(&format!("HTTP, {clients} clients"), *ms);
    }
    times.len() as f64 / started.elapsed().as_secs_f64()
}

/// Requests arrive at `rate`, whether or not earlier ones have been answered.
fn overload(server: &Server, rate: f64, period: Duration) {
    eprintln!("{rate:.0} requests a second...");
    let total = (rate * period.as_secs_f64()) as u32;
    let (started, mut memory, mut statuses) = (Instant::now(), Vec::new(), BTreeMap::new());
    let (answered, answers) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        for number in 1..=total {
            sleep((period * number / total).saturating_sub(started.elapsed()));
            scope.spawn(|| answered.send(post(&mut server.connect())));
            if number % (total / 8).max(1) == 0 {
                let mib = |series| server.metric(series) as u64 >> 20;
                memory.push((mib("resident_memory_bytes"), mib("guest_memory_bytes")));
            }
        }
    });
    for status in answers.try_iter() {
        *statuses.entry(status).or_insert(0) += 1;
    }
    println!(
        "At ten times that, {rate:.0} a second for {period:?}, the statuses were {statuses:?}"
    );
    println!("MiB of the service, and of guests, over that time: {memory:?}");
}
