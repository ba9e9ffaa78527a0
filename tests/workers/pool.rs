use std::collections::HashSet;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, process, thread};

use oncevm_executor::{Admitted, Attach, Error, Executor, Job, Status};
use oncevm_test_support::processes::{children, kill_child, status, workers};

use crate::support::*;

fn python(code: &str) -> Job {
    Job::new("PY", code).wall_time(Duration::from_secs(600))
}

fn cpu_nanoseconds(pid: u32) -> u64 {
    let of_thread = |task: fs::DirEntry| {
        let text = fs::read_to_string(task.path().join("schedstat")).unwrap();
        text.split(' ').next().unwrap().parse::<u64>().unwrap()
    };
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().map(of_thread).sum()
}

#[test]
fn waiting_vms_use_no_cpu_serve_once_and_are_replaced() {
    let _alone = exclusive();
    let executor = Executor::builder().warm("python", 3).start().unwrap();
    let first = workers(process::id());
    assert_eq!((first.len(), executor.waiting("Python")), (3, 3));
    let used = || first.iter().copied().map(cpu_nanoseconds).sum::<u64>();
    // The last worker may still be on its way back to sleep.
    wait_until(|| {
        let before = used();
        thread::sleep(Duration::from_secs(2));
        used() == before
    });

    let code = "import os, random; print(random.random(), os.urandom(8).hex(), os.listdir('/tmp'))\n\
                open('/tmp/used', 'w').close()";
    let mut drawn = HashSet::new();
    for _ in 0..5 {
        let run = executor.run(python(code)).unwrap();
        assert!(run.status == Status::Ok && run.stdout.ends_with(" []\n"), "{run:?}");
        drawn.extend(run.stdout.split(' ').take(2).map(String::from));
    }
    assert_eq!(drawn.len(), 10);
    wait_until(|| executor.waiting("python") == 3 && workers(process::id()).len() == 3);
    assert!(workers(process::id()).iter().all(|pid| !first.contains(pid)));

    executor.keep_warm("python", 1).unwrap();
    assert_eq!(workers(process::id()).len(), 1);
    drop(executor);
    assert_eq!(children(process::id()), [0; 0]);
}

#[test]
fn a_waiting_vm_keeps_to_its_share_of_memory() {
    let _alone = exclusive();
    let private_kib = |share| {
        let executor = Executor::builder().waiting_memory_kib(share).warm("python", 1);
        let executor = executor.start().unwrap();
        let anonymous = status(workers(process::id())[0], "RssAnon").unwrap();
        assert_eq!(executor.run(python("print(42)")).unwrap().stdout, "42\n");
        anonymous.trim_end_matches(" kB").parse::<u64>().unwrap()
    };
    let [none, some, default] = [0, 1024, 2048].map(private_kib);
    println!("private KiB with shares of 0, 1024 and 2048: {none}, {some} and {default}");
    assert!(none < some && some <= 1024 && some < default && default <= 2048);
}

#[test]
fn a_pool_outlives_its_workers_and_its_launcher() {
    let _alone = exclusive();
    let executor = Executor::builder().warm("python", 2).start().unwrap();
    let launcher = children(process::id())[0];
    for kills_launcher in [false, true] {
        wait_until(|| executor.waiting("python") == 2 && workers(process::id()).len() == 2);
        let victims = children(launcher);
        match kills_launcher {
            true => assert!(kill_child(process::id(), launcher)),
            false => assert!(victims.iter().all(|pid| kill_child(launcher, *pid))),
        }
        wait_until(|| victims.iter().all(|pid| has_ended(*pid)));
        assert_eq!(executor.run(python("print(42)")).unwrap().stdout, "42\n");
    }
    wait_until(|| executor.waiting("python") == 2);
}

#[test]
fn a_job_just_after_its_launcher_was_killed_runs_or_is_refused() {
    let _alone = exclusive();
    let (warn, warnings) = mpsc::channel();
    let builder = Executor::builder().on_warning(move |text| _ = warn.send(text.to_owned()));
    let executor = builder.warm("python", 1).start().unwrap();
    // Returns once the VM that was taken last is gone, and the one in its place is waiting.
    let settle = || {
        wait_until(|| executor.waiting("python") == 1 && workers(process::id()).len() == 1);
        (children(process::id())[0], workers(process::id())[0])
    };

    // The latest possible moment: the job has its VM, which is still alive.
    let (launcher, worker) = settle();
    let kill = |_: &Admitted| {
        assert!(kill_child(process::id(), launcher));
        wait_until(|| has_ended(worker));
        Ok(())
    };
    let refusal = executor.run_attached(python("print(42)"), Attach::new().on_start(kill));
    assert!(matches!(refusal, Err(Error::Worker { .. })), "{refusal:?}");
    assert_eq!(executor.run(python("print(42)")).unwrap().stdout, "42\n");

    // Its output could not be taken back, so it must not start on a VM that is about to die.
    assert!(kill_child(process::id(), settle().0));
    match executor.run_attached(python("print(42)"), Attach::new().on_output(|_| {})) {
        Ok(run) => assert_eq!((run.status, &*run.stdout), (Status::Ok, "42\n")),
        Err(refusal) => assert!(matches!(refusal, Error::Worker { .. }), "{refusal}"),
    }

    drop(executor);
    let deaths: Vec<_> = warnings.try_iter().filter(|it| it.contains("the launcher of")).collect();
    assert_eq!(deaths.len(), 2, "{deaths:?}");
    assert!(deaths.iter().all(|it| it.contains("was killed by signal 9")), "{deaths:?}");
}

#[test]
fn a_pool_in_process_starts_no_process() {
    let _alone = exclusive();
    let executor = Executor::builder().in_process().warm("python", 1).start().unwrap();
    assert_eq!(executor.run(python("print(42)")).unwrap().stdout, "42\n");
    assert_eq!((children(process::id()), executor.confinement().unwrap()), (vec![], vec![]));
}

#[test]
fn past_its_bounds_the_executor_is_overloaded() {
    let _alone = exclusive();
    let by_count = Executor::builder().max_running(1).max_queued(0);
    let by_memory = Executor::builder().memory_mib(500).queue_timeout(Duration::from_millis(50));
    for (builder, reason) in [(by_count, "queue is full"), (by_memory, "waited too long")] {
        let executor = builder.start().unwrap();
        let (input, keep_open) = std::io::pipe().unwrap();
        let (started, has_started) = mpsc::channel();
        thread::scope(|scope| {
            let attach = Attach::new().stdin(&input).on_output(move |_| _ = started.send(()));
            let job = python("import sys; print(); sys.stdin.read()");
            let first = scope.spawn(|| executor.run_attached(job, attach));
            has_started.recv().unwrap();
            let refusal = executor.run(python(""));
            drop(keep_open);
            let refusal = refusal.unwrap_err();
            assert!(matches!(refusal, Error::Overloaded { .. }), "{refusal}");
            assert!(refusal.to_string().contains(reason), "{refusal}");
            assert_eq!(first.join().unwrap().unwrap().status, Status::Ok);
        });
        wait_until(|| executor.run(python("")).is_ok());
    }
}

#[test]
fn a_bad_request_touches_no_vm() {
    let _alone = exclusive();
    let executor = Executor::builder().start().unwrap();
    for job in [python("").env("A=", ""), python("").language("ruby").image("python")] {
        assert!(matches!(executor.run(job), Err(Error::InvalidRequest { .. })));
    }
    assert_eq!(children(process::id()), [0; 0]);
}
