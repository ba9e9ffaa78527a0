//! What the runner does for each version of Node.

use oncevm_executor::{Mode, Status};
use oncevm_image::{Recipe, Silent};
use serde_json::json;

use crate::support::*;

#[test]
fn a_warm_node_sees_the_package_file_of_the_job() {
    let job = job("javascript", "console.log(typeof require)");
    assert_eq!(output(job.file("package.json", r#"{"type": "module"}"#)), "undefined\n");
}

#[test]
#[ignore = "starts Node cold"]
fn npm_runs_a_script_without_a_network() {
    let package = r#"{"scripts": {"test": "echo passed"}}"#;
    let job = command("javascript", ["npm", "--silent", "test"]).file("package.json", package);
    assert_eq!(output(job), "passed\n");
}

#[test]
#[ignore = "makes a snapshot, and starts Node cold"]
fn an_unknown_node_runs_functions_cold_and_refuses_cells() {
    let dir = tempfile::tempdir().unwrap();
    let runner = "Object.defineProperty(process.versions, 'node', { value: '99.0.0' });
        require('./start.js')({});";
    let recipe = "format = 1\nname = 'test-unknown-node'\nextends = 'javascript'
        language.runner.file = 'runner.js'";
    std::fs::write(dir.path().join("runner.js"), runner).unwrap();
    std::fs::write(dir.path().join("recipe.toml"), recipe).unwrap();
    store().build(&Recipe::from_file(dir.path().join("recipe.toml")).unwrap(), &Silent).unwrap();

    let code = "import fs from 'node:fs';
        const isPlain = !fs.readFileSync('/proc/self/cmdline').includes('internals');
        const handler = (n) => [n * 2, isPlain];";
    let run = run_expecting(Status::Ok, job("test-unknown-node", code).inputs(json!(21)));
    assert_eq!(run.result, Some(json!([42, true])));
    let run = run_expecting(Status::Error, job("test-unknown-node", "1").mode(Mode::Cell));
    assert_eq!(error_kind(&run), "UnsupportedRuntime");
}
