//! Further interpreters in a sandbox, and the options of a cell.

use oncevm_executor::{ContextSpec, Job, Status};
use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "starts processes, and saves a VM"]
fn each_context_has_its_own_variables_and_a_copy_has_them_all() {
    let sandbox = sandbox("python");
    let python = sandbox.create_context(ContextSpec::new("py").cwd("/tmp")).unwrap().id;
    let bash = sandbox.default_context("sh").unwrap().id;
    assert_eq!(sandbox.default_context("python").unwrap().id, 0);
    cell(&sandbox, "n = 1");
    run_in(&sandbox, Job::cell("import os; n = os.getcwd()").context(python));
    run_in(&sandbox, Job::cell("n=3").context(bash));

    let copy = sandbox.fork().unwrap();
    sandbox.restart_context(bash).unwrap();
    assert_eq!(run_in(&sandbox, Job::cell("echo ${n-none}").context(bash)).stdout, "none\n");
    assert_eq!(cell(&copy, "n").result, Some(json!(1)));
    assert_eq!(run_in(&copy, Job::cell("n").context(python)).result, Some(json!("/tmp")));
    assert_eq!(copy.run(Job::cell("exit 4").context(bash)).unwrap().status, Status::Error);
    assert_eq!(run_in(&copy, Job::cell("echo $n").context(bash)).stdout, "3\n");

    copy.remove_context(python).unwrap();
    let left = Vec::from_iter(copy.contexts().into_iter().map(|it| (it.language, it.cells)));
    assert_eq!(left, [("python".into(), 2), ("bash".into(), 3)]);
    assert!(copy.run(Job::cell("n").context(python)).unwrap_err().to_string().contains("no such"));
    assert_refused(copy.create_context(ContextSpec::new("go")), "has no cells");
    assert_refused(copy.create_context(ContextSpec::new("js")), "javascript needs node");
}

#[test]
fn a_cells_variables_end_with_it_and_its_value_can_be_a_display() {
    let (sandbox, code) = (sandbox("python"), "import os; [os.getenv('A')]");
    let rich = run_in(&sandbox, Job::cell(code).env("A", "é b\n").rich_results());
    let json = rich.displays.iter().find(|it| it.mime == "application/json").unwrap();
    assert_eq!((json.text(), json.is_result, &rich.result), (Some(r#"["é b\n"]"#), true, &None));
    assert_eq!(cell(&sandbox, code).result, Some(json!([null])));
}
