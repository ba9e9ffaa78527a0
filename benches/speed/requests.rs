//! Request to result, against the same program with no sandbox.

use std::io::{Seek, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use oncevm_executor::unstable::{SnapshotSpec, WorkingSet, prepare_for_pool, run_on_channel};
use oncevm_executor::{Executor, Job, Run, Status};
use oncevm_image::Recipe;
use oncevm_protocol::Ending;
use oncevm_test_support::samples::{Samples, timed};
use serde_json::{Value, json};

use crate::firecracker::Firecracker;
use crate::progress::Bars;
use crate::targets::HostKind;
use crate::{Bench, Outcome, python_recipe, repeat, rest, tell};

pub(crate) const ONE_PLUS_ONE: &str = "print(1+1)";
pub(crate) const WITH_DIFF: &str = "Python with one small file and a diff";
/// Where the distribution puts it. `PATH` may lead to a wrapper that takes longer to start.
pub(crate) const PYTHON: &str = "/usr/bin/python3";

/// Turns speculative store bypass off, as a hypervisor may for its guests.
const NO_STORE_BYPASS: &str =
    "import ctypes\nassert ctypes.CDLL(None).prctl(53, 0, 4, 0, 0) == 0\n";

pub(crate) fn python(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let snapshot = bench.snapshot_spec(&python_recipe())?;
    let (pooled, unpooled) = (executor()?, executor()?);
    let job = Job::new("python", ONE_PLUS_ONE);
    let with_diff = job.clone().file("data.txt", "1,1\n").diff();
    let peer = Firecracker::with_snapshot(bench, &snapshot)?;
    bench.in_turns("Running Python", bench.samples, |turn| {
        repeat(turn, || from_pool(&pooled, "python", &job).map(|ms| samples.add("Python", ms)))?;
        repeat(turn, || {
            rest(&unpooled);
            request(&unpooled, &job).map(|ms| samples.add("Python, no pool", ms))
        })?;
        rest(&unpooled);
        if let Some(peer) = &peer {
            repeat(turn, || {
                rest(&unpooled);
                peer.run_python(snapshot.image.recipe(), samples)
            })?;
        }
        repeat(turn, || bare(PYTHON, "-c", ONE_PLUS_ONE).map(|ms| samples.add("bare Python", ms)))?;
        repeat(turn, || {
            from_pool(&pooled, "python", &with_diff).map(|ms| samples.add(WITH_DIFF, ms))
        })?;
        count_events(&snapshot, samples)
    })?;
    let cold = Job::command("python", ["python3", "-c", ONE_PLUS_ONE]);
    bench.in_turns("Starting Python cold", bench.samples / 50, |turn| {
        let name = "Python, started cold in the same guest";
        repeat(turn, || request(&unpooled, &cold).map(|ms| samples.add(name, ms)))
    })
}

/// Takes a VM in this process through the life of a pooled one.
fn count_events(snapshot: &SnapshotSpec, samples: &mut Samples) -> Outcome<()> {
    let (channel, guests) = UnixStream::pair()?;
    channel.set_nonblocking(true)?;
    let WorkingSet { warms_up, hints } = WorkingSet::of(snapshot, None);
    let mut vm = snapshot.open()?.with_hints(hints).restore(guests)?;
    let counters = vm.counters()?;
    let count =
        || ["insn_emulation", "pf_taken"].map(|name| counters.get(name).unwrap_or(0) as f64);
    let recipe = snapshot.image.recipe();
    vm.resume()?;
    prepare_for_pool(&channel, warms_up)?;
    vm.pause_when_idle(Duration::from_secs(1))?;
    let before = count();
    vm.resume()?;
    run_on(&channel, recipe)?;
    let after = count();
    samples.add_in("", "instructions that KVM emulated in a Python run", after[0] - before[0]);
    samples.add_in("", "the same before it, while the VM joined the pool", before[0]);
    samples.add_in("", "page faults that KVM took in a Python run", after[1] - before[1]);
    drop(counters);
    samples.add("teardown after a Python run", timed(|| drop(vm)).1);
    Ok(())
}

/// For a VM that no executor holds.
pub(crate) fn run_on(channel: &UnixStream, recipe: &Recipe) -> Outcome<()> {
    match run_on_channel(channel, recipe, ONE_PLUS_ONE)? {
        Some(Ending::Code(0)) => Ok(()),
        ending => Err(format!("a run went wrong: {ending:?}").into()),
    }
}

pub(crate) fn other_languages(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    for (name, image, program, flag, code, share) in [
        ("Node", "javascript", "node", "-e", "console.log(1+1)", 4),
        ("Ruby", "ruby", "ruby", "-e", "puts 1+1", 4),
        ("bash", "bash", "bash", "-c", "echo $((1+1))", 4),
    ] {
        let (pooled, unpooled) = (executor()?, executor()?);
        pooled.prepare(image)?;
        let job = Job::new(image, code);
        let is_on_host = bare(program, flag, code)
            .inspect_err(|error| tell(format_args!("Leaving bare {name} out: {error}")))
            .is_ok();
        bench.in_turns(&format!("Running {name}"), bench.samples / share, |turn| {
            repeat(turn, || from_pool(&pooled, image, &job).map(|ms| samples.add(name, ms)))?;
            samples.add(&format!("{name}, no pool"), request(&unpooled, &job)?);
            rest(&unpooled);
            repeat(if is_on_host { turn } else { 0 }, || {
                bare(program, flag, code).map(|ms| samples.add(&format!("bare {name}"), ms))
            })
        })?;
    }
    Ok(())
}

pub(crate) fn real_work(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let executor = executor()?;
    let (report, spin) = (include_str!("programs/report.py"), include_str!("programs/spin.py"));
    // The rig is 25 times slower at this.
    let turns = if matches!(bench.kind, HostKind::AmdRig | HostKind::IntelRig) {
        1_000_000
    } else {
        40_000_000
    };
    for (name, code, inputs, share) in
        [("realistic function", report, orders(), 8), ("CPU-bound loop", spin, json!(turns), 40)]
    {
        let job = Job::new("python", code).inputs(inputs.clone());
        bench.in_turns(&format!("Running the {name}"), bench.samples / share, |turn| {
            repeat(turn, || {
                fill_pool(&executor, "python")?;
                let (run, ms) = succeed(&executor, &job)?;
                fill_pool(&executor, "python")?;
                let (expected, bare_ms) = bare_function(code, &inputs)?;
                samples.add(name, ms);
                samples.add(&format!("bare {name}"), bare_ms);
                if code == spin
                    && let Ok((_, ms)) = bare_function(&format!("{NO_STORE_BYPASS}{code}"), &inputs)
                {
                    samples.add(&format!("bare {name}, without store bypass"), ms);
                }
                (run.result == Some(expected)).then_some(()).ok_or("the results differ".into())
            })
        })?;
    }
    Ok(())
}

/// 100 KB of CSV.
fn orders() -> Value {
    let line = |n: u32| {
        let (customer, month, day) = (n * 7 % 400, n % 12 + 1, n % 28 + 1);
        let (whole, cents, count) = (n * 37 % 900 + 100, n % 100, n % 9 + 1);
        format!("{n:05},Customer {customer:03} <c{customer:03}@example.com>,")
            + &format!("2024-{month:02}-{day:02},{whole}.{cents:02},{count}\n")
    };
    json!({"csv": String::from("id,customer,date,price,count\n") + &(0..1730).map(line).collect::<String>()})
}

pub(crate) fn executor() -> Outcome<Executor> {
    // Go's benchmark names a new tenant for each compilation.
    Ok(Executor::builder().progress(Bars::default()).share_snapshots(true).start()?)
}

pub(crate) fn fill_pool(executor: &Executor, image: &str) -> Outcome<()> {
    if executor.stats().pools.iter().all(|pool| pool.image != image || pool.size == 0) {
        executor.keep_warm(image, 1)?;
    }
    while executor.waiting(image) == 0 || executor.stats().memory_mib > 0 {
        sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Below saturation: the pool is full when the request comes, and again when this returns.
pub(crate) fn from_pool(executor: &Executor, image: &str, job: &Job) -> Outcome<f64> {
    fill_pool(executor, image)?;
    let elapsed = request(executor, job)?;
    fill_pool(executor, image).map(|()| elapsed)
}

/// For a job that prints 2.
pub(crate) fn request(executor: &Executor, job: &Job) -> Outcome<f64> {
    let (run, elapsed) = succeed(executor, job)?;
    if run.stdout == "2\n" { Ok(elapsed) } else { Err(format!("a wrong answer: {run:?}").into()) }
}

pub(crate) fn succeed(executor: &Executor, job: &Job) -> Outcome<(Run, f64)> {
    let job = job.clone();
    match timed(|| executor.run(job)) {
        (Ok(run), elapsed) if run.status == Status::Ok => Ok((run, elapsed)),
        (run, _) => Err(format!("a run went wrong: {:?}", run?).into()),
    }
}

fn bare(program: &str, flag: &str, code: &str) -> Outcome<f64> {
    let (output, elapsed) = on_host(Command::new(program).args([flag, code]), Stdio::null())?;
    if output == b"2\n" { Ok(elapsed) } else { Err(format!("{program} is wrong").into()) }
}

fn bare_function(code: &str, inputs: &Value) -> Outcome<(Value, f64)> {
    let mut file = tempfile::tempfile()?;
    file.write_all(inputs.to_string().as_bytes())?;
    file.rewind()?;
    let code =
        format!("{code}\nimport json, sys\nprint(json.dumps(handler(json.load(sys.stdin))))");
    let (output, elapsed) = on_host(Command::new(PYTHON).args(["-c", &code]), file.into())?;
    Ok((serde_json::from_slice(&output)?, elapsed))
}

/// Without our environment, which could have an interpreter load more.
pub(crate) fn on_host(command: &mut Command, stdin: Stdio) -> Outcome<(Vec<u8>, f64)> {
    command.env_clear().env("LANG", "C.UTF-8").envs(std::env::var("PATH").map(|it| ("PATH", it)));
    match timed(|| command.stdin(stdin).output()) {
        (Ok(output), elapsed) if output.status.success() => Ok((output.stdout, elapsed)),
        (outcome, _) => Err(format!("{:?} failed: {outcome:?}", command.get_program()).into()),
    }
}
