//! A job's source is not one of the user's files.

use oncevm_executor::{Job, SandboxSpec, Status};

use crate::support::*;

#[test]
#[ignore = "starts processes"]
fn a_job_with_a_diff_edits_creates_and_moves_main_as_any_other_file() {
    let changes = |job: Job| summary(&run_expecting(Status::Ok, job.diff()).changes.unwrap());
    let with_main = |code| job("bash", code).file("main.sh", "theirs");
    assert_eq!(changes(with_main("echo more >> main.sh")), ["Modified File /workspace/main.sh"]);
    assert_eq!(changes(job("bash", "echo new > main.sh")), ["Added File /workspace/main.sh"]);
    assert_eq!(changes(job("bash", "echo >> $0")), [""; 0]);

    let moved = run_expecting(Status::Ok, with_main("mv main.sh moved; cat moved").diff());
    assert_eq!(moved.stdout, "theirs");
    assert_eq!(
        summary(&moved.changes.unwrap()),
        ["Deleted File /workspace/main.sh", "Added File /workspace/moved"]
    );
}

#[test]
#[ignore = "starts processes"]
fn a_script_in_a_sandbox_neither_hides_nor_loses_main() {
    let sandbox = EXECUTOR.sandbox(SandboxSpec::new("bash").file("main.sh", "theirs")).unwrap();
    let script = "cat main.sh; rm -rf /var/tmp/* /var/tmp/.[!.]*; printf edited > main.sh";
    let run = sandbox.run(job("bash", script).diff()).unwrap();
    assert_eq!(run.stdout, "theirs");
    assert_eq!(summary(&run.changes.unwrap()), ["Modified File /workspace/main.sh"]);
    assert_eq!(stdout_of(&sandbox, "ls -A; cat main.sh"), "main.sh\nedited");
    assert_refused(sandbox.write_file("_oncevm_main.sh", &b""[..]), "reserved");
}

#[test]
fn a_job_without_a_diff_has_its_source_as_main() {
    let code = "print(open('main.py').read()[:5], open('other').read())";
    assert_eq!(output(python(code).file("other", "file")), "print file\n");
    assert_eq!(output(python(code).file("other", "file").file("main.py", code)), "print file\n");
}
