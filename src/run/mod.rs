//! `oncevm run`: behaves like the interpreter, or prints one JSON response.

mod arguments;

use std::io::{self, Write};

use oncevm_executor::{Attach, Cancel, Chunk, Executor, Job, Run, Status, Stream};

pub(crate) use arguments::Arguments;

use crate::progress::Bars;
use crate::{Failure, OUR_FAILURE, print_line, tell};

const TIMED_OUT: u8 = 124;
const SIGNALED: u8 = 128;
const SIGKILL: u8 = 9;
const SIGPIPE: u8 = 13;

pub(crate) fn execute(arguments: Arguments) -> Result<u8, Failure> {
    let builder = Executor::builder().progress(Bars::default());
    let executor = if arguments.in_process { builder.in_process() } else { builder }.start()?;
    let job = arguments.job(&executor)?;
    let stdin = io::stdin();
    let attach = Attach::new().result_as_text();
    let attach = if arguments.forwards_stdin() { attach.stdin(&stdin) } else { attach };
    if arguments.prints_json() {
        print_line(serde_json::to_string(&executor.run_attached(job, attach)?)?)?;
        return Ok(0);
    }
    stream(&executor, job, attach)
}

fn stream(executor: &Executor, job: Job, attach: Attach) -> Result<u8, Failure> {
    let cancel = Cancel::new()?;
    let mut write_error = None;
    let forward = |chunk: Chunk| {
        let written = match chunk.stream {
            Stream::Stdout => {
                io::stdout().write_all(chunk.bytes).and_then(|()| io::stdout().flush())
            }
            Stream::Stderr => io::stderr().write_all(chunk.bytes),
        };
        if let Err(error) = written {
            write_error.get_or_insert(error);
            cancel.cancel();
        }
    };
    let attach: Attach<'_> = attach;
    let run =
        executor.run_attached(job, attach.on_output(forward).discard_output().cancel(&cancel))?;
    match write_error {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(SIGNALED + SIGPIPE),
        Some(error) => Err(format!("cannot write the program's output: {error}").into()),
        None => conclude(&run),
    }
}

/// Prints what the program's own output does not say, and chooses the exit code.
fn conclude(run: &Run) -> Result<u8, Failure> {
    run.result_json().map(print_line).transpose()?;
    if run.stdout_truncated || run.stderr_truncated {
        tell("output past --output-bytes was dropped");
    }
    // The interpreter or the compiler has printed the error itself.
    let explained = run.exit_code.is_some_and(|code| code != 0)
        || run.signal.is_some()
        || (run.status == Status::CompileError
            && run.error.as_ref().is_some_and(|error| !error.traceback.is_empty()));
    if let Some(error) = run.error.as_ref().filter(|_| !explained) {
        tell(&error.message);
    }
    Ok(match (run.status, run.exit_code, run.signal) {
        (Status::Ok, ..) => 0,
        (Status::Timeout, ..) => TIMED_OUT,
        (Status::OutOfMemory, ..) => SIGNALED + SIGKILL,
        (Status::Crashed, ..) => OUR_FAILURE,
        (_, _, Some(signal)) => SIGNALED | signal as u8,
        (_, Some(code @ 1..), _) => code as u8,
        _ => 1,
    })
}
