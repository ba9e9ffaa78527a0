//! One VM for many commands.

use std::io::{ErrorKind, Read};
use std::time::Duration;

use oncevm_executor::{
    Error, Executor, FileKind, Job, Process, Quota, Sandbox, SandboxSpec, Status,
};
use serde_json::json;

use crate::support::*;

/// Reads until the output ends with `text`.
#[track_caller]
pub(crate) fn read_until(process: &Process, text: &str) -> String {
    let mut heard = String::new();
    while !heard.ends_with(text) {
        let output = process.read(LONG_TIMEOUT).unwrap();
        assert!(!output.stdout.is_empty(), "{output:?} after {heard:?}");
        heard += str::from_utf8(&output.stdout).unwrap();
    }
    heard
}

fn wait_for_end_reason(sandbox: &Sandbox) -> &str {
    let reasons =
        (0..6000).map(|_| sandbox.ending().ok_or_else(|| std::thread::sleep(LONG_TIMEOUT / 6000)));
    reasons.flatten().next().unwrap()
}

#[test]
#[ignore = "starts processes"]
fn files_and_commands_share_one_file_system_and_a_diff_can_be_taken_at_any_time() {
    let spec = SandboxSpec::new("python").file("main.py", "theirs").file("old", "").env("A", "a");
    let sandbox = EXECUTOR.sandbox(spec).unwrap();
    assert_eq!(summary(&sandbox.diff().unwrap()), [""; 0]);
    sandbox.write_file_with_mode("bin/tool", &b"#!/bin/sh\necho $A > made"[..], 0o700).unwrap();
    stdout_of(&sandbox, "bin/tool");
    let made = sandbox.read_file("/workspace/made").unwrap();
    assert_eq!(std::io::read_to_string(made).unwrap(), "a\n");

    let code = "def handler(name): return open(name).read()";
    assert_eq!(sandbox.run(python(code).inputs(json!("made"))).unwrap().result, Some(json!("a\n")));
    let exited = sandbox.run(python("exit()").inputs(json!(0))).unwrap();
    assert_eq!(error_kind(&exited), "MissingResult");
    assert_eq!(error_kind(&sandbox.run(python("1 / 0")).unwrap()), "ZeroDivisionError");
    assert_eq!(stdout_of(&sandbox, "cat main.py"), "theirs");

    sandbox.remove("old").unwrap();
    let listed: Vec<_> =
        sandbox.list(".").unwrap().into_iter().map(|it| (it.path, it.kind, it.size)).collect();
    let at = |name| format!("/workspace/{name}").into();
    let (directory, file) = (FileKind::Directory, FileKind::File);
    assert_eq!(
        listed,
        [(at("bin"), directory, 0), (at("made"), file, 2), (at("main.py"), file, 6)]
    );
    let expected = [
        "Added Directory /workspace/bin",
        "Added File /workspace/bin/tool",
        "Added File /workspace/made",
        "Deleted File /workspace/old",
    ];
    assert_eq!(summary(&sandbox.diff().unwrap()), expected);
    sandbox.reset_diff().unwrap();
    let run = run_in(&sandbox, shell("rm made").diff());
    assert_eq!(summary(&run.changes.unwrap()), ["Deleted File /workspace/made"]);
}

#[test]
#[ignore = "starts processes"]
fn what_is_not_a_file_is_an_error_and_the_sandbox_lives() {
    let sandbox = sandbox("bash");
    stdout_of(&sandbox, "mkfifo fifo; ln -s /dev/zero link");
    for (path, cause) in [
        ("/tmp", "is a directory"),
        ("fifo", "FIFO"),
        ("/dev/zero", "device"),
        ("link", "device"),
        ("missing", "No such file"),
        ("/proc/1/environ", "Permission denied"),
        ("a\0", "NUL"),
    ] {
        let error = sandbox.read_file(path).err().unwrap();
        let Error::Guest { problem, .. } = &error else { panic!("{error}") };
        assert!(problem.contains(cause), "{error}");
    }
    for (path, cause) in
        [("fifo", "FIFO"), ("/tmp", "directory"), ("/etc/passwd", "Permission denied")]
    {
        assert_refused(sandbox.write_file(path, &b"a"[..]), cause);
    }
    let listed = sandbox.list("fifo");
    assert!(matches!(listed, Err(Error::Guest { kind: ErrorKind::NotADirectory, .. })));
    sandbox.read_file("/usr/bin/bash").unwrap().read_exact(&mut [0; 4]).unwrap();
    assert_eq!(stdout_of(&sandbox, "echo alive"), "alive\n");
}

#[test]
#[ignore = "starts processes"]
fn a_limit_ends_a_command_and_not_what_runs_in_the_background() {
    let sandbox = sandbox("bash");
    let server = sandbox.spawn(shell("while read line; do echo got $line; done; exit 4")).unwrap();
    let sleeper = sandbox.spawn(Job::exec(["sleep", "1000"])).unwrap();
    assert_eq!(sleeper.read(Duration::ZERO).unwrap(), Default::default());
    let late =
        sandbox.run(shell("sleep 999 & sleep 999").wall_time(Duration::from_secs(1))).unwrap();
    assert_eq!(late.status, Status::Timeout);
    assert_eq!(stdout_of(&sandbox, "pgrep -a sleep | cut -d ' ' -f 3"), "1000\n");
    assert_eq!(sandbox.run(Job::exec(["missing"])).unwrap().exit_code, Some(127));

    server.write("☕\n".as_bytes()).unwrap();
    read_until(&server, "got ☕\n");
    server.close_stdin().unwrap();
    assert_eq!(server.read(LONG_TIMEOUT).unwrap().exit_code, Some(4));
    sleeper.signal(15).unwrap();
    assert_eq!(sleeper.read(LONG_TIMEOUT).unwrap().signal, Some(15));
    sandbox.remove_process(server.id()).unwrap();
    assert_eq!(Vec::from_iter(sandbox.processes().iter().map(Process::id)), [sleeper.id()]);

    let flood = sandbox.spawn(shell("head -c 3000000 /dev/zero; echo end; touch done")).unwrap();
    stdout_of(&sandbox, "until [ -e done ]; do sleep 1; done");
    let output = flood.read(LONG_TIMEOUT).unwrap();
    assert!(output.has_gap && output.stdout.len() == 1 << 20 && output.stdout.ends_with(b"end\n"));
}

#[test]
#[ignore = "starts processes"]
fn a_terminal_has_a_size_and_takes_an_interrupt() {
    let sandbox = sandbox("bash");
    let script = "stty size < /dev/tty; read line; stty size > size; exec cat size -";
    let process = sandbox.spawn_on_terminal(shell(script), [100, 30]).unwrap();
    read_until(&process, "30 100\r\n");
    process.resize([90, 20]).unwrap();
    process.write(b"\r").unwrap();
    read_until(&process, "20 90\r\n");
    process.write(b"\x03").unwrap();
    let mut outputs = std::iter::repeat_with(|| process.read(LONG_TIMEOUT).unwrap());
    assert_eq!(outputs.find(|it| it.has_ended()).unwrap().signal, Some(2));
}

#[test]
#[ignore = "starts processes"]
fn a_sandbox_ends_when_idle_at_its_lifetime_or_on_demand_and_frees_its_quota() {
    let quota = Quota::new().max_sandboxes(1);
    let builder = Executor::builder().share_snapshots(true).max_sandboxes(2);
    let executor = builder.tenant("small", quota).start().unwrap();
    let (spec, moment) = (SandboxSpec::new("bash"), Duration::from_secs(2));
    let start = |spec: SandboxSpec| executor.sandbox(spec).unwrap();
    let sleep = |seconds: &str| Job::exec(["sleep", seconds]).wall_time(LONG_TIMEOUT);

    let idle = start(spec.clone().idle_timeout(moment));
    assert_eq!(idle.run(sleep("3")).unwrap().status, Status::Ok);
    assert_eq!(wait_for_end_reason(&idle), "it was idle for too long");
    assert!(matches!(idle.list("."), Err(Error::SandboxEnded { .. })));
    drop(idle);
    let old = start(spec.clone().lifetime(moment)).run(sleep("1000")).unwrap();
    assert_eq!((old.status, error_kind(&old)), (Status::Timeout, "SandboxLifetime"));

    let is_refused = |spec| matches!(executor.sandbox(spec), Err(Error::Overloaded { .. }));
    let first = start(spec.clone().tenant("small"));
    assert!(is_refused(spec.clone().tenant("small")));
    let second = start(spec.clone());
    assert!(is_refused(spec.clone()) && executor.stats().sandboxes == 2);
    let attach = oncevm_executor::Attach::new().on_output(|_| second.destroy());
    let cut =
        second.run_attached(shell("echo on; sleep 1000").wall_time(LONG_TIMEOUT), attach).unwrap();
    assert_eq!(cut.status, Status::Cancelled);
    drop((first, second));
    assert_eq!((executor.stats().sandboxes, executor.stats().memory_mib), (0, 0));
    let error = executor.sandbox(spec.lifetime(Duration::MAX)).unwrap_err().to_string();
    assert!(error.starts_with("lifetime_ms: "), "{error}");
}

#[test]
#[ignore = "lists a directory of the image"]
fn a_listing_past_the_ceilings_is_refused() {
    for limits in [(5, 1 << 20), (10_000, 50)] {
        let executor = with_ceilings(|it| (it.changes, it.changes_bytes) = limits);
        let sandbox = executor.sandbox(SandboxSpec::new("python")).unwrap();
        assert_refused(sandbox.list("/etc"), "too large to list");
        assert!(sandbox.list("/workspace").unwrap().is_empty());
    }
}
