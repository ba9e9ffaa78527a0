//! What a worker has while its guest runs, and what happens where it cannot be confined.

use std::fs;
use std::path::Path;
use std::process::Command;

use oncevm_executor::{Executor, Job};
use oncevm_test_support::eventually;
use oncevm_test_support::processes::{children, kill_child, status};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};

use crate::support::*;

/// For `setpriv`. The one capability stands in for the kvm group and a store of the user's own.
const AS_ANOTHER_USER: [&str; 5] = [
    "--reuid=4242",
    "--regid=4242",
    "--clear-groups",
    "--inh-caps=+dac_override",
    "--ambient-caps=+dac_override",
];

fn assert_confined(pid: u32) {
    assert_layers(pid, 256);
    let kinds = ["socket:", "kvm-vm", "kvm-vcpu", ".erofs", "/memory", "/pagemap", "/null"];
    assert_eq!(descriptors(pid, &kinds), [2, 1, 1, 1, 1, 1, 2]);
}

pub(crate) fn assert_layers(pid: u32, guest_mib: u64) {
    let at = |name: &str| format!("/proc/{pid}/{name}");
    for task in fs::read_dir(at("task")).unwrap() {
        let thread = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
        let field = |name| status(thread, name).unwrap();
        assert_eq!([field("Seccomp"), field("NoNewPrivs")], ["2", "1"]);
        assert_eq!(["CapEff", "CapPrm", "CapAmb", "CapBnd"].map(field), ["0000000000000000"; 4]);
        assert!(field("Uid").split_whitespace().all(|uid| uid != "0"));
    }
    assert_eq!(fs::read(at("environ")).unwrap(), b"");
    assert_eq!(fs::read_dir(at("root")).unwrap().count(), 0);
    let network = fs::read_to_string(at("net/dev")).unwrap();
    assert_ne!(fs::read_link(at("ns/net")).unwrap(), fs::read_link("/proc/self/ns/net").unwrap());
    assert!(!network.contains("eth"), "{network}");

    let limits = fs::read_to_string(at("limits")).unwrap();
    let address_space = (guest_mib + 64) << 20;
    for (name, value) in [("open files", 0), ("file size", 0), ("address space", address_space)] {
        let line = limits.lines().find_map(|line| line.strip_prefix(&format!("Max {name}")));
        assert_eq!(line.unwrap().split_whitespace().nth(1).unwrap(), value.to_string());
    }
}

/// How many it has of each kind. It may have no other.
pub(crate) fn descriptors(pid: u32, kinds: &[&str]) -> Vec<usize> {
    let mut held = vec![0; kinds.len()];
    for entry in fs::read_dir(format!("/proc/{pid}/fd")).unwrap() {
        let target = fs::read_link(entry.unwrap().path()).unwrap().display().to_string();
        let kind = kinds.iter().position(|kind| target.contains(kind));
        held[kind.unwrap_or_else(|| panic!("a worker holds {target}"))] += 1;
    }
    held
}

#[test]
fn a_worker_has_nothing_but_its_vm() {
    let _alone = exclusive();
    // The shell leaks a descriptor to the executor, as an embedder might.
    let running = Running::start(Command::new("sh").args(["-c", "exec \"$@\" 7</", "sh", ONCEVM]));
    assert_confined(running.worker);
    assert_eq!(running.finish(), (Some(0), String::new()));
}

#[test]
fn an_ordinary_user_gets_the_same() {
    let _alone = exclusive();
    let mut command = Command::new("setpriv");
    if rustix::process::geteuid().is_root() {
        command.args(AS_ANOTHER_USER);
    }
    let running = Running::start(command.arg(ONCEVM));
    assert_confined(running.worker);
    assert_eq!(running.finish(), (Some(0), String::new()));
}

fn without(calls: &[i64], arguments: &[&str]) -> Finished {
    thread_without(calls, || finish(Command::new(ONCEVM).args(arguments), ""))
}

/// Does `work` as on a kernel that lacks these system calls.
fn thread_without<T: Send>(calls: &[i64], work: impl FnOnce() -> T + Send) -> T {
    let rules = calls.iter().map(|call| (*call, Vec::new())).collect();
    let absent = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, absent, TargetArch::x86_64);
    let filter: BpfProgram = filter.unwrap().try_into().unwrap();
    // A filter binds only this thread and what it starts.
    let run = || {
        seccompiler::apply_filter(&filter).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

#[test]
fn no_guest_runs_where_a_required_layer_is_missing() {
    let _alone = exclusive();
    let run = ["run", "python", "-c", "print(42)"];
    let (namespaces, landlock) = (libc::SYS_unshare, libc::SYS_landlock_create_ruleset);
    for (calls, cause) in [
        (&[libc::SYS_seccomp][..], "seccomp"),
        (&[libc::SYS_capset], "capabilities"),
        (&[namespaces, landlock], "namespaces or Landlock"),
    ] {
        without(calls, &run).assert_refused(cause);
        assert_eq!(without(calls, &["doctor"]).code, 1);
    }
    let unconfined = without(&[libc::SYS_seccomp], &[&run[..], &["--in-process"]].concat());
    assert_eq!(unconfined.stdout, "42\n");

    assert_eq!(without(&[landlock], &run).stdout, "42\n");
    let report = without(&[landlock], &["doctor"]).stdout;
    assert!(report.contains("landlock     not in force"), "{report}");
    assert!(report.contains("seccomp      in force"), "{report}");
}

#[test]
fn a_named_worker_or_cgroup_must_be_usable() {
    let _alone = exclusive();
    let run = ["run", "python", "-c", "print(42)"];
    let with = |name, path: &Path| finish(Command::new(ONCEVM).args(run).env(name, path), "");
    let worker = Path::new(ONCEVM).with_file_name("oncevm-worker");
    assert_eq!(with("ONCEVM_WORKER", &worker).stdout, "42\n", "build it with --workspace");
    for (name, path, cause) in [
        ("ONCEVM_WORKER", "/no/such/worker", "cannot start the worker /no/such/worker"),
        ("ONCEVM_WORKER", "/bin/true", "cannot start the workers' launcher"),
        ("ONCEVM_CGROUP", "/proc", "not in a cgroup v2 hierarchy"),
    ] {
        with(name, path.as_ref()).assert_refused(cause);
    }
}

#[test]
#[ignore = "changes the cgroups of the machine"]
fn in_the_rig_each_worker_has_a_cgroup_that_goes_with_it() {
    let _alone = exclusive();
    assert!(std::env::var_os("ONCEVM_RIG").is_some(), "this test is for the rig only");
    let delegated = Path::new("/sys/fs/cgroup/delegated");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids +cpu").unwrap();
    fs::create_dir(delegated).unwrap();

    let mut running = Running::start(Command::new(ONCEVM).env("ONCEVM_CGROUP", delegated));
    assert_confined(running.worker);
    let own = delegated.join(format!("oncevm-{}-1", running.launcher));
    let read = |file| fs::read_to_string(own.join(file)).unwrap().trim().to_owned();
    // Before Linux 6.12, a kernel thread of KVM's is there too.
    assert!(read("cgroup.procs").lines().any(|pid| pid == running.worker.to_string()));
    let limits = ["memory.max", "pids.max", "cpu.max"].map(read);
    assert_eq!(limits, ["335544320", "5", "100000 100000"]);

    running.command.kill().unwrap();
    wait_until(|| !own.exists());
    running.finish();

    // As in a container whose seccomp profile hides that call.
    let running = thread_without(&[libc::SYS_clone3], || {
        Running::start(Command::new(ONCEVM).env("ONCEVM_CGROUP", delegated))
    });
    let cgroup = fs::read_to_string(format!("/proc/{}/cgroup", running.worker)).unwrap();
    assert!(cgroup.contains("/delegated/oncevm-"), "{cgroup}");
    assert_eq!(running.finish().0, Some(0));
    fs::remove_dir(delegated).unwrap();
}

#[test]
#[ignore = "runs as a user that has no other process"]
fn in_the_rig_no_process_limit_makes_a_run_hang() {
    let _alone = exclusive();
    let with_limit = |limit| {
        let mut command = Command::new("prlimit");
        command.args([&format!("--nproc={limit}"), "setpriv"]).args(AS_ANOTHER_USER);
        finish(command.args([ONCEVM, "run", "python", "-t", "10m", "-c", "print(42)"]), "")
    };
    let failures = Vec::from_iter((4..40).map(with_limit).take_while(|run| run.stdout != "42\n"));
    assert!((1..36).contains(&failures.len()), "{failures:?}");
    assert!(failures.iter().all(|run| run.code == 125), "{failures:?}");
}

#[test]
fn a_launcher_keeps_a_spare_worker_with_an_empty_vm_and_does_without_one_that_was_killed() {
    let _alone = exclusive();
    let executor = Executor::builder().start().unwrap();
    let run = || executor.run(Job::new("python", "print(42)")).unwrap().stdout;
    let spares = || {
        let all = children(std::process::id()).into_iter().flat_map(children);
        Vec::from_iter(
            all.filter(|pid| status(*pid, "Name").is_some_and(|it| it == "oncevm-spare")),
        )
    };
    assert_eq!([run(), run(), run()], ["42\n"; 3]);
    let has_vm = |pid: &u32| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|it| fs::read_link(it.path()).is_ok_and(|it| it.ends_with("anon_inode:kvm-vm")))
    };
    let used = eventually(|| spares().into_iter().find(has_vm));
    assert_eq!(run(), "42\n");
    wait_until(|| has_ended(used));
    let spare = eventually(|| spares().into_iter().find(has_vm));
    assert!(kill_child(status(spare, "PPid").unwrap().parse().unwrap(), spare));
    wait_until(|| has_ended(spare));
    assert_eq!(run(), "42\n");
}
