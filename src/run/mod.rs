//! `oncevm run`: behaves like the interpreter, or prints one JSON response.

mod arguments;
pub(crate) mod displays;

use std::io::{self, Write};
use std::sync::OnceLock;

use oncevm_executor::{
    Attach, Cancel, Ceilings, Chunk, DisplayData, Error, Job, Run, Status, Stream,
};
use oncevm_server::undisplayed_result;

pub(crate) use arguments::{Arguments, duration, pair};

use self::displays::{Saver, plain_text};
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
    let (stdin, mut saver) = (io::stdin(), Saver::new(arguments.displays.as_deref())?);
    let attach = Attach::new().result_as_text();
    let attach = if arguments.forwards_stdin() { attach.stdin(&stdin) } else { attach };
    let (code, run) = if arguments.prints_json() {
        let attach = match arguments.displays {
            Some(_) => attach.on_display(|forms| saver.save(forms)),
            None => attach,
        };
        let run = executor.run_attached(job, attach)?;
        print_line(serde_json::to_string(&run)?)?;
        (0, run)
    } else {
        let (code, run) = stream(attach, workbench, &mut saver, "--timeout", |attach| {
            executor.run_attached(job, attach)
        })?;
        run.changes.iter().for_each(|changes| workbench.list(changes));
        (code, run)
    };
    let code = match &run.changes {
        Some(changes) => workbench.deliver(project.as_ref(), changes, code)?,
        None => code,
    };
    saver.finish()?;
    Ok(code)
}

/// Passes the program's output on as it comes. Returns our exit code too.
pub(crate) fn stream(
    attach: Attach,
    workbench: &workbench::Flags,
    saver: &mut Saver,
    time_flag: &str,
    run: impl FnOnce(Attach) -> Result<Run, Error>,
) -> Result<(u8, Run), Failure> {
    let cancel = Cancel::new()?;
    let write_error = OnceLock::new();
    let has_stdout = !workbench.patches_to_stdout();
    let write = |stream, bytes: &[u8]| {
        let written = match stream {
            Stream::Stdout if has_stdout => {
                io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())
            }
            _ => io::stderr().write_all(bytes),
        };
        if let Err(error) = written {
            write_error.get_or_init(|| error);
            cancel.cancel();
        }
    };
    let forward = |chunk: Chunk| write(chunk.stream, chunk.bytes);
    let show = |forms: &[DisplayData]| {
        let text = plain_text(forms);
        text.inspect(|text| write(Stream::Stdout, format!("{text}\n").as_bytes()));
        if text.is_none() || forms.len() > 1 {
            saver.save(forms);
        }
    };
    let attach: Attach<'_> = attach.diff_after_cancel(workbench.wants_changes());
    let run = run(attach.on_output(forward).on_display(show).discard_output().cancel(&cancel))?;
    let code = match write_error.into_inner() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => SIGNALED + SIGPIPE,
        Some(error) => {
            tell(format_args!("cannot write the program's output: {error}"));
            OUR_FAILURE
        }
        None => {
            match undisplayed_result(&run) {
                Some(result) if has_stdout => print_line(result)?,
                result => result.into_iter().for_each(tell),
            }
            conclude(&run, time_flag)
        }
    };
    Ok((code, run))
}

/// Prints what the program's own output does not say, and chooses the exit code.
fn conclude(run: &Run, time_flag: &str) -> u8 {
    if run.stdout_truncated || run.stderr_truncated {
        tell("output past --output-bytes was dropped");
    }
    if run.displays_truncated {
        tell("later displays were dropped: there may be 1,000, with 16 MiB between them");
    }
    // The interpreter or the compiler has printed the error itself.
    let explained = run.exit_code.is_some_and(|code| code != 0)
        || run.signal.is_some()
        || (run.status == Status::CompileError
            && run.error.as_ref().is_some_and(|error| !error.traceback.is_empty()));
    if let Some(error) = run.error.as_ref().filter(|_| !explained) {
        let flag = match &*error.kind {
            "WallTimeLimit" => Some(time_flag),
            "CpuTimeLimit" => Some("--cpu-ms"),
            "CompileTimeLimit" => Some("--compile-ms"),
            _ => None,
        };
        match flag.filter(|_| run.status == Status::Timeout) {
            Some(flag) => tell(format_args!("{}; allow more with {flag}", error.message)),
            None => tell(&error.message),
        }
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
