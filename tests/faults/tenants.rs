//! Tenants' snapshots. The image draws a number as it boots, which tells its snapshots apart.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, SystemTime};

use oncevm_executor::{Builder, Executor, Job, Progress, Quota, SandboxSpec, Status};
use oncevm_image::Store;
use oncevm_test_support::registry::with_registries;
use oncevm_test_support::{tiny, wait_until};
use tempfile::TempDir;

use crate::fixture::{children, files};

pub(crate) const LONG_TIMEOUT: Duration = Duration::from_secs(600);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// Counts boots. Each waits for `gate` before it begins.
#[derive(Clone, Default)]
pub(crate) struct Boots {
    count: Arc<AtomicUsize>,
    gate: Arc<Mutex<()>>,
}

impl Progress for Boots {
    fn step(&self, label: &str, _total: Option<u64>) {
        if label.starts_with("Booting") || label.starts_with("Renewing") {
            self.count.fetch_add(1, Ordering::SeqCst);
            let _open = self.gate.lock();
        }
    }

    fn advance(&self, _done: u64) {}

    fn finish(&self) {}
}

pub(crate) struct Setup {
    pub(crate) store: Store,
    pub(crate) boots: Boots,
}

impl Setup {
    pub(crate) fn builder(&self) -> Builder {
        Executor::builder().store(self.store.path()).progress(self.boots.clone())
    }

    pub(crate) fn boots(&self) -> usize {
        self.boots.count.load(Ordering::SeqCst)
    }

    pub(crate) fn tenant_snapshots(&self) -> Vec<PathBuf> {
        let images = children(&self.store.path().join("snapshots"));
        let mut all: Vec<_> = images.iter().flat_map(|image| children(image)).collect();
        all.retain(|it| {
            it.is_dir() && it.file_name().unwrap().to_str().unwrap().starts_with("tenant-")
        });
        all
    }
}

fn show() -> Job {
    Job::exec(["/guest", "/tmp/drawn"]).wall_time(LONG_TIMEOUT)
}

#[track_caller]
fn number(executor: &Executor, tenant: &str) -> String {
    let run = executor.run(show().image("tiny").tenant(tenant)).unwrap();
    assert_eq!((run.status, run.stdout.len()), (Status::Ok, 16), "{run:?}");
    run.stdout
}

/// One test, since each step would boot what the earlier ones have left in the store.
#[test]
#[ignore = "boots five times"]
fn tenants_have_snapshots_of_their_own_that_are_bounded_and_renewed() {
    let (_lock, directory) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
    let machine = "start = ['/guest', 'draw', '/tmp/drawn']";
    let store = tiny::built(directory.path(), machine);
    let setup = Setup { store, boots: Boots::default() };

    let common = number(&setup.builder().start().unwrap(), "");
    one_tenant_or_sharing_costs_no_boot(&setup, &common);
    let of_b = a_second_tenant_gets_its_own(&setup, &common);
    old_snapshots_serve_until_they_are_renewed(&setup, &common, &of_b);
    the_store_keeps_to_its_bound(&setup, &common);
}

fn one_tenant_or_sharing_costs_no_boot(setup: &Setup, common: &str) {
    for builder in [setup.builder(), setup.builder().tenant("a", Quota::new())] {
        let executor = builder.renew_snapshots_after(Duration::from_millis(1)).start().unwrap();
        assert_eq!([number(&executor, "a"), number(&executor, "a")], [common; 2]);
    }
    let sharing = setup.builder().share_snapshots(true).start().unwrap();
    assert_eq!(["a", "b", ""].map(|tenant| number(&sharing, tenant)), [common; 3]);
    assert_eq!((setup.boots(), setup.tenant_snapshots()), (1, vec![]));
}

fn a_second_tenant_gets_its_own(setup: &Setup, common: &str) -> String {
    let executor = setup.builder().build_in_background().warm("tiny", 1).start().unwrap();
    assert_eq!(number(&executor, "a"), common);
    // Its first jobs wait for one boot, and meanwhile the other tenant is served.
    let [of_b, again] = thread::scope(|scope| {
        let closed = setup.boots.gate.lock();
        let jobs = [(); 2].map(|()| scope.spawn(|| number(&executor, "b")));
        wait_until(|| setup.boots() == 2);
        assert_eq!(number(&executor, "a"), common);
        drop(closed);
        jobs.map(|job| job.join().unwrap())
    });
    assert!(of_b != common && of_b == again);

    wait_until(|| executor.waiting("tiny") == 2);
    assert_eq!([number(&executor, "a"), number(&executor, "b")], [common, &of_b]);
    let sandbox = executor.sandbox(SandboxSpec::new("tiny").tenant("b")).unwrap();
    assert_eq!(sandbox.run(show()).unwrap().stdout, of_b);

    // In whatever order they come after a restart.
    let restarted = setup.builder().start().unwrap();
    assert_eq!(number(&restarted, "b"), of_b);
    assert_eq!(setup.boots(), 2);
    of_b
}

fn old_snapshots_serve_until_they_are_renewed(setup: &Setup, common: &str, of_b: &str) {
    let states = files(&setup.store.path().join("snapshots"));
    for state in states.iter().filter(|path| path.ends_with("state")) {
        File::open(state).unwrap().set_modified(SystemTime::now() - DAY).unwrap();
    }
    let executor = setup.builder().warm("tiny", 1).start().unwrap();
    let numbers = || ["a", "b"].map(|tenant| number(&executor, tenant));
    let closed = setup.boots.gate.lock();
    assert_eq!(numbers(), [common, of_b]);
    wait_until(|| setup.boots() == 4);
    assert_eq!(numbers(), [common, of_b]);
    drop(closed);

    wait_until(|| numbers().iter().all(|it| it != common && it != of_b));
    let renewed = numbers();
    assert_ne!(renewed[0], renewed[1]);
    drop(executor);

    // Declared tenants have their pools from the start.
    let builder = setup.builder().tenant("a", Quota::new()).tenant("b", Quota::new());
    let executor = builder.warm("tiny", 1).start().unwrap();
    assert_eq!(executor.waiting("tiny"), 3);
    assert_eq!(["a", "b"].map(|tenant| number(&executor, tenant)), renewed);
    assert_eq!((setup.boots(), setup.tenant_snapshots().len()), (4, 2));
}

fn the_store_keeps_to_its_bound(setup: &Setup, common: &str) {
    let executor = setup.builder().max_tenant_snapshots(2).start().unwrap();
    let [_, of_a] = ["b", "a"].map(|tenant| number(&executor, tenant));
    assert_ne!(number(&executor, "c"), common);
    assert_eq!(number(&executor, "a"), of_a);
    assert_eq!((setup.boots(), setup.tenant_snapshots().len()), (5, 2));

    setup.store.prune(Duration::ZERO).unwrap();
    assert_eq!(setup.tenant_snapshots().len(), 2);
    drop(executor);
    setup.store.prune(Duration::ZERO).unwrap();
    assert_eq!(setup.tenant_snapshots().len(), 0);
}

#[test]
#[ignore = "boots three times"]
fn tenants_with_the_same_packages_have_snapshots_of_their_own() {
    with_registries(|_| {
        let (_lock, directory) = (oncevm_test_support::exclusive(), TempDir::new().unwrap());
        let language = "[language]\nextensions = ['x']\ncommand = ['/guest']\n\
            packages = { ecosystem = 'npm', node = '20.19.2' }\n\
            runner = { file = 'tiny/answer', command = ['/guest', 'draw', '/tmp/drawn'] }";
        let store = tiny::built(directory.path(), language);
        let executor =
            Executor::builder().store(store.path()).allow_packages(true).start().unwrap();
        let [first, second, again] = ["a", "b", "a"].map(|tenant| {
            let run =
                executor.run(show().image("tiny").packages(["noisy"]).tenant(tenant)).unwrap();
            assert_eq!((run.status, run.stdout.len()), (Status::Ok, 16), "{run:?}");
            run.stdout
        });
        assert!(first != second && first == again, "{first} {second} {again}");
    });
}
