//! Compiling, and the cache of compiled programs.

use std::time::{Duration, SystemTime};

use oncevm_executor::Status;
use serde_json::json;

use crate::support::*;

const HANDLER: &str = r#"package handler
import "errors"
type Inputs struct{ N, By int64 }
func Handler(in Inputs) (any, error) {
    switch in.By {
    case -1: return nil, errors.New("refused")
    case -2: return func() {}, nil
    }
    return in.N / in.By, nil
}"#;

#[test]
#[ignore = "compiles"]
fn a_function_is_compiled_once_for_each_tenant() {
    // The cache outlives the test.
    let tenant = format!("{:?}", SystemTime::now());
    let call = |inputs| job("golang", HANDLER).tenant(&tenant).inputs(inputs);
    let first = run_expecting(Status::Ok, call(json!({"N": i64::MAX, "By": 1})));
    assert!(first.result == Some(json!(i64::MAX)) && first.usage.compile_ms > 0.0);
    // The VM has one vCPU, so this holds unless the compiler's time is counted.
    assert!(first.usage.cpu_ms < first.usage.run_ms * 2.0 + 100.0, "{:?}", first.usage);
    let second = run_expecting(Status::Ok, call(json!({"n": 84, "by": 2})));
    assert_eq!((second.result, second.usage.compile_ms), (Some(json!(42)), 0.0));

    let no_time = |job: oncevm_executor::Job| job.compile_time(Duration::from_millis(1));
    let stranger = run_expecting(Status::Timeout, no_time(call(json!({})).tenant("another")));
    assert_eq!(error_kind(&stranger), "CompileTimeLimit");

    for (inputs, kind) in [
        (json!({"by": -1}), "HandlerError"),
        (json!({"by": -2}), "InvalidResult"),
        (json!("text"), "InvalidInputs"),
    ] {
        assert_eq!(error_kind(&run_expecting(Status::Error, no_time(call(inputs)))), kind);
    }
    let panic = run_expecting(Status::Error, call(json!({"by": 0}))).error.unwrap();
    assert_eq!((&*panic.kind, &*panic.message), ("panic", "runtime error: integer divide by zero"));
    let frames: Vec<_> = panic.traceback.lines().filter(|line| line.starts_with('\t')).collect();
    assert!(
        matches!(frames[..], [only] if only.starts_with("\t/workspace/main.go:9")),
        "{panic:?}"
    );
}

#[test]
#[ignore = "compiles"]
fn a_scripts_panic_names_its_line() {
    let code = "package main\nvar n int\nfunc main() { print(1 / n) }";
    let run = run_expecting(Status::Error, job("go", code));
    let error = run.error.unwrap();
    assert_eq!((run.exit_code, &*error.kind), (Some(2), "panic"));
    assert!(error.traceback.contains("main.go:3"), "{error:?}");
    assert!(!error.traceback.contains("oncevm"), "{error:?}");
}

#[test]
#[ignore = "compiles"]
fn a_compile_error_has_its_diagnostics() {
    for (code, kind, diagnostic) in [
        ("package main\nfunc Handler( {", "SyntaxError", "main.go:2:"),
        ("package main\nimport \"example.com/x\"", "MissingImport", "\"example.com/x\""),
        ("package main\nfunc Other() {}", "MissingHandler", "named Handler"),
        (
            "package main\n\nfunc Handler() int { return x }",
            "CompileError",
            "main.go:3:29: undefined: x",
        ),
    ] {
        let run = run_expecting(Status::CompileError, job("go", code).inputs(json!(1)));
        assert_eq!((error_kind(&run), run.exit_code), (kind, None));
        assert!(run.stderr.contains(diagnostic), "{}", run.stderr);
        assert_eq!(run.error.unwrap().traceback, run.stderr);
    }
}

#[test]
#[ignore = "compiles"]
fn go_build_finds_the_standard_library_compiled() {
    let code = "package main; import \"fmt\"; func main() { fmt.Println() }";
    let plan = "go build -n main.go 2>&1 | grep -o '/compile .* -p [^ ]*' | sed 's/.* //'";
    let job = job("go", code).mode(oncevm_executor::Mode::Command).args(["sh", "-c", plan]);
    assert_eq!(output(job), "main\n");
}
