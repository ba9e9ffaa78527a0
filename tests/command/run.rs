use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use oncevm_vmm::{Backend, Host};

use crate::support::*;

#[test]
fn it_behaves_like_the_interpreter() {
    call(&["run", "python", "-c", "print(6*7)"]).assert(0, "42\n");
    let code = "import sys; print(sys.argv[1:], input()); sys.exit('why')";
    let failed = finish(&mut oncevm(&["run", "PY", "-c", code, "--", "-x", "y"]), "line\n");
    failed.assert(1, "['-x', 'y'] line\n");
    assert_eq!(failed.stderr, "why\n");
}

#[test]
fn the_exit_code_says_how_the_program_ended() {
    call(&["run", "python", "-c", "exit(7)"]).assert(7, "");
    call(&["run", "python", "-c", "import os; os.abort()"]).assert(128 + 6, "");
    let late = call(&["run", "python", "--timeout", "1s", "-c", "while True: pass"]);
    late.assert(124, "");
    assert!(late.stderr.contains("time limit of 1000 ms"), "{late:?}");
    assert!(late.stderr.contains("--timeout"), "{late:?}");
}

#[test]
fn a_new_store_is_warned_once_of_software_kvm() {
    let is_software = Host::open().unwrap().backend() == Backend::Software;
    let store = tempfile::tempdir().unwrap();
    let warnings = [(); 2].map(|()| {
        let mut command = oncevm(&["run", "no-such-language", "-c", ""]);
        let finished = finish(command.env("ONCEVM_HOME", store.path()), "");
        finished.stderr.matches("not hardware isolation").count()
    });
    assert_eq!(warnings, [usize::from(is_software), 0]);
}

#[test]
fn mcp_warns_of_software_kvm_on_standard_error_alone() {
    let is_software = Host::open().unwrap().backend() == Backend::Software;
    let finished = call(&["mcp"]);
    let warnings = finished.stderr.matches("not hardware isolation").count();
    assert_eq!((warnings, &*finished.stdout), (usize::from(is_software), ""), "{finished:?}");
}

#[test]
fn a_file_saved_on_windows_runs() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("My Script.PY");
    std::fs::write(&file, "\u{feff}if True:\r\n    print('é')\r\n").unwrap();
    call(&["run", file.to_str().unwrap()]).assert(0, "é\n");
}

#[test]
fn a_request_gets_one_response_and_exit_code_zero() {
    let request = r#"{"language": "python", "code": "print(1); exit(3)"}"#;
    let finished = finish(&mut oncevm(&["run", "--request", "-"]), request);
    let response = finished.json();
    assert_eq!(finished.code, 0);
    assert_eq!([&response["status"], &response["stdout"]], ["error", "1\n"]);
    assert_eq!(response["exit_code"], 3);

    let code = "def handler(n): return n + 1";
    let finished = call(&["run", "python", "--json", "--inputs", "9007199254740992", "-c", code]);
    assert_eq!(finished.json()["result"], 9_007_199_254_740_993u64);
}

#[test]
fn bad_requests_are_refused_by_name() {
    let request = |text| finish(&mut oncevm(&["run", "--request", "-"]), text);
    request(r#"{"language": "python", "cod": ""}"#).assert_refused("unknown field `cod`");
    request("{").assert_refused("EOF while parsing");
    call(&["run", "cobol", "-c", ""]).assert_refused("no image or language named \"cobol\"");
    call(&["run", "missing.py"]).assert_refused("cannot read missing.py");
    call(&["run", "python", "-c", "", "-t", "11m"]).assert_refused("limits.wall_ms");
}

#[test]
fn an_input_that_stays_open_is_not_waited_for() {
    let mut child = oncevm(&["run", "python", "-c", "print('done')"]).spawn().unwrap();
    let _open = child.stdin.take();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"done\n");
}

#[test]
fn an_interrupt_ends_the_run() {
    let code = "print('on')\nwhile True: pass";
    // A shell makes its background jobs ignore the signal, and these tests may be one.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", ONCEVM, "run", "python", "-t", "10m", "-c", code]);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    stdout.read_line(&mut String::new()).unwrap();
    succeed(Command::new("sh").args(["-c", "kill -INT $0", &child.id().to_string()]));
    assert_eq!(child.wait().unwrap().signal(), Some(2));
    assert_eq!(stdout.read(&mut [0]).unwrap(), 0);
}
