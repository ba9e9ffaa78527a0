//! Every run has a VM of its own, though all come from one snapshot.

use std::collections::HashSet;
use std::fs::{self, File};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use oncevm_executor::unstable::WorkingSet;
use oncevm_executor::{Attach, Status};

use crate::support::*;

#[test]
fn clones_share_nothing_and_leave_the_snapshot_alone() {
    assert_eq!(output(python("print(6 * 7)")), "42\n");
    let checksums = || {
        let files = fs::read_dir(snapshot_spec("python").snapshot()).unwrap();
        let hash = |path| {
            blake3::Hasher::new().update_reader(File::open(path).unwrap()).unwrap().finalize()
        };
        files.map(|file| hash(file.unwrap().path())).collect::<HashSet<_>>()
    };
    let before = checksums();
    assert_eq!(before.len(), 3);

    let paths = "import builtins, os, sys\n\
                 paths = ['/tmp/x', '/workspace/x', '/home/user/x', '/dev/shm/x']\n";
    let writer = "for path in paths: open(path, 'w').write('secret')\n\
                  builtins.secret = 1\n\
                  print('written')\n\
                  sys.stdin.read()";
    let reader = python(&format!(
        "{paths}print([p for p in paths if os.path.exists(p)], hasattr(builtins, 'secret'))"
    ));
    let (input, keep_open) = std::io::pipe().unwrap();
    let (written, has_written) = mpsc::channel();
    thread::scope(|scope| {
        let writing = scope.spawn(|| {
            let attach = Attach::new().stdin(&input).on_output(move |_| written.send(()).unwrap());
            EXECUTOR.run_attached(python(&format!("{paths}{writer}")), attach).unwrap()
        });
        has_written.recv().unwrap();
        let while_it_lives = run(reader.clone());
        drop(keep_open);
        assert_eq!(while_it_lives.stdout, "[] False\n");
        assert_eq!(writing.join().unwrap().status, Status::Ok);
    });
    assert_eq!(output(reader), "[] False\n");
    assert_eq!(checksums(), before);
}

#[test]
fn clones_draw_different_random_numbers() {
    let code = "import os, random, tempfile\n\
                print(random.random())\n\
                print(os.urandom(16).hex())\n\
                print(open('/dev/urandom', 'rb', 0).read(16).hex())\n\
                print(next(tempfile._get_candidate_names()))";
    let drawn: String = (0..3).map(|_| output(python(code))).collect();
    assert_eq!(drawn.lines().collect::<HashSet<_>>().len(), 12, "{drawn}");
}

/// `make test` has the snapshot made beforehand, by the command.
#[test]
fn an_old_snapshot_has_the_current_time_and_no_monotonic_jump() {
    let now = || SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64();
    let uptime_at_start = || {
        let before = now();
        let run =
            run_expecting(Status::Ok, python("import time; print(time.time(), time.monotonic())"));
        let after = now();
        let (time, uptime) = run.stdout.trim().split_once(' ').unwrap();
        let (time, uptime): (f64, f64) = (time.parse().unwrap(), uptime.parse().unwrap());
        assert!((before..=after).contains(&time), "{time} is not in {before}..{after}");
        (uptime, after - before)
    };
    // If the guest saw the snapshot's age as a clock jump, all its timers would fire at once.
    let (first, _) = uptime_at_start();
    thread::sleep(Duration::from_secs(5));
    let (second, took) = uptime_at_start();
    assert!(second <= first + took + 1.0, "the clock went from {first} to {second}");
}

#[test]
fn a_snapshot_is_stored_with_the_pages_that_its_jobs_use() {
    assert_eq!(output(python("print(6 * 7)")), "42\n");
    let hints = |kib| WorkingSet::of(&snapshot_spec("python"), kib).hints;
    let (default, none) = (hints(None), hints(Some(0)));
    assert!((200..512).contains(&default.copied.len()), "{default:?}");
    assert_eq!((none.copied.len(), &none.mapped), (0, &default.mapped));
    assert!(default.copied.len() < default.mapped.len());
    // With their neighbours they would be several times as many.
    assert!((600..2500).contains(&default.mapped.len()), "{}", default.mapped.len());
}
