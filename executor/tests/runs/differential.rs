//! A warm runner must behave exactly like a cold interpreter.
//!
//! Each program in `corpus/` follows a line `#### NAME`. That line may also have a variable to set,
//! or `bare` for a job without arguments, variables or input.
//!
//! `ONCEVM_COMPARED_IMAGE` names another version of a test's language, as `make versions` does.

use std::sync::Mutex;
use std::{env, thread};

use oncevm_executor::{Job, Mode, Status};
use oncevm_image::Recipe;
use serde_json::json;

use crate::support::*;

#[test]
#[ignore = "starts cold"]
fn python() {
    let functions = ["def handler(n): return n * 2", "async def handler(n): return n * 2"];
    check_results("python", &functions, Some("n = 21\nn * 2"));
    compare("python", include_str!("../corpus/python.txt"));
}

#[test]
#[ignore = "starts cold"]
fn javascript() {
    let functions = [
        "exports.handler = (n) => n * 2",
        "function handler(n) { return n * 2 }",
        "export const handler = async (n) => n * 2",
        "const by = await 2; function handler(n) { return n * by }",
    ];
    check_results("javascript", &functions, Some("const n = await 21; n * 2"));
    compare("javascript", include_str!("../corpus/javascript.txt"));
}

#[test]
#[ignore = "starts cold"]
fn typescript() {
    let functions = ["export const handler = (n: number): number => n * 2"];
    check_results("typescript", &functions, Some("const n: number = 21; n * 2"));
    compare("typescript", include_str!("../corpus/typescript.txt"));
}

#[test]
#[ignore = "starts cold"]
fn ruby() {
    check_results("ruby", &["def handler(n) = n * 2"], Some("n = 21\nn * 2"));
    compare("ruby", include_str!("../corpus/ruby.txt"));
}

#[test]
#[ignore = "starts cold"]
fn bash() {
    check_results("bash", &["echo $(($(<$ONCEVM_INPUTS) * 2)) >$ONCEVM_RESULT"], None);
    compare("bash", include_str!("../corpus/bash.txt"));
}

#[test]
#[ignore = "compiles"]
fn java() {
    check_results("java", &["class A { static int handler(int n) { return n * 2; } }"], None);
    compare("java", include_str!("../corpus/java.txt"));
}

/// Go has no warm runner, so this only shows that each version compiles and runs.
#[test]
#[ignore = "compiles"]
fn go() {
    check_results("go", &["package main\nfunc Handler(n int) int { return n * 2 }"], None);
}

fn image(language: &str) -> String {
    env::var("ONCEVM_COMPARED_IMAGE").unwrap_or(language.into())
}

/// The dynamic linker reads this variable, so every runner starts cold for it.
fn started_cold(job: Job) -> Job {
    job.env("LD_WARN", "")
}

/// Each function doubles its input, and the cell gives 42.
fn check_results(language: &str, functions: &[&str], cell: Option<&str>) {
    let image = image(language);
    let functions = functions.iter().map(|code| job(&image, code).inputs(json!(21)));
    for warm in functions.chain(cell.map(|code| job(&image, code).mode(Mode::Cell))) {
        for job in [warm.clone(), started_cold(warm)] {
            assert_eq!(run_expecting(Status::Ok, job.clone()).result, Some(json!(42)), "{job:?}");
        }
    }
}

fn compare(language: &str, corpus: &str) {
    let image = image(language);
    let language = Recipe::builtin(&image).unwrap().language.unwrap();
    let corpus = format!("\n{corpus}");
    let programs: Vec<_> = corpus.split("\n#### ").skip(1).collect();
    assert!(programs.len() >= 20);
    let (programs, differences) = (Mutex::new(programs), Mutex::new(String::new()));
    let work = || {
        while let Some(program) = { programs.lock().unwrap().pop() } {
            let (header, code) = program.split_once('\n').unwrap_or((program, ""));
            let warm =
                configure(job(&image, &format!("{code}\n")), header, language.compile.is_none());
            let cold = match &language.compile {
                Some(_) => started_cold(warm.clone()),
                None => {
                    let plain = job(&image, &format!("{code}\n")).mode(Mode::Command);
                    configure(plain.args(&language.command), header, true)
                }
            };
            let [warm, cold] = [warm, cold].map(observe);
            if warm != cold {
                *differences.lock().unwrap() +=
                    &format!("\n{header}\nwarm: {warm}\ncold: {cold}\n");
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(work);
        work();
    });
    let differences = differences.into_inner().unwrap();
    assert!(differences.is_empty(), "{differences}");
}

/// Any variable would make Java start cold.
fn configure(job: Job, header: &str, has_variable: bool) -> Job {
    let extra = header.split_once(' ').map_or("", |(_, extra)| extra);
    if extra == "bare" {
        return job;
    }
    let job = job.args(["one", "two words", "-x"]);
    let job = if has_variable { job.env("GREETING", "héllo") } else { job };
    let job = job.stdin("first line\nsecond line\n");
    extra.split_once('=').into_iter().fold(job, |job, (name, value)| job.env(name, value))
}

fn observe(job: Job) -> String {
    let run = run(job);
    assert!(matches!(run.status, Status::Ok | Status::Error | Status::Signaled), "{run:?}");
    let [stdout, stderr] = [run.stdout_bytes(), run.stderr_bytes()].map(<[u8]>::escape_ascii);
    format!("{:?} {:?}\n  stdout: {stdout}\n  stderr: {stderr}", run.exit_code, run.signal)
}
