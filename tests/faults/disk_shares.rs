//! One tenant tries to fill the store's disk, and another is served.

use std::num::NonZero;
use std::path::Path;
use std::sync::MutexGuard;
use std::thread;
use std::time::Duration;

use oncevm_executor::{Error, Executor, Job, Quota, SandboxSpec};
use oncevm_image::Store;
use oncevm_test_support::registry::with_registries;
use oncevm_test_support::tiny::{self, ANSWER};
use tempfile::TempDir;

struct Host {
    executor: Executor,
    store: Store,
    _dir: TempDir,
    _lock: MutexGuard<'static, ()>,
}

impl Host {
    /// The tenant `greedy` has `quota`, and `other` has the defaults.
    fn new(machine: &str, quota: Quota) -> Self {
        let (_lock, dir) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
        let store = tiny::built(dir.path(), machine);
        let builder = Executor::builder().store(store.path()).allow_packages(true);
        let builder = builder.queue_timeout(Duration::from_secs(600)).share_snapshots(true);
        let executor = builder.tenant("greedy", quota).tenant("other", Quota::new()).start();
        Self { executor: executor.unwrap(), store, _dir: dir, _lock }
    }

    fn run(&self, tenant: &str, packages: &[&str]) -> Result<(), Error> {
        let job = Job::command("tiny", ["/guest"]).wall_time(Duration::from_secs(600));
        let run = self.executor.run(job.tenant(tenant).packages(packages.iter().copied()))?;
        assert_eq!(run.stdout, ANSWER, "{run:?}");
        Ok(())
    }
}

fn spec(tenant: &str) -> SandboxSpec {
    SandboxSpec::new("tiny").tenant(tenant)
}

#[track_caller]
fn assert_over_share<T>(outcome: Result<T, Error>) {
    let error = outcome.err().expect("it was not refused");
    let is_named = error.to_string().contains("its share of the disk");
    assert!(matches!(error, Error::Overloaded { .. }) && is_named, "{error}");
}

#[test]
#[ignore = "boots, and saves VMs"]
fn checkpoints_stop_at_the_share_and_a_copy_gives_it_back_as_it_ends() {
    // The image has 64 MiB, so there is room to save it only while nothing else is held.
    let host = Host::new("", Quota::new().disk_mib(64));
    let original = host.executor.sandbox(spec("greedy")).unwrap();
    let copy = original.fork().unwrap();
    assert_over_share(original.fork());
    assert_over_share(copy.checkpoint());
    host.executor.sandbox(spec("other")).unwrap().fork().unwrap();

    copy.destroy();
    let checkpoint = original.checkpoint().unwrap();
    let second = checkpoint.start().unwrap();
    drop(second);
    assert_over_share(original.checkpoint());
    drop(checkpoint);
    original.checkpoint().unwrap();
}

#[test]
#[ignore = "boots"]
fn scratch_disks_stop_at_the_share_and_jobs_wait_for_theirs() {
    let quota = Quota::new().disk_mib(16).max_running(NonZero::new(4).unwrap());
    let host = Host::new("scratch_mib = 16", quota);
    let sandbox = host.executor.sandbox(spec("greedy")).unwrap();
    assert_over_share(host.executor.sandbox(spec("greedy")));
    assert_over_share(host.run("greedy", &[]));
    host.run("other", &[]).unwrap();
    assert!(sandbox.check_forks(1).unwrap_err().to_string().contains("the limit is 1 such"));
    let never = sandbox.checkpoint().unwrap_err().to_string();
    assert!(never.contains("80 MiB, and the tenant's disk_mib is 16"), "{never}");

    sandbox.destroy();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| host.run("greedy", &[]).unwrap());
        }
    });
    host.executor.sandbox(spec("greedy")).unwrap();
}

#[test]
#[ignore = "boots four times"]
fn a_tenant_that_keeps_installing_replaces_its_own_volumes() {
    with_registries(|_| {
        let language = "[language]\nextensions = ['x']\ncommand = ['/guest']\n\
                        packages = { ecosystem = 'npm', node = '20.19.2' }";
        // Any volume is larger than this, with its snapshot.
        let host = Host::new(language, Quota::new().volumes_mib(1));
        let owned = |tenant| {
            let volumes = host.store.volumes_of(tenant).unwrap();
            Vec::from_iter(volumes.into_iter().map(|it| it.dir))
        };
        host.run("other", &["noisy"]).unwrap();
        let others = owned("other");

        let sandbox = host.executor.sandbox(spec("greedy").packages(["modern"])).unwrap();
        let first = owned("greedy");
        assert!(first.len() == 1 && others.len() == 1, "{first:?} {others:?}");
        assert_over_share(host.run("greedy", &["@local/words"]));

        sandbox.destroy();
        drop(sandbox);
        host.run("greedy", &["@local/words"]).unwrap();
        assert_eq!((owned("greedy").len(), &owned("other")), (1, &others));
        assert_eq!([&others[0], &first[0]].map(|it| Path::exists(it)), [true, false]);
        host.run("other", &["noisy"]).unwrap();
    });
}
