//! SIGKILL at seeded moments. `ONCEVM_TEST_SEED` chooses others.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use oncevm_image::Store;
use oncevm_test_support::wait_until;

use crate::site::*;

/// Commands lead a session, by which all that they start can be found.
fn site() -> Site {
    let mut site = Site::new("");
    site.wrapper.push("setsid".into());
    site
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

fn start(site: &Site, arguments: &[&str]) -> Child {
    site.command(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

/// Returns whether it was still at work.
fn kill_after(delay: Duration, mut child: Child) -> bool {
    thread::sleep(delay);
    child.kill().unwrap();
    let status = child.wait().unwrap();
    wait_until(|| living_in_session(child.id()) == 0);
    assert!(status.success() || status.signal() == Some(libc::SIGKILL), "{status}");
    !status.success()
}

fn work(site: &Site) -> usize {
    children(&site.path("store/tmp")).len()
}

#[test]
fn a_killed_build_leaves_the_old_image_or_the_new() {
    let site = site();
    site.succeed(IMPORT);
    let store = Store::open(site.path("store")).unwrap();
    let digest = || {
        let image = store.find("tiny").unwrap().unwrap();
        image.verify().unwrap();
        image.digest().to_owned()
    };
    let whole = time_of(|| site.succeed(BUILD_DISK));
    let mut left_work = 0;
    for (round, moment) in moments(whole, 30).enumerate() {
        let old = digest();
        fs::write(site.path("tiny/round"), round.to_string()).unwrap();
        kill_after(moment, start(&site, BUILD_DISK));
        let meanwhile = digest();
        left_work += work(&site);

        site.succeed(BUILD_DISK);
        assert!(digest() != old && [old, digest()].contains(&meanwhile), "{moment:?}");
        assert_eq!((work(&site), children(&site.path("store/disks")).len()), (0, 1), "{moment:?}");
    }
    assert!(left_work > 0, "no kill came during the work");
}

#[test]
fn a_killed_import_publishes_nothing_in_part() {
    let site = site();
    let store = Store::open(site.path("store")).unwrap().with_kernel_source(site.path("no-source"));
    let whole = time_of(|| site.succeed(IMPORT));
    let (complete, mut left_work) = (files(store.path()), 0);
    for moment in moments(whole, 20) {
        fs::remove_dir_all(store.path()).unwrap();
        kill_after(moment, start(&site, IMPORT));
        let kernel = store.cached_kernel_for_vcpus(1).unwrap();
        assert_eq!(kernel.iter().len(), children(&site.path("store/kernels")).len());
        kernel.iter().for_each(|kernel| kernel.verify().unwrap());
        store.find("tiny").unwrap().iter().for_each(|image| image.verify().unwrap());
        left_work += work(&site);

        site.succeed(IMPORT);
        assert_eq!((work(&site), &files(store.path())), (0, &complete), "{moment:?}");
    }
    assert!(left_work > 0, "no kill came during the work");
}

#[test]
#[ignore = "boots five times"]
fn an_executor_that_is_killed_as_it_boots_saves_or_runs_leaves_nothing() {
    let site = site();
    site.succeed(IMPORT);
    let snapshots = site.path("store/snapshots");
    let start_saving = || {
        let _ = fs::remove_dir_all(&snapshots);
        let (stale, mut child) = (files(&site.path("store/tmp")), start(&site, RUN));
        wait_until(|| {
            let staged = files(&site.path("store/tmp"));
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
        assert!(matches!(files(&snapshots).len(), 0 | 2) && work(&site) <= 1, "{moment:?}");
    }
    fs::remove_dir_all(&snapshots).unwrap();
    assert!(kill_after(booting / 4, start(&site, RUN)));
    site.run().unwrap();
    assert_eq!(work(&site), 0);

    let (complete, whole) = (files(&site.path("store")), time_of(|| site.run().unwrap()));
    let killed = moments(whole, 12).filter(|moment| kill_after(*moment, start(&site, RUN)));
    assert!(killed.count() > 0);

    // What a kill leaves of a fork's checkpoint, and of a scratch disk that still had its name.
    let store = Store::open(site.path("store")).unwrap();
    let (living, named) = (store.temp_dir().unwrap(), site.path("store/scratch/named"));
    fs::create_dir(living.path().with_extension("dead")).unwrap();
    store.unlinked_file(1).unwrap();
    fs::File::create(&named).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    site.run().unwrap();
    assert_eq!(children(&site.path("store/tmp")), [living.path()]);
    assert_eq!(files(store.path()), complete);
}
