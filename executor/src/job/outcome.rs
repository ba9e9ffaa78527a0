//! Decides a run's status, result and error from how its program ended.

use std::io::ErrorKind;

use oncevm_protocol::{Ending, Exit};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::guest::{End, Inbox, StopReason};
use crate::images::program_cache::MAX_PROGRAM_BYTES;
use crate::json;
use crate::result::output::Capture;
use crate::result::run::{Run, RunError, Status};
use crate::result::value::{self, MAX_VALUES, Refusal};

type Outcome = (Status, Option<RunError>);

#[derive(Clone, Copy, Default)]
pub(crate) struct ResultForm {
    /// Whether a program may succeed without one.
    pub(crate) is_optional: bool,
    /// Whether it is only kept as JSON text.
    pub(crate) is_text: bool,
}

fn failure(status: Status, kind: &str, message: String) -> Outcome {
    (status, Some(RunError::new(kind, message)))
}

/// For a compiler that gave no program. Returns what it printed.
pub(crate) fn judge_compiler(run: &mut Run, end: End, inbox: Inbox) -> String {
    let diagnostics = inbox.outputs.map(|output| output.finish().0).concat();
    (run.status, run.error) = match end {
        End::Exit(Exit { ending: Ending::Code(_) | Ending::Signal(_), .. }) => {
            let mut error = read_report(&inbox.error_report).unwrap_or_else(|| {
                let first = diagnostics.lines().find(|line| !line.trim().is_empty());
                RunError::new("CompileError", first.unwrap_or("the compiler made no program"))
            });
            error.traceback.clone_from(&diagnostics);
            (Status::CompileError, Some(error))
        }
        End::Stopped(StopReason::WallTime(limit)) => {
            let message =
                format!("compiling passed its time limit of {} ms (compile_ms)", limit.as_millis());
            failure(Status::Timeout, "CompileTimeLimit", message)
        }
        End::TooLarge => {
            let message = format!("the program is larger than {MAX_PROGRAM_BYTES} bytes");
            failure(Status::LimitExceeded, "ProgramTooLarge", message)
        }
        end => {
            judge_preparation(run, end);
            return diagnostics;
        }
    };
    diagnostics
}

/// For a job whose program never started.
pub(crate) fn judge_preparation(run: &mut Run, end: End) {
    let nothing = Inbox::new(|stream| Capture::new(stream, 0, false), None);
    judge(run, end, nothing, ResultForm::default());
}

/// For a program that turns out to have passed a limit before it ended.
pub(crate) fn overrule(run: &mut Run, reason: StopReason) {
    (run.status, run.error) = stopped(reason);
    (run.exit_code, run.signal, run.result, run.exact.result) = (None, None, None, None);
}

pub(crate) fn judge(run: &mut Run, end: End, inbox: Inbox, form: ResultForm) {
    let Inbox { outputs, expected, result, error_report, displays, .. } = inbox;
    for output in outputs {
        run.set_output(output);
    }
    (run.displays, run.displays_truncated) = (displays.list, displays.is_truncated);
    let reported = || read_report(&error_report);
    (run.status, run.error) = match end {
        End::Exit(Exit { ending: Ending::Code(code), .. }) => {
            run.exit_code = Some(code.into());
            match (code, expected) {
                (1.., _) => (Status::Error, reported()),
                (0, None) => (Status::Ok, None),
                (0, Some(_)) if form.is_optional && result.is_empty() => (Status::Ok, None),
                (0, Some(_)) => match read_result(&result, !form.is_text) {
                    Ok((value, exact)) => {
                        (run.result, run.exact.result) = (value, Some(exact));
                        (Status::Ok, None)
                    }
                    Err(outcome) => outcome,
                },
            }
        }
        End::Exit(Exit { ending: Ending::Signal(signal), .. }) => {
            run.signal = Some(signal.into());
            (Status::Signaled, reported())
        }
        End::Exit(Exit { ending: Ending::OutOfMemory, .. }) => {
            failure(Status::OutOfMemory, "OutOfMemory", "the guest ran out of memory".into())
        }
        End::Stopped(stop_reason) => stopped(stop_reason),
        End::InterpreterKilled(stop_reason) => {
            let message =
                "the interpreter ignored SIGINT and was killed, so its variables are lost";
            failure(stopped(stop_reason).0, "InterpreterKilled", message.into())
        }
        End::TooLarge => {
            let limit = expected.map_or(0, |(_, limit)| limit);
            let message = format!("the result is larger than the limit of {limit} bytes");
            failure(Status::LimitExceeded, "ResultTooLarge", message)
        }
        End::Unprepared(ErrorKind::StorageFull, problem) => {
            let message = format!("the files do not fit in the image's writable space: {problem}");
            failure(Status::LimitExceeded, "FilesTooLarge", message)
        }
        End::Unprepared(_, problem) => failure(Status::Error, "FileError", problem),
        End::Broken(message) => failure(Status::Crashed, "GuestCrash", message),
    };
}

fn stopped(stop_reason: StopReason) -> Outcome {
    match stop_reason {
        StopReason::WallTime(limit) => {
            let message =
                format!("the run passed its time limit of {} ms (wall_ms)", limit.as_millis());
            failure(Status::Timeout, "WallTimeLimit", message)
        }
        StopReason::CpuTime(limit) => {
            let message =
                format!("the run passed its CPU limit of {} ms (cpu_ms)", limit.as_millis());
            failure(Status::Timeout, "CpuTimeLimit", message)
        }
        StopReason::Memory(limit) => {
            let message =
                format!("the run passed its memory limit of {} MiB (memory_mib)", limit >> 20);
            failure(Status::OutOfMemory, "MemoryLimit", message)
        }
        StopReason::Output(limit) => {
            let message =
                format!("the case passed its output limit of {limit} bytes (output_bytes)");
            failure(Status::LimitExceeded, "OutputLimit", message)
        }
        StopReason::Cancelled => (Status::Cancelled, None),
    }
}

/// A report is JSON, or else text whose first line is `TYPE: MESSAGE`.
fn read_report(report: &[u8]) -> Option<RunError> {
    if report.starts_with(b"{") {
        return json::parse(report).ok();
    }
    let text = String::from_utf8_lossy(report);
    let (kind, message) = text.lines().next()?.split_once(": ")?;
    Some(RunError { traceback: text.to_string(), ..RunError::new(kind, message) })
}

fn read_result(text: &[u8], as_value: bool) -> Result<(Option<Value>, Box<RawValue>), Outcome> {
    if text.trim_ascii().is_empty() {
        let message = "the program exited without giving a result".into();
        return Err(failure(Status::Error, "MissingResult", message));
    }
    let invalid = |problem| {
        failure(Status::Error, "InvalidResult", format!("the result is not JSON: {problem}"))
    };
    let value = value::parse(text, as_value).map_err(|refusal| match refusal {
        Refusal::Malformed(problem) => invalid(problem),
        Refusal::TooMany => {
            let message = format!("the result holds more than {MAX_VALUES} values");
            failure(Status::LimitExceeded, "ResultTooLarge", message)
        }
    })?;
    let exact = json::parse(&json::compact(text)).map_err(|(_, problem)| invalid(problem))?;
    Ok((value, exact))
}
