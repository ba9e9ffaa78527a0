//! Judging `a+b`: as a batch, as plain runs, and in bubblewrap, which shares the host's kernel.

use std::fs;
use std::io::{Seek, Write};
use std::num::NonZero;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use oncevm_executor::{Batch, BatchAttach, BatchRun, Case, Executor, Job};
use oncevm_test_support::samples::{Samples, timed};

use crate::requests::{PYTHON, executor, fill_pool, on_host, succeed};
use crate::{Bench, Outcome, repeat, tell};

const CASES: usize = 200;
const IN_PYTHON: &str = "a, b = map(int, input().split())\nprint(a + b)\n";
const IN_CPP: &str = "#include <iostream>\nint main() { long a, b; std::cin >> a >> b; std::cout << a + b << '\\n'; }\n";
const MANY_LINES: &str = "for number in range(100_000):\n    print(number)\n";
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let cores = thread::available_parallelism().map(NonZero::get)?;
    let (executor, in_turn) =
        (executor()?, Executor::builder().share_snapshots(true).max_running(1).start()?);
    executor.prepare("cpp")?;
    executor.keep_warm("python", cores)?;
    let (python, cpp) =
        (Job::new("python", IN_PYTHON), Job::new("cpp", IN_CPP).compile_time(LONG_TIMEOUT));
    // Another tenant, so that nothing comes from the cache of programs.
    let new_cpp = || cpp.clone().tenant(format!("{:?}", SystemTime::now()));
    let plain = |job: Job, index| {
        check(index, succeed(&executor, &job.stdin(input(index)))?.0.stdout_bytes())
    };
    let bubblewrap = Bubblewrap::new()
        .inspect_err(|error| tell(format_args!("Leaving bubblewrap out: {error}")))
        .ok();

    bench.in_turns("Judging", bench.samples / 40, |turn| {
        repeat(turn, || {
            for index in 0..CASES / 4 {
                fill_pool(&executor, "python")?;
                samples.add(
                    "a+b in Python, from the pool",
                    succeed(&executor, &python.clone().stdin(input(index)))?.1,
                );
            }
            fill_pool(&executor, "python")?;
            one_at_a_time(&in_turn, &cpp, samples)?;
            repeat(10, || single_cases(&executor, &python, samples))?;

            let (judged, ms) = timed(|| judge(&executor, python.clone(), BatchAttach::new()));
            samples.add("200 Python cases as a batch", judged.map(|_| ms)?);
            fill_pool(&executor, "python")?;
            samples.add(
                "200 Python cases as plain runs",
                on_threads(cores, CASES, |it| plain(python.clone(), it))?,
            );
            fill_pool(&executor, "python")?;

            let (judged, ms) = timed(|| judge(&executor, new_cpp(), BatchAttach::new()));
            samples.add("200 C++ cases as a batch, with compiling", ms);
            samples.add("a C++ case, with one on each core", judged?.usage.run_ms / CASES as f64);
            let one_round = on_threads(cores, cores, |index| plain(new_cpp(), index))?;
            samples.add(
                "200 C++ cases compiled each time, scaled up",
                one_round * CASES as f64 / cores as f64,
            );
            bubblewrap.iter().try_for_each(|it| it.measure(cores, samples))
        })
    })
}

fn input(index: usize) -> String {
    format!("{index} 7\n")
}

fn answer(index: usize) -> String {
    format!("{}\n", index + 7)
}

fn check(index: usize, output: &[u8]) -> Outcome<()> {
    (output == answer(index).as_bytes())
        .then_some(())
        .ok_or_else(|| format!("a wrong answer: {output:?}").into())
}

fn judge(executor: &Executor, job: Job, attach: BatchAttach) -> Outcome<BatchRun> {
    let cases =
        (0..CASES).map(|index| Case::new().stdin(input(index)).expected_stdout(answer(index)));
    let judged = executor.run_batch_attached(Batch::new(job).cases(cases), attach)?;
    if judged.passed == CASES {
        Ok(judged)
    } else {
        Err(format!("{:.2000}", format!("{judged:?}")).into())
    }
}

/// From one result to the next is all that a case costs, with its worker, restore and input.
fn one_at_a_time(executor: &Executor, job: &Job, samples: &mut Samples) -> Outcome<()> {
    let mut ends = Vec::new();
    let judged =
        judge(executor, job.clone(), BatchAttach::new().on_case(|_| ends.push(Instant::now())))?;
    for pair in ends.windows(2) {
        samples.add("a C++ case, one at a time", (pair[1] - pair[0]).as_secs_f64() * 1000.0);
    }
    for case in judged.cases {
        samples.add("the CPU time charged to a C++ case", case.run.usage.cpu_ms);
    }
    Ok(())
}

/// A batch of one case is what `/run_code` makes of a request.
fn single_cases(executor: &Executor, sum: &Job, samples: &mut Samples) -> Outcome<()> {
    let judge = |job: Job, case| -> Outcome<(BatchRun, f64)> {
        let (judged, ms) = timed(|| executor.run_batch(Batch::new(job).case(case)));
        fill_pool(executor, "python")?;
        Ok((Some(judged?).filter(|it| it.passed == 1).ok_or("a case went wrong")?, ms))
    };
    let case = Case::new().stdin(input(1)).expected_stdout(answer(1));
    samples.add("a batch of one Python case", judge(sum.clone(), case)?.1);
    let (lines, ms) = on_host(Command::new(PYTHON).args(["-c", MANY_LINES]), Stdio::null())?;
    samples.add("bare: 100,000 lines into a pipe", ms);
    let (judged, _) = judge(Job::new("python", MANY_LINES), Case::new().expected_stdout(lines))?;
    samples.add("the CPU time charged for 100,000 lines", judged.usage.cpu_ms);
    Ok(())
}

/// Returns the milliseconds that all took.
fn on_threads(
    threads: usize,
    count: usize,
    run: impl Fn(usize) -> Outcome<()> + Sync,
) -> Outcome<f64> {
    let next = AtomicUsize::new(0);
    let work = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indexes.take_while(|index| *index < count).try_for_each(&run)
    };
    let (outcome, ms) = timed(|| {
        thread::scope(|scope| {
            let all = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
            all.into_iter().try_for_each(|it| it.join().expect("no case panics"))
        })
    });
    outcome.map(|()| ms)
}

/// Each case gets new namespaces of every kind, and a read-only view of the host's programs.
struct Bubblewrap(tempfile::TempDir);

impl Bubblewrap {
    fn new() -> Outcome<Self> {
        let this = Self(tempfile::tempdir()?);
        fs::write(this.0.path().join("main.py"), IN_PYTHON)?;
        fs::write(this.0.path().join("main.cpp"), IN_CPP)?;
        this.run(&["g++", "--version"], "").map(|_| this)
    }

    fn measure(&self, cores: usize, samples: &mut Samples) -> Outcome<()> {
        let cases = |command: &[&str]| {
            on_threads(cores, CASES, |index| check(index, &self.run(command, &input(index))?))
        };
        samples.add("bubblewrap: 200 Python cases", cases(&[PYTHON, "main.py"])?);
        let (compiled, ms) = timed(|| self.run(&["g++", "-O2", "-o", "main", "main.cpp"], ""));
        samples.add(
            "bubblewrap: 200 C++ cases, with compiling",
            compiled.map(|_| ms)? + cases(&["./main"])?,
        );
        Ok(())
    }

    fn run(&self, program: &[&str], input: &str) -> Outcome<Vec<u8>> {
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
        let mut command = Command::new("bwrap");
        command.args(
            "--unshare-all --die-with-parent --proc /proc --dev /dev --tmpfs /tmp".split(' '),
        );
        for path in ["/usr", "/bin", "/lib", "/lib64", "/etc"]
            .into_iter()
            .filter(|it| Path::new(it).exists())
        {
            command.args(["--ro-bind", path, path]);
        }
        command.arg("--bind").arg(self.0.path()).args(["/workspace", "--chdir", "/workspace"]);
        Ok(on_host(command.args(program), stdin.into())?.0)
    }
}
