use std::fmt::Debug;
use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use oncevm_executor::unstable::SnapshotSpec;
use oncevm_executor::{
    Attach, Cancel, Ceilings, Change, Changes, Error, Executor, Job, Run, Sandbox, SandboxSpec,
    Status,
};
use oncevm_image::{Machine, Recipe, Silent};
pub(crate) use oncevm_test_support::default_store as store;
use oncevm_vmm::Host;

/// The time limit for tests that are not about limits. The host may be very slow.
pub(crate) const LONG_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) static EXECUTOR: LazyLock<Executor> = LazyLock::new(|| {
    Executor::builder().share_snapshots(true).max_running(64).memory_mib(u64::MAX).start().unwrap()
});

pub(crate) fn job(language: &str, code: &str) -> Job {
    Job::new(language, code).wall_time(LONG_TIMEOUT).compile_time(LONG_TIMEOUT)
}

pub(crate) fn python(code: &str) -> Job {
    job("python", code)
}

pub(crate) fn command<'a>(image: &str, args: impl IntoIterator<Item = &'a str>) -> Job {
    Job::command(image, args).wall_time(LONG_TIMEOUT)
}

pub(crate) fn with_ceilings(change: impl FnOnce(&mut Ceilings)) -> Executor {
    let mut ceilings = Ceilings::default();
    change(&mut ceilings);
    Executor::builder().ceilings(ceilings).start().unwrap()
}

/// Cancels a run once it has printed.
pub(crate) fn cancel_on_output() -> Attach<'static> {
    let cancel = Cancel::new().unwrap();
    Attach::new().cancel(&cancel).on_output(move |_| cancel.cancel())
}

/// Checks that a call has failed, and that its message has `text`.
#[track_caller]
pub(crate) fn assert_refused(outcome: Result<impl Debug, Error>, text: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(text), "{message}");
}

#[track_caller]
pub(crate) fn succeeded(run: Run) -> Run {
    assert_eq!(run.status, Status::Ok, "{:.3000}", format!("{run:?}"));
    run
}

#[track_caller]
pub(crate) fn run(job: Job) -> Run {
    EXECUTOR.run(job).unwrap()
}

/// Runs a job that must end with this status.
#[track_caller]
pub(crate) fn run_expecting(status: Status, job: Job) -> Run {
    let run = run(job);
    assert_eq!(run.status, status, "{:.3000}", format!("{:?}", (&run.error, &run.stderr)));
    run
}

/// The standard output of a job that must succeed.
#[track_caller]
pub(crate) fn output(job: Job) -> String {
    run_expecting(Status::Ok, job).stdout
}

#[track_caller]
pub(crate) fn error_kind(run: &Run) -> &str {
    &run.error.as_ref().unwrap_or_else(|| panic!("no error in {run:?}")).kind
}

pub(crate) fn snapshot_spec(image: &str) -> SnapshotSpec {
    let image = store().find(image).unwrap().unwrap();
    SnapshotSpec::new(&Host::open().unwrap(), &store(), image, &Silent).unwrap()
}

/// Stores the Python image under another name with other machine settings. It shares the root disk.
pub(crate) fn python_variant(
    name: &'static str,
    change: impl FnOnce(&mut Machine),
) -> &'static str {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("recipe.toml");
    fs::write(&file, format!("format = 1\nname = '{name}'\ndescription = 'For the tests'"))
        .unwrap();
    let (mut recipe, python) =
        (Recipe::from_file(file).unwrap(), Recipe::builtin("python").unwrap());
    (recipe.root, recipe.env, recipe.language) = (python.root, python.env, python.language);
    change(&mut recipe.machine);
    store().build(&recipe, &Silent).unwrap();
    name
}

#[track_caller]
pub(crate) fn sandbox(image: &str) -> Sandbox {
    EXECUTOR.sandbox(SandboxSpec::new(image)).unwrap()
}

pub(crate) fn shell(script: &str) -> Job {
    Job::exec(["sh", "-ec", script])
}

#[track_caller]
pub(crate) fn run_in(sandbox: &Sandbox, job: Job) -> Run {
    sandbox.run(job.wall_time(LONG_TIMEOUT)).unwrap()
}

#[track_caller]
pub(crate) fn cell(sandbox: &Sandbox, code: &str) -> Run {
    run_in(sandbox, Job::cell(code))
}

/// The standard output of a shell script that must succeed in the sandbox.
#[track_caller]
pub(crate) fn stdout_of(sandbox: &Sandbox, script: &str) -> String {
    succeeded(run_in(sandbox, shell(script))).stdout
}

/// A line for each, such as `Added File /a`.
pub(crate) fn summary(changes: &Changes) -> Vec<String> {
    let line = |it: &Change| format!("{:?} {:?} {}", it.change, it.kind, it.path.display());
    changes.list.iter().map(line).collect()
}
