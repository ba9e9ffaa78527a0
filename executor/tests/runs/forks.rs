//! Copies of a running sandbox.

use std::collections::HashSet;
use std::io::Read;

use oncevm_executor::{Executor, Job, SandboxSpec};

use crate::sandboxes::read_until;
use crate::support::*;

const COUNTER: &str = "count=0; while read step; do count=$((count + step)); echo $count; done";

fn copies_are_whole_and_independent(executor: &Executor) {
    let original = executor.sandbox(SandboxSpec::new("bash").file("given", "")).unwrap();
    let counter = original.spawn(shell(COUNTER)).unwrap();
    original.spawn(Job::exec(["sh", "-c", "while :; do echo busy; sleep 0.1; done"])).unwrap();
    counter.write(b"40\n").unwrap();
    read_until(&counter, "40\n");
    stdout_of(&original, "echo before > file");
    // It leaves a request waiting in the guest.
    counter.read(Default::default()).unwrap();

    let checkpoint = original.checkpoint().unwrap();
    stdout_of(&original, "echo original > file");
    let copies = [(); 2].map(|()| checkpoint.start().unwrap());
    drop(checkpoint);
    let mut randoms = HashSet::new();
    for (step, copy) in (1..).zip(&copies) {
        let mut random = [0; 16];
        randoms.insert(stdout_of(copy, "head -c 16 /dev/urandom | base64"));
        copy.read_file("/proc/sys/kernel/random/uuid").unwrap().read_exact(&mut random).unwrap();
        randoms.insert(format!("{random:?}"));
        assert_eq!(stdout_of(copy, "cat file; echo copy > file"), "before\n");
        let own = copy.process(counter.id()).unwrap();
        own.write(format!("{step}\n").as_bytes()).unwrap();
        assert_eq!(read_until(&own, "\n"), format!("{}\n", 40 + step));
        assert_eq!(summary(&copy.diff().unwrap()), ["Added File /workspace/file"]);
    }
    assert_eq!(randoms.len(), 4);
    counter.write(b"9\n").unwrap();
    assert_eq!(read_until(&counter, "\n"), "49\n");
    assert_eq!(stdout_of(&original, "cat file"), "original\n");
    drop(original);
    assert_eq!(stdout_of(&copies[0], "cat file"), "copy\n");
}

#[test]
#[ignore = "saves a VM"]
fn in_workers() {
    copies_are_whole_and_independent(&EXECUTOR);
}

#[test]
#[ignore = "saves a VM"]
fn in_process() {
    copies_are_whole_and_independent(&Executor::builder().in_process().start().unwrap());
}

#[test]
#[ignore = "saves a VM"]
fn a_fork_in_the_middle_of_a_job_disturbs_neither() {
    let original = EXECUTOR.sandbox(SandboxSpec::new("bash").file("main.sh", "theirs")).unwrap();
    std::thread::scope(|scope| {
        let script = "touch on; until [ -e stop ]; do seq 1000; done >&2; echo done";
        let running = scope.spawn(|| original.run(job("bash", script)).unwrap());
        stdout_of(&original, "until [ -e on ]; do sleep 0.1; done");
        let copy = original.fork().unwrap();
        assert_eq!(stdout_of(&copy, "touch stop; cat main.sh"), "theirs");
        stdout_of(&original, "touch stop");
        assert_eq!(running.join().unwrap().stdout, "done\n");
    });
}

#[test]
#[ignore = "saves a VM"]
fn a_copys_processes_are_signalled_after_the_kernel_is_reseeded() {
    let script = "trap 'read -r id < /proc/sys/kernel/random/uuid; echo $id' URG; echo ready
                  until [ -e stop ]; do :; done; echo stopped";
    let original = sandbox("bash");
    let busy = original.spawn(Job::exec(["sh", "-c", script])).unwrap();
    read_until(&busy, "ready\n");
    let checkpoint = original.checkpoint().unwrap();
    let copies = [(); 2].map(|()| checkpoint.start().unwrap());
    let drawn = copies.map(|copy| read_until(&copy.process(busy.id()).unwrap(), "\n"));
    assert_ne!(drawn[0], drawn[1]);
    original.write_file("stop", &b""[..]).unwrap();
    assert_eq!(read_until(&busy, "\n"), "stopped\n");
}
