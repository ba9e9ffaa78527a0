//! Jobs that exhaust a resource, each next to another job that must be unaffected.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use oncevm_executor::{Attach, Job, Run, Status};

use crate::support::*;

/// The neighbour starts before `greedy`, and goes on to use every resource after it has ended.
fn beside_a_neighbour(status: Status, greedy: Job) -> Run {
    let code = "import os, sys\n\
                os.write(1, b'.')\n\
                sys.stdin.read()\n\
                open('/tmp/x', 'wb').write(bytes(100_000))\n\
                print(os.path.getsize('/tmp/x'))";
    let (input, keep_open) = std::io::pipe().unwrap();
    let (started, has_started) = mpsc::channel();
    thread::scope(|scope| {
        let neighbour = scope.spawn(|| {
            let attach = Attach::new().stdin(&input).on_output(move |_| _ = started.send(()));
            EXECUTOR.run_attached(python(code), attach).unwrap()
        });
        has_started.recv().unwrap();
        let run = EXECUTOR.run(greedy);
        drop(keep_open);
        let neighbour = neighbour.join().unwrap();
        assert_eq!((neighbour.status, neighbour.stdout.as_str()), (Status::Ok, ".100000\n"));
        let run = run.unwrap();
        assert_eq!(run.status, status, "{:?} {:.500}", run.error, run.stderr);
        run
    })
}

#[test]
#[ignore = "starts hundreds of processes"]
fn forking_stops_at_the_images_limit() {
    let code = "import _thread, time\n\
                _thread.stack_size(32768)\n\
                for count in range(1, 1000):\n    \
                    try: _thread.start_new_thread(time.sleep, (1000,))\n    \
                    except RuntimeError: print(count); raise";
    assert_eq!(beside_a_neighbour(Status::Error, python(code)).stdout, "256\n");
}

#[test]
#[ignore = "starts hundreds of processes"]
fn a_fork_bomb_is_ended_by_its_time_limit() {
    let bomb = job("bash", "f() { f | f & }; f; while :; do :; done");
    beside_a_neighbour(Status::Timeout, bomb.wall_time(Duration::from_secs(8)));
}

#[test]
#[ignore = "touches all of the guest's memory"]
fn many_processes_that_allocate_are_out_of_memory() {
    let hogs = job("bash", "echo early; for _ in 1 2 3 4; do tail /dev/zero & done; sleep 1000");
    assert_eq!(beside_a_neighbour(Status::OutOfMemory, hogs).stdout, "early\n");
}

#[test]
#[ignore = "touches all of the guest's memory"]
fn memory_that_fills_in_small_steps_runs_out_and_does_not_thrash() {
    let hog = python("held = []\nwhile True: held.append(b'x' * 3000)");
    run_expecting(Status::OutOfMemory, hog);
}

#[test]
#[ignore = "fills the writable layer"]
fn a_full_disk_is_an_error_in_the_program() {
    let code = "cat /dev/zero >/tmp/x; stat -c %s /tmp/x; echo >/dev/shm/y && echo more >y";
    let run = beside_a_neighbour(Status::Error, job("bash", code));
    assert!(run.stderr.contains("No space left on device"), "{}", run.stderr);
    assert!((127 << 20..=128 << 20).contains(&run.stdout.trim().parse::<u32>().unwrap()));
}

#[test]
fn an_output_flood_is_cut_and_then_timed_out() {
    let flood = python("import os\nwhile True: os.write(1, b'y' * 4096)").output_bytes(5000);
    let run = beside_a_neighbour(Status::Timeout, flood.wall_time(Duration::from_secs(8)));
    assert_eq!((run.stdout.len(), run.stdout_truncated), (5000, true));
}

#[test]
fn a_listener_that_blocks_does_not_keep_the_guest_running() {
    let mut is_first = true;
    let slow = move |_: oncevm_executor::Chunk| {
        if std::mem::take(&mut is_first) {
            thread::sleep(Duration::from_secs(8));
        }
    };
    let job = python("print()\nwhile True: pass").cpu_time(Duration::from_secs(3));
    let run = EXECUTOR.run_attached(job, Attach::new().on_output(slow)).unwrap();
    assert!(run.status == Status::Timeout && run.usage.cpu_ms < 6000.0, "{run:?}");
}
