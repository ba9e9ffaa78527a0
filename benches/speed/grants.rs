//! A host call's round trip, the proxy's throughput, and what having a grant costs a run.

use std::time::Duration;

use oncevm_executor::{Egress, Executor, Grant, Job};
use oncevm_test_support::mock::{Mock, reply};
use oncevm_test_support::samples::Samples;

use crate::requests::{ONE_PLUS_ONE, request, succeed};
use crate::{Bench, Outcome, python_recipe, repeat};

const DOWNLOAD_BYTES: usize = 4 << 20;
/// The first of each is left out, since it takes the page faults.
const PROGRAM: &str = include_str!("programs/grants.py");

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    let server = Mock::start(|_, stream| reply(stream, "200 OK", vec![0; DOWNLOAD_BYTES]));
    let executor = Executor::builder()
        .grant("echo", Grant::function(|call| Ok(call.arguments.clone())))
        .grant("web", Grant::egress(Egress::to([server.address.to_string()])?))
        .start()?;
    let plain = Job::new("python", ONE_PLUS_ONE);
    let granted = plain.clone().grants(["echo"]);
    bench.in_turns("Running with a grant", bench.samples / 4, |turn| {
        [(&plain, "no grant"), (&granted, "an unused grant")].iter().try_for_each(|(job, name)| {
            let name = format!("Python with {name}, no pool");
            repeat(turn, || request(&executor, job).map(|ms| samples.add(&name, ms)))
        })
    })?;

    let job = Job::new("python", PROGRAM).inputs(server.address.to_string().into());
    let run = succeed(&executor, &job.grants(["echo", "web"]).wall_time(Duration::from_secs(600)))?;
    let [calls, downloads]: [Vec<f64>; 2] =
        serde_json::from_value(run.0.result.ok_or("no result")?)?;
    calls[1..].iter().for_each(|seconds| samples.add("a host call's round trip", seconds * 1000.0));
    for seconds in &downloads[1..] {
        samples.add_in("MB/s", "a download through CONNECT", DOWNLOAD_BYTES as f64 / 1e6 / seconds);
    }
    Ok(())
}
