//! `oncevm run`: behaves like the interpreter, or prints one JSON response.

mod arguments;

use std::io::{self, Write};

use oncevm_executor::{Attach, Cancel, Ceilings, Chunk, Error, Job, Run, Status, Stream};

pub(crate) use arguments::{Arguments, duration, pair};

use crate::{Failure, OUR_FAILURE, print_line, set, tell, workbench};

pub(crate) const TIMED_OUT: u8 = 124;
pub(crate) const SIGNALED: u8 = 128;
const SIGKILL: u8 = 9;
const SIGPIPE: u8 = 13;

pub(crate) fn execute(arguments: Arguments) -> Result<u8, Failure> {
    let workbench = &arguments.workbench;
    if arguments.prints_json() && workbench.patches_to_stdout() {
        return Err("standard output cannot take both the response and the patch".into());
    }
    let builder = arguments.grants.define(workbench.executor(Ceilings::default()))?;
    let executor = if arguments.in_process { builder.in_process() } else { builder }.start()?;
    let project = workbench.project()?;
    let job = set(arguments.job(&executor)?, project.as_ref(), Job::project);
    let stdin = io::stdin();
    let attach = Attach::new().result_as_text();
    let attach = if arguments.forwards_stdin() { attach.stdin(&stdin) } else { attach };
    let (code, run) = if arguments.prints_json() {
        let run = executor.run_attached(job, attach)?;
        print_line(serde_json::to_string(&run)?)?;
        (0, run)
    } else {
        let (code, run) = stream(attach, workbench, |attach| executor.run_attached(job, attach))?;
        run.changes.iter().for_each(|changes| workbench.list(changes));
        (code, run)
    };
    run.changes.iter().try_for_each(|changes| workbench.deliver(project.as_ref(), changes))?;
    Ok(code)
}

/// Passes the program's output on as it comes. Returns our exit code too.
pub(crate) fn stream(
    attach: Attach,
    workbench: &workbench::Flags,
    run: impl FnOnce(Attach) -> Result<Run, Error>,
) -> Result<(u8, Run), Failure> {
    let cancel = Cancel::new()?;
    let mut write_error = None;
    let has_stdout = !workbench.patches_to_stdout();
    let forward = |chunk: Chunk| {
        let written = match chunk.stream {
            Stream::Stdout if has_stdout => {
                io::stdout().write_all(chunk.bytes).and_then(|()| io::stdout().flush())
            }
            _ => io::stderr().write_all(chunk.bytes),
        };
        if let Err(error) = written {
            write_error.get_or_insert(error);
            cancel.cancel();
        }
    };
    let attach: Attach<'_> = attach;
    let run = run(attach.on_output(forward).discard_output().cancel(&cancel))?;
    let code = match write_error {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => SIGNALED + SIGPIPE,
        Some(error) => return Err(format!("cannot write the program's output: {error}").into()),
        None => {
            match run.result_json() {
                Some(result) if has_stdout => print_line(result)?,
                result => result.into_iter().for_each(tell),
            }
            conclude(&run)
        }
    };
    Ok((code, run))
}

/// Prints what the program's own output does not say, and chooses the exit code.
fn conclude(run: &Run) -> u8 {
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
    match (run.status, run.exit_code, run.signal) {
        (Status::Ok, ..) => 0,
        (Status::Timeout, ..) => TIMED_OUT,
        (Status::OutOfMemory, ..) => SIGNALED + SIGKILL,
        (Status::Crashed, ..) => OUR_FAILURE,
        (_, _, Some(signal)) => SIGNALED | signal as u8,
        (_, Some(code @ 1..), _) => code as u8,
        _ => 1,
    }
}
