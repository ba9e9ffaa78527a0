//! Real VMs whose agent misbehaves on its channel, beside an honest neighbour.

mod plain;
mod script;
mod sessions;

use std::panic::Location;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};
use std::{fs, thread};

use oncevm_executor::{Ceilings, Executor, Job, Run, Status};
use oncevm_image::{Recipe, Silent};
use oncevm_protocol::ToHost;
use oncevm_test_support::tiny::{self, ANSWER};
use tempfile::TempDir;

use self::script::{Act, FOR_EVER, On, flood, send};

/// The limit for runs that must not reach it.
const AMPLE: Duration = Duration::from_secs(300);
/// The limit for runs that must.
const BRIEF: Duration = Duration::from_millis(700);
/// What any misdeed may add to this process's memory. The finite flood is three times as large.
const MAX_GROWTH_KIB: u64 = 8 << 10;
const FLOOD_BYTES: u32 = 24 << 20;

/// The kernel finds no agent in the initramfs, and so starts the disk's program.
const AS_AGENT: &str =
    "kernel_arguments = 'rdinit=/none root=/dev/vda rootfstype=erofs init=/guest'
                        [language]\nextensions = ['x']\ncommand = ['x']
                        runner = { file = 'hostile/answer', cells = ['x'] }";

struct Arena {
    executor: Executor,
    _folder: TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Arena {
    fn new() -> Self {
        let (_turn, folder) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
        let store = tiny::store(&folder.path().join("store"));
        let script = script::encode([
            (On::Boot, send(ToHost::Booted)),
            (On::Boot, send(ToHost::Ready)),
            (On::Prepare, flood(ToHost::Booted, FOR_EVER)),
        ]);
        let mut ceilings = Ceilings::default();
        ceilings.result_bytes = 1 << 20;
        let executor = Executor::builder().store(store.path()).ceilings(ceilings).start().unwrap();
        for (name, machine) in [("hostile", AS_AGENT), ("honest", "")] {
            let recipe = Recipe::from_file(tiny::recipe(folder.path(), name, machine, &script));
            store.build(&recipe.unwrap(), &Silent).unwrap();
            executor.prepare(name).unwrap();
        }
        Self { executor, _folder: folder, _turn }
    }

    /// Does `misdeed`, which must take bounded time and memory, while a neighbour runs.
    #[track_caller]
    fn endure<T>(&self, misdeed: impl FnOnce(&Executor) -> T) -> T {
        // This sets the peak back to what is in use.
        fs::write("/proc/self/clear_refs", "5").unwrap();
        let (executor, before, started) = (&self.executor, peak_kib(), Instant::now());
        let (outcome, neighbour) = thread::scope(|scope| {
            let job = Job::command("honest", ["/guest"]).wall_time(AMPLE);
            let neighbour = scope.spawn(|| executor.run(job).unwrap());
            (misdeed(executor), neighbour.join().unwrap())
        });
        assert_eq!((neighbour.status, &*neighbour.stdout), (Status::Ok, ANSWER), "{neighbour:?}");
        let (growth, time) = (peak_kib().saturating_sub(before), started.elapsed());
        println!("{}: {growth} KiB more, in {time:.1?}", Location::caller());
        assert!(growth < MAX_GROWTH_KIB && time < AMPLE / 2, "{growth} KiB in {time:?}");
        outcome
    }

    /// The job must end with this status, and with `cause` in its error.
    #[track_caller]
    fn ends(&self, status: Status, cause: &str, job: Job) -> Run {
        let run = self.endure(|executor| executor.run(job).unwrap());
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

/// What ends a VM in any conversation, and the cause that is given.
fn fatal_acts() -> [(Act, &'static str); 8] {
    let shout = "\x1b[2J\n".repeat(1000);
    [
        (Act::Send(b"\x03\0\0\0\xff\xff\xff".into(), FOR_EVER), "a frame is malformed"),
        (Act::Send(u32::MAX.to_le_bytes().into(), FOR_EVER), "4294967295 bytes is too long"),
        (flood(ToHost::Ready, FOR_EVER), "out of turn"),
        (send(ToHost::Reply(u32::MAX, oncevm_protocol::session::Reply::Done)), "out of turn"),
        (send(ToHost::Failure(&shout)), "the guest's agent failed"),
        (Act::HangUp, "closed its connection"),
        (Act::Reboot, "the guest"),
        (Act::Die, "the guest"),
    ]
}

/// One test, since each would boot both images.
#[test]
#[ignore = "boots twice, and floods"]
fn every_misdeed_ends_in_bounded_time_and_memory_and_spares_a_neighbour() {
    let arena = Arena::new();
    plain::nonsense_and_reboots(&arena);
    plain::silence(&arena);
    plain::floods(&arena);
    plain::false_successes(&arena);
    plain::a_flood_in_the_pool(&arena);
    sessions::nonsense_and_reboots(&arena);
    sessions::silence_and_floods(&arena);
    sessions::false_diffs(&arena);
    sessions::false_displays(&arena);
    sessions::sandboxes(&arena);
    let stats = arena.executor.stats();
    assert_eq!((stats.running, stats.sandboxes), (0, 0));
}
