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
fn bytes_that_are_not_text_come_back_exactly() {
    let echo = "import os; data = os.read(0, 9); os.write(1, data); os.write(2, data[::-1])";
    let run = run_expecting(Status::Ok, python(echo).stdin(*b"a\xff\0b"));
    assert_eq!((run.stdout_bytes(), run.stderr_bytes()), (&b"a\xff\0b"[..], &b"b\0\xffa"[..]));
    assert_eq!(serde_json::to_value(&run).unwrap()["stdout_base64"], "Yf8AYg==");
}
