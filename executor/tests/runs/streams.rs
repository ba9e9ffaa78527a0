//! Standard input, output and error.

use std::io::Write;

use oncevm_executor::{Attach, Status};

use crate::support::*;

#[test]
fn input_and_output_stream_while_the_program_runs() {
    let (input, mut typing) = std::io::pipe().unwrap();
    // Each answer is typed only after its question has arrived.
    let answer = move |chunk: oncevm_executor::Chunk| {
        if chunk.text.contains('?') {
            typing.write_all(b"yes\n").unwrap();
        }
    };
    let attach = Attach::new().stdin(&input).on_output(answer);
    let run = EXECUTOR.run_attached(python("print(input('a?'), input('b?'))"), attach).unwrap();
    assert_eq!((run.status, run.stdout.as_str()), (Status::Ok, "a?b?yes yes\n"));
}

#[test]
fn without_input_reading_ends_at_once() {
    assert_eq!(output(python("import sys; print(repr(sys.stdin.read()))")), "''\n");
}

#[test]
fn bytes_that_are_not_text_come_back_exactly() {
    let echo = "import os; data = os.read(0, 9); os.write(1, data); os.write(2, data[::-1])";
    let run = ending(Status::Ok, python(echo).stdin(*b"a\xff\0b"));
    assert_eq!((run.stdout_bytes(), run.stderr_bytes()), (&b"a\xff\0b"[..], &b"b\0\xffa"[..]));
    assert_eq!(serde_json::to_value(&run).unwrap()["stdout_base64"], "Yf8AYg==");
}

#[test]
fn one_byte_past_the_cap_is_flagged() {
    let capped = |count: usize| {
        let run =
            ending(Status::Ok, python(&format!("print(end='x' * {count})")).output_bytes(100));
        (run.stdout.len(), run.stdout_truncated, run.stderr_truncated)
    };
    assert_eq!(capped(100), (100, false, false));
    assert_eq!(capped(101), (100, true, false));
}

#[test]
fn a_megabyte_to_each_output_in_turns_arrives_whole() {
    let code =
        "import os\nfor _ in range(20): os.write(1, b'o' * 50_000); os.write(2, b'e' * 50_000)";
    let run = ending(Status::Ok, python(code));
    assert!(run.stdout == "o".repeat(1_000_000) && run.stderr == "e".repeat(1_000_000));
}

#[test]
fn no_character_is_broken_streamed_or_whole() {
    let mut heard = String::new();
    let attach = Attach::new().on_output(|chunk| heard += chunk.text);
    let run = EXECUTOR.run_attached(python("print(end='☕' * 100_000)"), attach).unwrap();
    assert!(run.stdout == "☕".repeat(100_000) && heard == run.stdout);
}
