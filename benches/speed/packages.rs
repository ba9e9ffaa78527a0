//! A run with pandas from a volume, against a run with no packages.

use oncevm_executor::{Executor, Job};
use oncevm_test_support::samples::Samples;

use crate::progress::Bars;
use crate::requests::{ONE_PLUS_ONE, request, succeed};
use crate::{Bench, Outcome, repeat, settle};

/// The one that `scripts/real-packages` installs.
const PANDAS: &str = "pandas==2.3.3";

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let builder = || Executor::builder().progress(Bars::default()).allow_packages(true);
    let executors = [
        (builder().warm_on_use(1), "from a pool"),
        (builder().warm_on_use(1).waiting_memory_kib(2048), "from a pool of 2 MiB each"),
        (builder().warm_on_use(0), "no pool"),
    ];
    let plain = Job::new("python", ONE_PLUS_ONE);
    let with_pandas =
        Job::new("python", format!("import pandas\n{ONE_PLUS_ONE}")).packages([PANDAS]);
    for (builder, pool) in executors {
        let executor = builder.start()?;
        for job in [&plain, &with_pandas] {
            succeed(&executor, job)?;
        }
        bench.in_turns("Importing pandas", bench.samples, |turn| {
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
