//! A Go function from its source, against `go build` in the same guest.

use std::time::{Duration, SystemTime};

use oncevm_executor::Job;
use oncevm_test_support::samples::Samples;
use serde_json::json;

use crate::requests::{executor, fill_pool, succeed};
use crate::targets::HostKind;
use crate::{Bench, Outcome, repeat, tell};

const FUNCTION: &str = "package main\nfunc Handler(n int) (int, error) { return n + 1, nil }\n";
/// The same function with a `main`, which takes and gives JSON as ours does.
const PROGRAM: &str = r#"package main
import ("encoding/json"; "os")
func Handler(n int) (int, error) { return n + 1, nil }
func main() {
    var n int
    json.NewDecoder(os.Stdin).Decode(&n)
    result, _ := Handler(n)
    json.NewEncoder(os.Stdout).Encode(result)
}
"#;
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) fn measure(bench: &Bench, samples: &mut Samples) -> Outcome<()> {
    let executor = executor()?;
    executor.prepare("go")?;
    let function = Job::new("go", FUNCTION).inputs(json!(1)).compile_time(LONG_TIMEOUT);
    let mut sample = |name: &str, job: &Job| {
        fill_pool(&executor, "go")?;
        let (run, elapsed) = succeed(&executor, job)?;
        samples.add(name, elapsed);
        let is_right = run.result == Some(json!(2)) || run.stdout == "2\n";
        is_right.then_some(()).ok_or_else(|| format!("a wrong answer: {run:?}").into())
    };

    if bench.kind == HostKind::Software {
        let probe = executor.run(function.clone().compile_time(Duration::from_millis(1)))?;
        if probe.usage.compile_ms > 0.0 {
            tell("Leaving Go out until the rig has compiled its function: here that takes minutes");
            return Ok(());
        }
    } else {
        let build = Job::command("go", ["sh", "-c", "go build main.go && ./main"]);
        let build = build.code(PROGRAM).stdin("1").wall_time(LONG_TIMEOUT);
        bench.in_turns("Compiling Go", bench.samples / 6, |turn| {
            repeat(turn, || {
                // Another tenant, so that nothing comes from the cache of programs.
                let stranger = function.clone().tenant(format!("{:?}", SystemTime::now()));
                sample("a new Go function", &stranger)?;
                sample("go build and run, in the same guest", &build)
            })
        })?;
        succeed(&executor, &function)?;
    }
    bench.in_turns("Running Go", bench.samples / 20, |turn| {
        repeat(turn, || sample("a Go function that was compiled before", &function))
    })
}
