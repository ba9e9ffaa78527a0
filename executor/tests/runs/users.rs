//! `user` and `cwd`.

use std::io::{self, Read};
use std::time::Duration;

use oncevm_executor::{Error, Job, Process, SandboxSpec, Status};
use serde_json::json;

use crate::support::*;

const WHO: &str = "echo $EUID ${GROUPS[*]} ${USER-} ${LOGNAME-} $HOME $PWD >/dev/stdout";

fn bash(script: &str) -> Job {
    Job::exec(["bash", "-ec", script])
}

fn all_output(process: &Process) -> String {
    let mut text = Vec::new();
    loop {
        let output = process.read(Duration::from_secs(60)).unwrap();
        text.extend(&output.stdout);
        if output.has_ended() {
            return String::from_utf8(text).unwrap();
        }
    }
}

#[track_caller]
fn assert_blames(outcome: Result<impl std::fmt::Debug, Error>, expected: &str) {
    match outcome {
        Err(Error::InvalidRequest { field, .. }) => assert_eq!(field, expected),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_run_has_its_user_and_directory_and_is_unprivileged_without_them() {
    assert_eq!(output(job("bash", WHO)), "1000 1000 user user /home/user /workspace\n");
    assert_eq!(output(job("bash", WHO).user("root").cwd("/etc")), "0 0 root root /root /etc\n");

    let script = format!("{WHO}; . ./beside; echo new >made; echo $A");
    let job = job("bash", &script).user("77:88").cwd("sub").env("A", "1").env("HOME", "/h");
    let run = succeeded(run(job.file("sub/beside", "echo beside").diff()));
    assert_eq!(run.stdout, "77 88 /h /workspace/sub\nbeside\n1\n");
    assert_eq!(summary(&run.changes.unwrap()), ["Added File /workspace/sub/made"]);
}

#[test]
fn an_unknown_user_or_directory_is_the_requests_fault() {
    assert_refused(EXECUTOR.run(job("bash", "").user("ghost")), "has no user \"ghost\"");
    assert_blames(EXECUTOR.run(job("bash", "").user("0:ghosts").diff()), "user");
    for directory in ["missing", "/etc/passwd", "/root"] {
        assert_blames(EXECUTOR.run(job("bash", "").cwd(directory)), "cwd");
    }
    assert_blames(EXECUTOR.sandbox(SandboxSpec::new("bash").user("ghost")), "user");
    assert_blames(EXECUTOR.sandbox(SandboxSpec::new("bash").cwd("missing")), "cwd");

    let sandbox = sandbox("bash");
    assert_blames(sandbox.spawn(bash("").user("ghost")), "user");
    assert_blames(sandbox.spawn(bash("").cwd("missing")), "cwd");
    assert_blames(sandbox.list_as(Some("ghost"), "/"), "user");
    assert_blames(sandbox.write_file_as(Some("ghost"), "a", io::empty(), None), "user");
    assert!(sandbox.list("").unwrap().is_empty() && sandbox.processes().is_empty());
}

#[test]
fn each_program_and_file_call_of_a_sandbox_has_its_own_user() {
    let sandbox = sandbox("bash");
    let add = "echo app:x:70000:20::/srv: >>/etc/passwd; echo logs:x:30:app >>/etc/group
        umask 077; echo secret >private; echo secret >/opt/private";
    succeeded(run_in(&sandbox, bash(add).user("root")));
    let process = sandbox.spawn_on_terminal(bash(WHO).user("app").cwd("/tmp"), [80, 24]).unwrap();
    assert_eq!(all_output(&process), "70000 20 30 app app /srv /tmp\r\n");
    let run = succeeded(run_in(&sandbox, bash(WHO)));
    assert_eq!(run.stdout, "1000 1000 user user /home/user /workspace\n");

    let read = |user, path| {
        let mut text = String::new();
        sandbox.read_file_as(user, path)?.read_to_string(&mut text).unwrap();
        Ok::<_, Error>(text)
    };
    assert_eq!(read(None, "private").unwrap(), "secret\n");
    assert_eq!(read(Some("root"), "/opt/private").unwrap(), "secret\n");
    assert_refused(read(None, "/opt/private"), "Permission denied");
    assert_refused(read(Some("user"), "private"), "Permission denied");
    let links = "ln -s /opt/private soft; ln /opt/private hard || echo refused";
    assert_eq!(stdout_of(&sandbox, links), "refused\n");
    assert_refused(read(None, "soft"), "Permission denied");
    let mut tar = Vec::new();
    sandbox.read_tar("", &mut tar).unwrap();
    assert!(tar.windows(6).any(|it| it == b"secret"));
    let changes = sandbox.diff().unwrap();
    let private = changes.list.iter().find(|it| it.path.ends_with("workspace/private"));
    assert_eq!(private.unwrap().content.as_deref(), Some(&b"secret\n"[..]));

    sandbox.write_file("mine", io::empty()).unwrap();
    for (user, path) in [("root", "mine"), ("root", "/etc/new"), ("app", "/tmp/a/b")] {
        sandbox.write_file_as(Some(user), path, &b"text"[..], None).unwrap();
    }
    assert_refused(sandbox.write_file("/etc/other", io::empty()), "Permission denied");
    let owners = stdout_of(&sandbox, "exec stat -c %u:%g mine /etc/new /tmp/a /tmp/a/b");
    assert_eq!(owners, "1000:1000\n0:0\n70000:20\n70000:20\n");
    assert_refused(sandbox.remove("/etc/new"), "Permission denied");
    sandbox.remove_as(Some("0"), "/etc/new").unwrap();
}

#[test]
fn code_of_any_user_leaves_its_result() {
    let sandbox = sandbox("bash");
    let code = "umask 077; echo $EUID >$ONCEVM_RESULT";
    for (user, id) in [("root", 0), ("nobody", 65534), ("user", 1000)] {
        let job = Job::new("bash", code).inputs(json!(1)).user(user).cwd("/opt");
        assert_eq!(succeeded(run_in(&sandbox, job)).result, Some(json!(id)));
    }
    assert!(sandbox.list("/opt").unwrap().is_empty());
}

#[test]
#[ignore = "starts Python cold"]
fn cells_have_the_sandboxs_user_and_directory() {
    let spec = SandboxSpec::new("python").user("nobody").cwd("sub").file("sub/beside.py", "N = 7");
    let sandbox = EXECUTOR.sandbox(spec).unwrap();
    let code = "import os, beside; open('made', 'w').close()";
    succeeded(cell(&sandbox, code));
    let script =
        job("python", "import os, beside; print(os.getuid(), os.environ['HOME'], beside.N)");
    assert_eq!(succeeded(run_in(&sandbox, script.user("root"))).stdout, "0 /root 7\n");
    let run = cell(&sandbox, "print(os.getuid(), os.environ['USER'], os.getcwd(), beside.N)");
    assert_eq!((run.status, &*run.stdout), (Status::Ok, "65534 nobody /workspace/sub 7\n"));
    assert_blames(sandbox.run(Job::cell("1").user("root")), "user");
}

#[test]
#[ignore = "starts interpreters cold, and compiles"]
fn each_kind_of_language_runs_as_another_user_with_the_same_variables() {
    let python = "import os\ndef handler(_): return [os.getuid(), os.getcwd(), dict(os.environ)]";
    let node = "exports.handler = () => [process.getuid(), process.cwd(), {...process.env}]";
    for (language, code) in [("python", python), ("javascript", node)] {
        let job = job(language, code).inputs(json!(null)).env("A", "1");
        let mut expected = succeeded(run(job.clone())).result.unwrap();
        (expected[0], expected[1]) = (json!(65534), json!("/tmp"));
        for (name, value) in [("HOME", "/nonexistent"), ("USER", "nobody"), ("LOGNAME", "nobody")] {
            expected[2][name] = value.into();
        }
        assert_eq!(succeeded(run(job.user("nobody").cwd("/tmp"))).result.unwrap(), expected);
    }
    let c = r#"#include <stdio.h>
        #include <unistd.h>
        int main(void) { char path[99]; printf("%d %s", getuid(), getcwd(path, 99)); }"#;
    assert_eq!(output(job("c", c).user("nobody").cwd("/tmp")), "65534 /tmp");
}
