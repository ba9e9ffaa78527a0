//! Ordinary code that has broken other sandboxes, in every language. The programs are in `cases/`.

use std::time::{Duration, SystemTime};

use oncevm_executor::{Attach, Job, Status};

use crate::support::*;

/// Makes the job for a case.
type Case = fn(&str) -> Job;

macro_rules! in_language {
    ($language:ident, $file:literal $(, #[$mark:meta])?) => {
        mod $language {
            use super::*;

            fn case(name: &str) -> Job {
                // One test compiles the program while the others wait.
                static FIRST: std::sync::Once = std::sync::Once::new();
                let job = job(stringify!($language), include_str!(concat!("../cases/", $file)));
                FIRST.call_once(|| drop(output(job.clone().args(["complain"]))));
                job.args([name])
            }

            #[test]
            $(#[$mark])?
            fn output_arrives_whole() {
                super::output_arrives_whole(case);
            }

            #[test]
            $(#[$mark])?
            fn input_arrives_or_ends_at_once() {
                super::input_arrives_or_ends_at_once(case);
            }

            #[test]
            $(#[$mark])?
            fn each_kind_of_exit_has_its_status() {
                super::each_kind_of_exit_has_its_status(case);
            }

            #[test]
            $(#[$mark])?
            fn a_timeout_keeps_what_was_printed() {
                super::a_timeout_keeps_what_was_printed(case);
            }

            #[test]
            $(#[$mark])?
            fn randomness_and_the_date_are_fresh() {
                super::randomness_and_the_date_are_fresh(case);
            }

            #[test]
            #[ignore = "starts processes and loads libraries"]
            fn the_system_is_an_ordinary_one() {
                super::the_system_is_an_ordinary_one(case);
            }

            #[test]
            #[ignore = "touches all of the guest's memory"]
            fn allocating_without_end_is_out_of_memory() {
                assert_eq!(run_expecting(Status::OutOfMemory, case("hog")).stdout, "early\n");
            }
        }
    };
}

in_language!(python, "cases.py");
in_language!(javascript, "cases.js");
in_language!(ruby, "cases.rb");
in_language!(bash, "cases.sh", #[ignore = "starts cold"]);
in_language!(go, "cases.go", #[ignore = "compiles"]);

fn output_arrives_whole(case: Case) {
    let both = run_expecting(Status::Ok, case("alternate"));
    assert!(both.stdout == "o".repeat(1_000_000) && both.stderr == "e".repeat(1_000_000));

    for (count, is_cut) in [("100", false), ("101", true)] {
        let run = run_expecting(Status::Ok, case("write").args([count]).output_bytes(100));
        assert_eq!((run.stdout, run.stdout_truncated), ("x".repeat(100), is_cut));
    }

    let mut heard = String::new();
    let attach = Attach::new().on_output(|chunk| heard += chunk.text);
    let coffee = EXECUTOR.run_attached(case("coffee"), attach).unwrap();
    assert!(coffee.stdout == "☕".repeat(100_000) && heard == coffee.stdout);

    let bytes = run_expecting(Status::Ok, case("bytes"));
    assert_eq!(bytes.stdout_bytes(), b"a\xff\0b");
    assert_eq!(serde_json::to_value(&bytes).unwrap()["stdout_base64"], "Yf8AYg==");
}

fn input_arrives_or_ends_at_once(case: Case) {
    assert_eq!(output(case("count")), "0\n");
    assert_eq!(output(case("count").stdin("é☕")), "2\n");
}

fn each_kind_of_exit_has_its_status(case: Case) {
    assert_eq!(run_expecting(Status::Ok, case("complain")).stderr, "warning\n");
    let killed = run_expecting(Status::Signaled, case("kill"));
    assert_eq!((killed.exit_code, killed.signal), (None, Some(15)));
    let exited = run_expecting(Status::Error, case("exit"));
    assert_eq!((exited.exit_code, exited.signal), (Some(143), None));
}

fn a_timeout_keeps_what_was_printed(case: Case) {
    // A slow host may need longer to get as far as printing.
    let attempt = |seconds| {
        run_expecting(Status::Timeout, case("sleep").wall_time(Duration::from_secs(seconds)))
    };
    let run = [3, 10, 60].into_iter().map(attempt).find(|run| !run.stdout.is_empty());
    assert_eq!(run.unwrap().stdout, "early\n");
}

fn randomness_and_the_date_are_fresh(case: Case) {
    assert_ne!(output(case("random")), output(case("random")));
    let now = || SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
    let before = now();
    let date = output(case("date")).trim().parse().unwrap();
    assert!((before..=now()).contains(&date), "{date} is not {before} or just after");
}

fn the_system_is_an_ordinary_one(case: Case) {
    let run = run_expecting(Status::Ok, case("system").stdin("é\n"));
    assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("9\n", "é\n"));
    assert_eq!(output(case("background")), "hi\n");
}

#[test]
#[ignore = "moves 30 MB"]
fn ten_megabytes_go_through_cat_and_past_true() {
    let bytes: Vec<u8> = (0..10_000_000u32).map(|index| (index % 251) as u8).collect();
    let with_input = |code| job("bash", code).stdin(bytes.clone()).output_bytes(16 << 20);
    assert!(run_expecting(Status::Ok, with_input("cat")).stdout_bytes() == bytes);
    assert_eq!(output(with_input("true")), "");
}

#[test]
fn a_segmentation_fault_is_not_exit_code_139() {
    let killed = run_expecting(Status::Signaled, job("SH", "kill -SEGV $$"));
    assert_eq!((killed.exit_code, killed.signal), (None, Some(11)));
    assert_eq!(run_expecting(Status::Error, job("shell", "exit 139")).exit_code, Some(139));
}

#[test]
#[ignore = "starts processes"]
fn here_documents_run_unchanged() {
    let text = "$HOME `id` \\n 'EOF' \"é\"\r\n";
    assert_eq!(output(job("bash", &format!("cat <<'EOF'\n{text}EOF"))), text);
    assert_eq!(output(job("ruby", "print <<'EOF'\n#{a} \\n\nEOF")), "#{a} \\n\n");
}

#[test]
#[ignore = "compiles, and touches much memory"]
fn a_megabyte_of_source_runs() {
    let text = "x".repeat(1_000_000);
    for (language, code) in [
        ("python", "print(len('TEXT'))"),
        ("javascript", "console.log('TEXT'.length)"),
        ("ruby", "puts 'TEXT'.size"),
        ("bash", "text=TEXT; echo ${#text}"),
        ("go", "package main; import \"fmt\"; func main() { fmt.Println(len(`TEXT`)) }"),
    ] {
        assert_eq!(output(job(language, &code.replace("TEXT", &text))), "1000000\n", "{language}");
    }
}

#[test]
fn javascript_runs_as_a_module_and_as_commonjs() {
    let module = "import { sep } from 'node:path';\n\
                  setTimeout(() => console.log('timer'), 200);\n\
                  console.log(await Promise.resolve(sep));";
    assert_eq!(output(job("js", module)), "/\ntimer\n");
    assert_eq!(
        output(job("node", "console.log(require('path').sep, require.main === module)")),
        "/ true\n"
    );
}

#[test]
#[ignore = "starts processes"]
fn a_multiprocessing_pool_works() {
    let code = "import multiprocessing\nprint(multiprocessing.Pool(2).map(abs, [-1]))";
    assert_eq!(output(python(code)), "[1]\n");
}
