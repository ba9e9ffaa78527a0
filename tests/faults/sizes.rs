//! Machine sizes. The image draws a number as it boots, which tells its snapshots apart.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use oncevm_executor::{Ceilings, Error, Executor, Job, Machine, Quota, SandboxSpec, Status};
use oncevm_test_support::processes::{status, workers};
use oncevm_test_support::registry::with_registries;
use oncevm_test_support::tiny;
use tempfile::TempDir;

use crate::tenants::{Boots, LONG_TIMEOUT, Setup};

fn read(executor: &Executor, job: Job, path: &str) -> String {
    let run = executor.run(job.args(["/guest", path]).wall_time(LONG_TIMEOUT)).unwrap();
    assert_eq!(run.status, Status::Ok, "{run:?}");
    run.stdout
}

fn sized(machine: Machine) -> Job {
    Job::command("tiny", [""; 0]).machine(machine)
}

#[test]
#[ignore = "boots four times"]
fn a_size_boots_once_and_is_bounded_and_counted() {
    let (_lock, directory) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
    let store = tiny::built(directory.path(), "start = ['/guest', 'draw', '/tmp/drawn']");
    let setup = Setup { store, boots: Boots::default() };
    let mut low = Ceilings::default();
    low.memory_mib = 80;
    let start = || {
        let quota = Quota::new().ceilings(low.clone()).disk_mib(20);
        setup.builder().memory_mib(200).max_tenant_snapshots(2).tenant("a", quota).start().unwrap()
    };
    let (executor, new) = (start(), Machine::new());
    let number = |executor: &Executor, machine| read(executor, sized(machine), "/tmp/drawn");
    let common = number(&executor, new);
    assert_eq!(number(&executor, new.memory_mib(64).vcpus(1)), common);

    for (job, problem) in [
        (sized(new.memory_mib(81)).tenant("a"), "memory_mib: 81 is above the ceiling of 80"),
        (sized(new.disk_mib(21)).tenant("a"), "the tenant's disk_mib is 20"),
        (sized(new.memory_mib(201)), "all VMs together get 200"),
    ] {
        let error = executor.run(job.args(["/guest"])).unwrap_err().to_string();
        assert!(error.starts_with("machine.") && error.contains(problem), "{error}");
    }
    assert_eq!(setup.boots(), 1);

    let large = new.memory_mib(96).disk_mib(32);
    let of_large = number(&executor, large);
    let memory = read(&executor, sized(large), "/proc/meminfo");
    let total_kib: u32 = memory.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!((64 << 10..96 << 10).contains(&total_kib), "{memory}");
    assert!(read(&executor, sized(large), "/proc/partitions").contains("32768 vdb"));
    assert!(of_large != common && number(&start(), large) == of_large);

    let spec = || SandboxSpec::new("tiny").machine(large);
    let sandbox = executor.sandbox(spec()).unwrap();
    assert_eq!((sandbox.machine(), setup.boots()), (large.vcpus(1), 2));
    assert!(executor.stats().memory_mib >= 96);
    // Sandboxes get half of the memory, which has room for the image's own size twice.
    assert!(matches!(executor.sandbox(spec()), Err(Error::Overloaded { .. })));
    let error = sandbox.run(Job::exec(["/guest"]).machine(new.vcpus(2))).unwrap_err();
    assert_eq!(error.to_string(), "machine: a sandbox gets its size as it starts");
    drop((sandbox, executor));

    let executor = start();
    let [_, last] = [72, 80].map(|mib| number(&executor, new.memory_mib(mib)));
    assert_eq!([new, new.memory_mib(80)].map(|it| number(&executor, it)), [common, last]);
    assert_eq!((setup.boots(), setup.tenant_snapshots().len()), (4, 2));
}

#[test]
#[ignore = "boots four times"]
fn sizes_share_their_packages_and_tenants_do_not_share_sizes() {
    with_registries(|_| {
        let (_lock, directory) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
        let language = "[language]\nextensions = ['x']\ncommand = ['/guest']\n\
            packages = { ecosystem = 'npm', node = '20.19.2' }\n\
            runner = { file = 'tiny/answer', command = ['/guest', 'draw', '/tmp/drawn'] }";
        let store = tiny::built(directory.path(), language);
        let executor =
            Executor::builder().store(store.path()).allow_packages(true).start().unwrap();
        let job =
            |tenant, mib| sized(Machine::new().memory_mib(mib)).packages(["noisy"]).tenant(tenant);
        let [first, second, own_size, again] = [("a", 80), ("b", 80), ("a", 64), ("a", 80)]
            .map(|(tenant, mib)| read(&executor, job(tenant, mib), "/tmp/drawn"));
        assert!(first != second && first != own_size && first == again);
        assert!(read(&executor, job("b", 80), "/proc/mounts").contains("/opt/packages"));
        assert_eq!(store.path().join("volumes/by-request").read_dir().unwrap().count(), 1);
    });
}

#[test]
#[ignore = "has the guest's kernel clear 6 GiB"]
fn a_guest_uses_6_gib_and_until_then_they_cost_the_host_nothing() {
    let (_lock, directory) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
    let store = tiny::built(directory.path(), "");
    let mut command = Command::new(env!("CARGO_BIN_EXE_oncevm"));
    command.args(
        "run -t 10m --image tiny --memory 6.5G --mode command -- /guest fill 6144".split(' '),
    );
    command.env("ONCEVM_HOME", store.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (mut input, pid) = (child.stdin.take().unwrap(), child.id());
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut resident_mib_at = |line: &str| {
        assert_eq!(lines.next().unwrap().unwrap(), line);
        let resident = workers(pid).into_iter().filter_map(|worker| status(worker, "VmRSS"));
        let kib: u64 = resident.map(|it| it.trim_end_matches(" kB").parse::<u64>().unwrap()).sum();
        input.write_all(b"\n").unwrap();
        kib >> 10
    };
    let (before, after) = (resident_mib_at("mapped"), resident_mib_at("filled"));
    assert!((1..64).contains(&before) && after >= 6144, "{before} MiB, and then {after}");
    assert!(child.wait().unwrap().success());
}
