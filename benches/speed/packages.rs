//! A run with pandas from a volume, against a run with no packages.

use std::thread::sleep;
use std::time::Duration;

use oncevm_executor::{Executor, Job};

use crate::progress::Bars;
use crate::requests::{ONE_PLUS_ONE, request, succeed};
use crate::samples::Samples;
use crate::{Bench, Outcome, repeat};

/// The one that `scripts/real-packages` installs.
const PANDAS: &str = "pandas==2.3.3";

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let start = |waiting| {
        let builder = Executor::builder().progress(Bars::default()).allow_packages(true);
        builder.warm_on_use(waiting).start()
    };
    let plain = Job::new("python", ONE_PLUS_ONE);
    let with_pandas =
        Job::new("python", format!("import pandas\n{ONE_PLUS_ONE}")).packages([PANDAS]);
    for (executor, pool) in [(start(1)?, "from a pool"), (start(0)?, "no pool")] {
        for job in [&plain, &with_pandas] {
            succeed(&executor, job)?;
        }
        bench.in_turns("Importing pandas", bench.samples / 4, |turn| {
            for (job, name) in [(&plain, "no packages"), (&with_pandas, "pandas")] {
                repeat(turn, || {
                    settle(&executor);
                    request(&executor, job).map(|ms| samples.add(&format!("{name}, {pool}"), ms))
                })?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Waits until every pool is full, and every used VM is gone.
fn settle(executor: &Executor) {
    while executor.stats().memory_mib > 0 || oncevm_executor::unstable::is_refilling(executor) {
        sleep(Duration::from_millis(1));
    }
}
