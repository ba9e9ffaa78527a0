//! Cells, and pandas in `python-data` against a cold start in the same image.

use oncevm_executor::{Executor, Job, Mode, SandboxSpec};
use oncevm_test_support::samples::{Samples, timed};

use crate::progress::Bars;
use crate::requests::{executor, request};
use crate::{Bench, Outcome, repeat, settle};

const SUM: &str = "import pandas; print(pandas.DataFrame({'n': [1, 1]})['n'].sum())";
const PLOT: &str = "import pandas; pandas.Series([1, 4, 9]).plot(); print(2)";
const LONG_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(600);

pub(crate) fn pandas(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let executor = Executor::builder().progress(Bars::default()).warm("python-data", 1).start()?;
    let jobs = [
        (Job::new("python-data", SUM), "python-data: a sum"),
        (Job::new("python-data", PLOT).mode(Mode::Cell), "python-data: a plot"),
        (Job::command("python-data", ["python3", "-c", SUM]), "python-data: a sum, cold"),
    ];
    // A cold start takes minutes on software KVM.
    bench.in_turns("Using pandas", (bench.samples / 60).max(3), |turn| {
        jobs.iter().try_for_each(|(job, name)| {
            repeat(turn, || {
                settle(&executor);
                request(&executor, &job.clone().wall_time(LONG_TIMEOUT))
                    .map(|ms| samples.add(name, ms))
            })
        })
    })
}

pub(crate) fn later_cells(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let executor = executor()?;
    for language in ["python", "javascript", "ruby"] {
        let sandbox = executor.sandbox(SandboxSpec::new(language))?;
        sandbox.run(Job::cell("n = 1").wall_time(LONG_TIMEOUT))?;
        repeat(bench.samples / 4 + 1, || match timed(|| sandbox.run(Job::cell("n + 1"))) {
            (Ok(run), ms) if run.result == Some(2.into()) => {
                samples.add(&format!("a later cell of a sandbox, {language}"), ms);
                Ok(())
            }
            (run, _) => Err(format!("a cell went wrong: {:?}", run?).into()),
        })?;
    }
    Ok(())
}
