//! A copy of a sandbox, against a sandbox from the golden snapshot.

use std::thread::sleep;
use std::time::Duration;

use oncevm_executor::{Error, Executor, Sandbox, SandboxSpec};
use oncevm_test_support::samples::{Samples, timed};

use crate::{Bench, Outcome, python_recipe, repeat};

/// For the host's kernel to free the last VM.
const REST: Duration = Duration::from_millis(50);

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    let executor = Executor::builder().start()?;
    let fresh = || executor.sandbox(SandboxSpec::new("python"));
    let original = fresh()?;
    original.write_file("a", &b"a"[..])?;
    let (checkpoint, elapsed) = timed(|| original.checkpoint());
    let checkpoint = checkpoint?;
    samples.add("save a sandbox for its copies", elapsed);
    let mut sample = |name: &str, start: &dyn Fn() -> Result<Sandbox, Error>| {
        sleep(REST);
        let (sandbox, starting) = timed(start);
        let (listed, listing) = timed(|| sandbox.and_then(|it| it.list(".").map(|_| it)));
        samples.add(&format!("start {name}"), starting);
        samples.add(&format!("start {name}, and list a directory in it"), starting + listing);
        Ok(listed.map(drop)?)
    };
    bench.in_turns("Forking", bench.samples, |turn| {
        repeat(turn, || sample("a sandbox", &fresh))?;
        repeat(turn, || sample("a copy", &|| checkpoint.start()))
    })
}
