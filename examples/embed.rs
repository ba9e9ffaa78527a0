//! Calls a Python function in a fresh microVM: `cargo run --release --example embed`.

use oncevm_executor::{Error, Executor, Job};
use serde_json::json;

fn main() -> Result<(), Error> {
    let executor = Executor::builder().warm("python", 4).start()?;
    let job = Job::new("python", "def handler(inputs): return inputs['n'] * 2");
    let run = executor.run(job.inputs(json!({"n": 21})))?;
    println!("{:?} {} in {} ms", run.status, run.result.unwrap_or_default(), run.usage.run_ms);
    Ok(())
}
