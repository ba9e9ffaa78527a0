//! `oncevm run`: behaves like the interpreter, or prints one JSON response.

mod arguments;
pub(crate) mod displays;

use std::io::{self, Write};
use std::sync::OnceLock;

use anyhow::{Result, bail};
use oncevm_executor::{
    Attach, Cancel, Ceilings, Chunk, DisplayData, Error, Job, Run, Status, Stream,
};
use oncevm_server::{set, undisplayed_result};

pub(crate) use arguments::{Arguments, add_file, language_of};

use self::displays::{DisplaySaver, plain_text};
use crate::exit_code::{INTERNAL_ERROR, SIGNALED, TIMED_OUT};
use crate::output::{notify, print_line};
use crate::workspace;

const SIGKILL: u8 = 9;
const SIGPIPE: u8 = 13;

pub(crate) fn execute(arguments: Arguments) -> Result<u8> {
    let workspace = &arguments.workspace;
    if arguments.prints_json() && workspace.patches_to_stdout() {
        bail!("the response and the patch cannot both go to standard output");
    }
    let builder = arguments.grants.define(workspace.executor(Ceilings::default()))?;
    let executor = if arguments.in_process { builder.in_process() } else { builder }.start()?;
    let project = workspace.project()?;
    let job = set(arguments.job(&executor)?, project.as_ref(), Job::project);
    let (stdin, mut saver) = (io::stdin(), DisplaySaver::new(arguments.displays.as_deref())?);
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
        let (code, run) = stream(attach, workspace, &mut saver, "--timeout", |attach| {
            executor.run_attached(job, attach)
        })?;
        if let Some(changes) = &run.changes {
            workspace.print_changes(changes);
        }
        (code, run)
    };
    let code = match &run.changes {
        Some(changes) => workspace.write_back(project.as_ref(), changes, code)?,
        None => code,
    };
    saver.finish()?;
    Ok(code)
}

/// Forwards the program's output as it arrives. Returns the exit code and the run.
pub(crate) fn stream(
    attach: Attach,
    workspace: &workspace::Flags,
    saver: &mut DisplaySaver,
    time_flag: &str,
    run: impl FnOnce(Attach) -> Result<Run, Error>,
) -> Result<(u8, Run)> {
    let cancel = Cancel::new()?;
    let write_error = OnceLock::new();
    let has_stdout = !workspace.patches_to_stdout();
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
        if let Some(text) = text {
            write(Stream::Stdout, format!("{text}\n").as_bytes());
        }
        if text.is_none() || forms.len() > 1 {
            saver.save(forms);
        }
    };
    let attach: Attach<'_> = attach.diff_after_cancel(workspace.wants_changes());
    let run = run(attach.on_output(forward).on_display(show).discard_output().cancel(&cancel))?;
    let code = match write_error.into_inner() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => SIGNALED + SIGPIPE,
        Some(error) => {
            notify(format_args!("cannot write the program's output: {error}"));
            INTERNAL_ERROR
        }
        None => {
            match undisplayed_result(&run) {
                Some(result) if has_stdout => print_line(result)?,
                Some(result) => notify(result),
                None => {}
            }
            report_outcome(&run, time_flag)
        }
    };
    Ok((code, run))
}

/// Prints what the program's own output does not say, and chooses the exit code.
fn report_outcome(run: &Run, time_flag: &str) -> u8 {
    for warning in &run.warnings {
        notify(warning);
    }
    if run.stdout_truncated || run.stderr_truncated {
        notify("output past --output-bytes was dropped");
    }
    if run.displays_truncated {
        notify("later displays were dropped: the limit is 1,000 displays and 16 MiB in total");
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
            "MemoryLimit" => Some("--memory-limit"),
            _ => None,
        };
        match flag.filter(|_| run.was_killed()) {
            Some(flag) => notify(format_args!("{}; allow more with {flag}", error.message)),
            None => notify(&error.message),
        }
    }
    match (run.status, run.exit_code, run.signal) {
        (Status::Ok, ..) => 0,
        (Status::Timeout, ..) => TIMED_OUT,
        (Status::OutOfMemory, ..) => SIGNALED + SIGKILL,
        (Status::Crashed, ..) => INTERNAL_ERROR,
        (_, _, Some(signal)) => SIGNALED | signal as u8,
        (_, Some(code @ 1..), _) => code as u8,
        _ => 1,
    }
}
