//! SIGKILL at seeded moments. `ONCEVM_TEST_SEED` chooses others.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use oncevm_image::Store;
use oncevm_test_support::wait_until;

use crate::fixture::*;

/// Each command is a session leader, so that all its descendants can be found.
fn fixture() -> Fixture {
    let mut fixture = Fixture::new("");
    fixture.wrapper.push("setsid".into());
    fixture
}

/// One moment in each of `count` equal parts of `whole`.
fn moments(whole: Duration, count: u32) -> impl Iterator<Item = Duration> {
    let seed = env::var("ONCEVM_TEST_SEED").unwrap_or_default();
    (0..count).map(move |part| {
        let chance = blake3::hash(format!("{seed} {part}").as_bytes()).as_bytes()[0];
        whole * (part * 256 + u32::from(chance)) / (count * 256)
    })
}

fn time_of(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

fn living_in_session(leader: u32) -> usize {
    let all = fs::read_dir("/proc").unwrap().flatten();
    let is_member = |stat: &String| {
        let fields: Vec<_> = stat.rsplit(") ").next().unwrap().split(' ').collect();
        fields[0] != "Z" && fields[3] == leader.to_string()
    };
    all.filter_map(|it| fs::read_to_string(it.path().join("stat")).ok()).filter(is_member).count()
}

fn start(fixture: &Fixture, arguments: &[&str]) -> Child {
    fixture.command(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

/// Returns whether it was still running.
fn kill_after(delay: Duration, mut child: Child) -> bool {
    thread::sleep(delay);
    child.kill().unwrap();
    let status = child.wait().unwrap();
    wait_until(|| living_in_session(child.id()) == 0);
    assert!(status.success() || status.signal() == Some(libc::SIGKILL), "{status}");
    !status.success()
}

fn work(fixture: &Fixture) -> usize {
    children(&fixture.path("store/tmp")).len()
}

#[test]
fn a_killed_build_leaves_the_old_image_or_the_new() {
    let fixture = fixture();
    fixture.succeed(IMPORT);
    let store = Store::open(fixture.path("store")).unwrap();
    let digest = || {
        let image = store.find("tiny").unwrap().unwrap();
        image.verify().unwrap();
        image.digest().to_owned()
    };
    let whole = time_of(|| fixture.succeed(BUILD_DISK));
    let mut left_work = 0;
    for (round, moment) in moments(whole, 30).enumerate() {
        let old = digest();
        fs::write(fixture.path("tiny/round"), round.to_string()).unwrap();
        kill_after(moment, start(&fixture, BUILD_DISK));
        let meanwhile = digest();
        left_work += work(&fixture);

        fixture.succeed(BUILD_DISK);
        assert!(digest() != old && [old, digest()].contains(&meanwhile), "{moment:?}");
        let disks = children(&fixture.path("store/disks"));
        assert_eq!((work(&fixture), disks.len()), (0, 1), "{moment:?}");
    }
    assert!(left_work > 0, "no kill came during the work");
}

#[test]
fn a_killed_import_publishes_nothing_in_part() {
    let fixture = fixture();
    let store = fixture.store();
    let whole = time_of(|| fixture.succeed(IMPORT));
    let (complete, mut left_work) = (files(store.path()), 0);
    for moment in moments(whole, 20) {
        fs::remove_dir_all(store.path()).unwrap();
        kill_after(moment, start(&fixture, IMPORT));
        let kernel = store.cached_kernel_for_vcpus(1).unwrap();
        assert_eq!(kernel.iter().len(), children(&fixture.path("store/kernels")).len());
        if let Some(kernel) = kernel {
            kernel.verify().unwrap();
        }
        if let Some(image) = store.find("tiny").unwrap() {
            image.verify().unwrap();
        }
        left_work += work(&fixture);

        fixture.succeed(IMPORT);
        assert_eq!((work(&fixture), &files(store.path())), (0, &complete), "{moment:?}");
    }
    assert!(left_work > 0, "no kill came during the work");
}

#[test]
#[ignore = "boots five times"]
fn an_executor_killed_while_it_boots_saves_or_runs_leaves_nothing() {
    let fixture = fixture();
    fixture.succeed(IMPORT);
    let snapshots = fixture.path("store/snapshots");
    let start_saving = || {
        let _ = fs::remove_dir_all(&snapshots);
        let (stale, mut child) = (files(&fixture.path("store/tmp")), start(&fixture, RUN));
        wait_until(|| {
            let staged = files(&fixture.path("store/tmp"));
            staged.iter().any(|it| !stale.contains(it)) || child.try_wait().unwrap().is_some()
        });
        child
    };

    let (started, mut first) = (Instant::now(), start_saving());
    let booting = started.elapsed();
    let saving = time_of(|| wait_until(|| !files(&snapshots).is_empty()));
    assert!(first.wait().unwrap().success());
    for moment in moments(saving, 3) {
        kill_after(moment, start_saving());
        assert!(matches!(files(&snapshots).len(), 0 | 2) && work(&fixture) <= 1, "{moment:?}");
    }
    fs::remove_dir_all(&snapshots).unwrap();
    assert!(kill_after(booting / 4, start(&fixture, RUN)));
    fixture.run().unwrap();
    assert_eq!(work(&fixture), 0);

    let (complete, whole) = (files(&fixture.path("store")), time_of(|| fixture.run().unwrap()));
    let killed = moments(whole, 12).filter(|moment| kill_after(*moment, start(&fixture, RUN)));
    assert!(killed.count() > 0);

    // What a kill leaves of a fork's checkpoint, and of a scratch disk that still had its name.
    let store = Store::open(fixture.path("store")).unwrap();
    let (living, named) = (store.temp_dir().unwrap(), fixture.path("store/scratch/named"));
    fs::create_dir(living.path().with_extension("dead")).unwrap();
    store.unlinked_file(1).unwrap();
    fs::File::create(&named).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    fixture.run().unwrap();
    assert_eq!(children(&fixture.path("store/tmp")), [living.path()]);
    assert_eq!(files(store.path()), complete);
}
