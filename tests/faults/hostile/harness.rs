//! An executor with a hostile image and an honest one.

use std::panic::Location;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};
use std::{fs, thread};

use oncevm_executor::{Ceilings, Executor, Job, Run, Status};
use oncevm_image::{Recipe, Silent};
use oncevm_protocol::{BOOTED, READY, Reply};
use oncevm_test_support::tiny::{self, ANSWER};
use tempfile::TempDir;

use super::script::{self, Act, FOR_EVER, LONG_TIMEOUT, On, frame, repeat};

/// The limit for runs that must reach it.
pub(super) const SHORT_TIMEOUT: Duration = Duration::from_millis(700);
/// What any attack may add to this process's memory.
const MAX_GROWTH_KIB: u64 = 8 << 10;

/// The kernel finds no agent in the initramfs, and so starts the disk's program.
const AS_AGENT: &str =
    "kernel_arguments = 'rdinit=/none root=/dev/vda rootfstype=erofs init=/guest'
                        [language]\nextensions = ['x']\ncommand = ['x']
                        runner = { file = 'hostile/answer', cells = ['x'] }";

pub(super) struct Harness {
    pub(super) executor: Executor,
    _directory: TempDir,
    _exclusive: MutexGuard<'static, ()>,
}

impl Harness {
    pub(super) fn new() -> Self {
        let (_exclusive, directory) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
        let store = tiny::store(&directory.path().join("store"));
        let script = script::encode([
            (On::Boot, Act::Send(frame(&(BOOTED, Reply::Done)), 1)),
            (On::Boot, Act::Send(frame(&(READY, Reply::Done)), 1)),
            (On::Prepare, repeat(Reply::Connected, FOR_EVER)),
        ]);
        let mut ceilings = Ceilings::default();
        ceilings.result_bytes = 1 << 20;
        let executor = Executor::builder().store(store.path()).ceilings(ceilings).start().unwrap();
        for (name, machine) in [("hostile", AS_AGENT), ("honest", "")] {
            let recipe = Recipe::from_file(tiny::recipe(directory.path(), name, machine, &script));
            store.build(&recipe.unwrap(), &Silent).unwrap();
            executor.prepare(name).unwrap();
        }
        Self { executor, _directory: directory, _exclusive }
    }

    /// Does `attack`, which must take bounded time and memory, while a neighbour runs.
    #[track_caller]
    pub(super) fn bounded<T>(&self, attack: impl FnOnce(&Executor) -> T) -> T {
        // This sets the peak back to what is in use.
        fs::write("/proc/self/clear_refs", "5").unwrap();
        let (executor, before, started) = (&self.executor, peak_kib(), Instant::now());
        let (outcome, neighbour) = thread::scope(|scope| {
            let job = Job::command("honest", ["/guest"]).wall_time(LONG_TIMEOUT);
            let neighbour = scope.spawn(|| executor.run(job).unwrap());
            (attack(executor), neighbour.join().unwrap())
        });
        assert_eq!((neighbour.status, &*neighbour.stdout), (Status::Ok, ANSWER), "{neighbour:?}");
        let (growth, time) = (peak_kib().saturating_sub(before), started.elapsed());
        println!("{}: {growth} KiB more, in {time:.1?}", Location::caller());
        assert!(growth < MAX_GROWTH_KIB && time < LONG_TIMEOUT / 2, "{growth} KiB in {time:?}");
        outcome
    }

    /// The job must end with this status, and with `cause` in its error.
    #[track_caller]
    pub(super) fn expect(&self, status: Status, cause: &str, job: Job) -> Run {
        let run = self.bounded(|executor| executor.run(job).unwrap());
        let error = run.error.as_ref().map(|it| format!("{}: {}", it.kind, it.message));
        let error = error.unwrap_or_default();
        assert!(run.status == status && error.contains(cause), "{}: {error:.300}", run.status);
        assert!(!error.contains(char::is_control) && error.len() < 2100, "{error:.300}");
        run
    }
}

fn peak_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}
