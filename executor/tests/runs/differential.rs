//! A warm runner must behave exactly like a cold interpreter.
//!
//! Each program in `corpus/` follows a line `#### NAME`. That line may also have a variable to set,
//! or `bare` for a job without arguments, variables or input.

use std::sync::Mutex;
use std::thread;

use oncevm_executor::{Job, Mode, Status};
use oncevm_image::Recipe;

use crate::support::*;

#[test]
#[ignore = "starts cold"]
fn python() {
    compare("python", include_str!("../corpus/python.txt"));
}

#[test]
#[ignore = "starts cold"]
fn javascript() {
    compare("javascript", include_str!("../corpus/javascript.txt"));
}

#[test]
#[ignore = "starts cold"]
fn ruby() {
    compare("ruby", include_str!("../corpus/ruby.txt"));
}

fn compare(language: &str, corpus: &str) {
    let command = Recipe::builtin(language).unwrap().language.unwrap().command;
    let corpus = format!("\n{corpus}");
    let programs: Vec<_> = corpus.split("\n#### ").skip(1).collect();
    assert!(programs.len() >= 20);
    let (programs, differences) = (Mutex::new(programs), Mutex::new(String::new()));
    let work = || {
        while let Some(program) = { programs.lock().unwrap().pop() } {
            let (header, code) = program.split_once('\n').unwrap_or((program, ""));
            let warm = job(language, &format!("{code}\n"));
            let cold = warm.clone().mode(Mode::Command).args(&command);
            let [warm, cold] = [warm, cold].map(|job| observe(configure(job, header)));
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

fn configure(job: Job, header: &str) -> Job {
    let extra = header.split_once(' ').map_or("", |(_, extra)| extra);
    if extra == "bare" {
        return job;
    }
    let job = job.args(["one", "two words", "-x"]).env("GREETING", "héllo");
    let job = job.stdin("first line\nsecond line\n");
    extra.split_once('=').into_iter().fold(job, |job, (name, value)| job.env(name, value))
}

fn observe(job: Job) -> String {
    let run = run(job);
    assert!(matches!(run.status, Status::Ok | Status::Error | Status::Signaled), "{run:?}");
    let [stdout, stderr] = [run.stdout_bytes(), run.stderr_bytes()].map(<[u8]>::escape_ascii);
    format!("{:?} {:?}\n  stdout: {stdout}\n  stderr: {stderr}", run.exit_code, run.signal)
}
