//! The throughput of a sandbox's files, and of egress with no proxy.

use std::io;
use std::time::Duration;

use oncevm_executor::{Egress, Executor, Grant, Job, SandboxSpec};
use oncevm_test_support::mock::{Mock, reply};
use oncevm_test_support::samples::{Samples, timed};

use crate::requests::succeed;
use crate::{Bench, Outcome, python_recipe};

const BYTES: usize = 8 << 20;
const MEGABYTES: f64 = BYTES as f64 / 1e6;
const ROUNDS: usize = 3;
const PROGRAM: &str = include_str!("programs/transfers.py");

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    bench.snapshot_spec(&python_recipe())?;
    let server = Mock::start(|request, stream| {
        reply(stream, "200 OK", vec![0; if request.starts_with("GET") { BYTES } else { 0 }]);
    });
    let executor = Executor::builder()
        .grant("web", Grant::egress(Egress::to([server.address.to_string()])?))
        .start()?;

    let content = vec![1; BYTES];
    for _ in 0..ROUNDS {
        let sandbox = executor.sandbox(SandboxSpec::new("python"))?;
        sandbox.list(".")?;
        let (written, writing) = timed(|| sandbox.write_file("large", &*content));
        written?;
        let (read, reading) = timed(|| -> Outcome<_> {
            Ok(io::copy(&mut sandbox.read_file("large")?, &mut io::sink())?)
        });
        if read? != BYTES as u64 {
            return Err("the file came back with another size".into());
        }
        samples.add_in("MB/s", "a file into a sandbox", MEGABYTES * 1000.0 / writing);
        samples.add_in("MB/s", "a file out of a sandbox", MEGABYTES * 1000.0 / reading);
    }

    let inputs = serde_json::json!([server.address.port(), BYTES, ROUNDS]);
    let job = Job::new("python", PROGRAM).inputs(inputs).grants(["web"]);
    let run = succeed(&executor, &job.wall_time(Duration::from_secs(600)))?;
    let [downloads, uploads]: [Vec<f64>; 2] =
        serde_json::from_value(run.0.result.ok_or("no result")?)?;
    for (name, times) in
        [("a download with no proxy", downloads), ("an upload with no proxy", uploads)]
    {
        // The first takes the page faults.
        for seconds in &times[1..] {
            samples.add_in("MB/s", name, MEGABYTES / seconds);
        }
    }
    Ok(())
}
