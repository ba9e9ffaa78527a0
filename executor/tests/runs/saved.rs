//! Pausing, resuming and named snapshots. Each test has a tenant of its own, since the store lasts.

use std::io::Read;
use std::time::{Duration, SystemTime};

use oncevm_executor::{
    Builder, Error, Executor, Job, Machine, Quota, Sandbox, SandboxSpec, Status,
};

use crate::sandboxes::read_until;
use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn new_tenant() -> String {
    format!("{:?} {:?}", SystemTime::now(), std::thread::current().id())
}

fn builder() -> Builder {
    Executor::builder().share_snapshots(true).memory_mib(u64::MAX).keep_saved_for(HOUR)
}

fn text(sandbox: &Sandbox, path: &str) -> String {
    let mut text = String::new();
    sandbox.read_file(path).unwrap().read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_paused_sandbox_comes_back_in_another_executor_with_its_processes() {
    let (tenant, executor) = (&new_tenant(), builder().start().unwrap());
    let spec = SandboxSpec::new("bash").tenant(tenant).file("a", "1\n").label("team", "x");
    let sandbox = executor.sandbox(spec.idle_timeout(LONG_TIMEOUT)).unwrap();
    let echo = sandbox.spawn(Job::exec(["cat"])).unwrap();
    echo.write(b"before\n").unwrap();
    read_until(&echo, "before\n");
    sandbox.write_file("a", &b"2\n"[..]).unwrap();
    let (paused, id) = (sandbox.pause().unwrap(), &sandbox.id().to_owned());
    assert!(
        sandbox.is_paused() && paused.name == *id && paused.size_bytes < 16 << 20,
        "{paused:?}"
    );
    assert_refused(sandbox.list("."), "it was paused");
    assert_eq!(
        (executor.stats().sandboxes, executor.paused_sandboxes(tenant).unwrap().len()),
        (0, 1)
    );
    drop((sandbox, executor));

    let executor = builder().in_process().start().unwrap();
    let resume = || executor.sandbox(SandboxSpec::resume(id).tenant(tenant));
    let stranger = executor.sandbox(SandboxSpec::resume(id));
    assert!(matches!(stranger, Err(Error::UnknownSandbox { .. })));
    let sandbox = resume().unwrap();
    assert_eq!((sandbox.id(), &*sandbox.labels()["team"]), (&**id, "x"));
    assert!(!sandbox.has_lost_processes() && sandbox.warnings().is_empty());
    assert!(sandbox.idle_time_left() > LONG_TIMEOUT / 2);
    assert_refused(resume(), "is running");
    assert_refused(executor.paused_sandbox(tenant, id), "is running");
    assert!(executor.paused_sandboxes(tenant).unwrap().is_empty());
    let echo = sandbox.process(echo.id()).unwrap();
    echo.write(b"after\n").unwrap();
    assert_eq!(read_until(&echo, "\n"), "after\n");
    assert!(String::from_utf8(sandbox.patch().unwrap()).unwrap().ends_with("-1\n+2\n"));

    // A second pause has the changes of both. Losing the VM then loses only what came later.
    sandbox.write_file("b", &b"second"[..]).unwrap();
    sandbox.pause().unwrap();
    resume().unwrap().write_file("b", &b"lost"[..]).unwrap();
    assert!(executor.paused_sandbox(tenant, id).unwrap().is_rolled_back);
    let sandbox = resume().unwrap();
    assert_eq!([text(&sandbox, "a"), text(&sandbox, "b")], ["2\n", "second"]);
    assert!(sandbox.warnings()[0].contains("as it was at that pause"));
    sandbox.destroy();
    assert!(matches!(resume(), Err(Error::UnknownSandbox { .. })));
}

#[test]
fn a_snapshot_starts_many_and_counts_against_its_tenant() {
    let (tenant, small) = (&new_tenant(), &(new_tenant() + "small"));
    let builder = builder().tenant(tenant, Quota::new().max_saved(1));
    let executor = builder.tenant(small, Quota::new().saved_mib(1)).start().unwrap();
    let original =
        executor.sandbox(SandboxSpec::new("bash").tenant(tenant).file("a", "1")).unwrap();
    for name in ["", ".", "../x", "a/b", "é", &"x".repeat(65)] {
        assert_refused(original.save_snapshot(name), "name: it must be 1 to 64");
    }
    assert_eq!(original.save_snapshot("Base").unwrap().name, "base");
    original.write_file("a", &b"2"[..]).unwrap();
    assert_refused(original.save_snapshot("base"), "replace or delete it");
    assert_refused(original.save_snapshot("other"), "max_saved of 1");
    assert_refused(original.pause(), "max_saved of 1");

    let spec = || SandboxSpec::snapshot("BASE").tenant(tenant);
    let copies = [spec(), spec().file("b", "")].map(|it| executor.sandbox(it).unwrap());
    copies[0].write_file("a", &b"3"[..]).unwrap();
    assert_eq!([&copies[1], &original].map(|it| text(it, "a")), ["1", "2"]);
    assert!(copies[0].id() != copies[1].id() && copies[1].diff().unwrap().list.is_empty());
    let [first, second] = copies.each_ref().map(|it| text(it, "/proc/sys/kernel/random/uuid"));
    assert_ne!(first, second);
    assert_refused(executor.sandbox(spec().machine(Machine::new().vcpus(2))), "machine: it stays");
    assert_refused(executor.sandbox(spec().tenant(small)), "no snapshot named");

    copies[0].replace_snapshot("base").unwrap();
    assert_eq!(text(&executor.sandbox(spec()).unwrap(), "a"), "3");
    executor.remove_snapshot(tenant, "base").unwrap();
    assert!(executor.snapshots(tenant).unwrap().is_empty());
    assert_eq!(text(&copies[1].fork().unwrap(), "a"), "1");

    // The quota is passed only once it has been saved, and it then runs on.
    let refused = executor.sandbox(SandboxSpec::new("bash").tenant(small).file("a", "4")).unwrap();
    assert!(matches!(refused.pause(), Err(Error::QuotaExceeded { .. })));
    assert_eq!(text(&refused, "a"), "4");
}

#[test]
fn what_has_expired_is_gone() {
    let tenant = &new_tenant();
    let executor = builder().keep_saved_for(Duration::from_millis(1)).start().unwrap();
    let sandbox = executor.sandbox(SandboxSpec::new("bash").tenant(tenant)).unwrap();
    sandbox.pause().unwrap();
    oncevm_test_support::wait_until(|| executor.paused_sandboxes(tenant).unwrap().is_empty());
    let resumed = executor.sandbox(SandboxSpec::resume(sandbox.id()).tenant(tenant));
    assert!(matches!(resumed, Err(Error::UnknownSandbox { .. })));
    executor.remove_expired().unwrap();
    assert!(store().saved_slots(tenant, oncevm_image::SavedKind::Sandbox).unwrap().is_empty());
}

#[test]
fn both_deadlines_can_be_moved_either_way() {
    let (half, instant) = (LONG_TIMEOUT / 2, Some(Duration::from_millis(1)));
    let spec = SandboxSpec::new("bash").lifetime(half).idle_timeout(half);
    for (lifetime, idle, reason) in [(instant, None, "lifetime"), (None, instant, "idle")] {
        let sandbox = EXECUTOR.sandbox(spec.clone()).unwrap();
        assert_refused(sandbox.extend(Some(25 * HOUR), instant), "above the ceiling");
        sandbox.extend(Some(LONG_TIMEOUT), Some(LONG_TIMEOUT)).unwrap();
        assert!(sandbox.time_left() > half && sandbox.idle_time_left() > half);
        let _ = sandbox.extend(lifetime, idle);
        assert!(oncevm_test_support::eventually(|| sandbox.ending()).contains(reason));
    }
}

#[test]
fn a_sandbox_that_waits_for_a_drain_reaches_no_deadline() {
    let (executor, instant) = (builder().start().unwrap(), Some(Duration::from_millis(1)));
    let sandbox = executor.sandbox(SandboxSpec::new("bash").tenant(new_tenant())).unwrap();
    sandbox.suspend_deadlines();
    sandbox.extend(instant, instant).unwrap();
    oncevm_test_support::wait_until(|| sandbox.time_left().is_zero());
    assert_eq!(stdout_of(&sandbox, "echo on"), "on\n");
    sandbox.pause_for_shutdown().unwrap();
}

/// Each kind of change that the overlay records, and a program that holds a deleted file open.
const CHANGES: &str = "
    rm -r /usr/share/doc/bash /usr/bin/yes; mkdir /usr/share/doc/bash; mv /usr/share/doc/sed /sed
    echo more >> /etc/passwd; mkdir -m 500 closed; echo mine > main.sh; echo 2 > given; rm gone
    ln given linked; ln -s nowhere dangling; mkfifo fifo; touch -d 2001-02-03 main.sh
    head -c 700000 /dev/urandom > random; chown 7:8 random; chmod 6755 random
    truncate -s 40G sparse; echo middle | dd of=sparse bs=1M seek=9 conv=notrunc status=none
    chmod 711 /mnt; mv /home/user /home/moved; mkdir /home/user
    exec 3> deleted; rm deleted; sleep 1000 &";
const FINGERPRINT: &str = "
    stat -c '%n %F %a %u %g %h %y %s %N' main.sh given linked dangling fifo random sparse
    stat -c '%a %u %y' closed /mnt /mnt/data /home/*; ls -A . /sed /usr/share/doc/bash; ls /usr/bin/yes /usr/share/doc/sed 2>&1 || :
    md5sum random main.sh /etc/passwd; head -c 10M sparse | md5sum";

fn boots_from_its_files(machine: Machine) {
    let (tenant, executor) = (&new_tenant(), builder().start().unwrap());
    let spec = SandboxSpec::new("bash").tenant(tenant).machine(machine).env("KEPT", "yes");
    let sandbox =
        executor.sandbox(spec.file("given", "1\n").file("gone", "").file("same", "")).unwrap();
    let as_root =
        |sandbox: &Sandbox, script| succeeded(run_in(sandbox, shell(script).user("root"))).stdout;
    as_root(&sandbox, CHANGES);
    let process = sandbox.spawn(Job::exec(["cat"])).unwrap();
    let describe =
        |sandbox: &Sandbox| (as_root(sandbox, FINGERPRINT), summary(&sandbox.diff().unwrap()));
    let before = describe(&sandbox);
    assert!(sandbox.pause().unwrap().size_bytes < 100 << 20);

    let resume = SandboxSpec::resume(sandbox.id()).tenant(tenant);
    let booted = executor.sandbox(resume.clone().reboot()).unwrap();
    assert!(booted.has_lost_processes() && booted.warnings()[0].contains("processes are gone"));
    assert_eq!(describe(&booted), before);
    assert!(booted.processes().is_empty());
    assert!(booted.spawn(Job::exec(["cat"])).unwrap().id() > process.id());
    let script = run_in(&booted, job("bash", "echo $KEPT; cat main.sh"));
    assert_eq!((script.status, &*script.stdout), (Status::Ok, "yes\nmine\n"));

    booted.pause().unwrap();
    let again = executor.sandbox(resume).unwrap();
    assert!(!again.has_lost_processes() && again.processes().len() == 1);
    assert_eq!(describe(&again), before);
    again.destroy();
}

#[test]
#[ignore = "boots"]
fn files_in_memory_survive_a_reboot() {
    boots_from_its_files(Machine::new());
}

#[test]
#[ignore = "boots twice"]
fn files_on_a_scratch_disk_survive_a_reboot() {
    boots_from_its_files(Machine::new().disk_mib(64));
}
