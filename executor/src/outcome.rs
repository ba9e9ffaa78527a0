//! Decides a run's status, result and error from how its conversation ended.

use oncevm_protocol::{Ending, Exit};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::conversation::{End, Inbox};
use crate::instance::Instance;
use crate::json;
use crate::run::{Exact, Run, RunError, Status, Usage};
use crate::watch::Verdict;

pub(crate) fn judge(id: String, image: &str, end: End, inbox: Inbox, instance: &Instance) -> Run {
    let Inbox { outputs, expected, collected, error_report, .. } = inbox;
    let [stdout_truncated, stderr_truncated] = outputs.each_ref().map(|output| output.truncated);
    let [(stdout, stdout_bytes), (stderr, stderr_bytes)] = outputs.map(|output| output.finish());
    let mut run = Run {
        id,
        image: image.into(),
        status: Status::Ok,
        exit_code: None,
        signal: None,
        result: None,
        error: None,
        stdout,
        stderr,
        stdout_truncated,
        stderr_truncated,
        usage: Usage::default(),
        exact: Exact { result: None, outputs: [stdout_bytes, stderr_bytes] },
    };
    let ours = |status, kind, message: String| (status, Some(RunError::new(kind, message)));
    let reported = || json::parse(&error_report).ok();
    if let End::Exit(exit) = &end {
        run.usage.peak_memory_bytes = exit.peak_memory_bytes;
    }
    (run.status, run.error) = match end {
        End::Exit(Exit { ending: Ending::Code(code), .. }) => {
            run.exit_code = Some(code.into());
            match (code, expected) {
                (1.., _) => (Status::Error, reported()),
                (0, None) => (Status::Ok, None),
                (0, Some(_)) => match read_result(&collected) {
                    Ok((value, exact)) => {
                        (run.result, run.exact.result) = (Some(value), Some(exact));
                        (Status::Ok, None)
                    }
                    Err(error) => (Status::Error, Some(error)),
                },
            }
        }
        End::Exit(Exit { ending: Ending::Signal(signal), .. }) => {
            run.signal = Some(signal.into());
            (Status::Signaled, reported())
        }
        End::Exit(Exit { ending: Ending::OutOfMemory, .. }) => {
            ours(Status::OutOfMemory, "OutOfMemory", "the guest ran out of memory".into())
        }
        End::Stopped(Verdict::WallTime(limit)) => {
            let message = format!("the run passed its time limit of {} ms", limit.as_millis());
            ours(Status::Timeout, "WallTimeLimit", message)
        }
        End::Stopped(Verdict::CpuTime(limit)) => {
            let message = format!("the run passed its CPU limit of {} ms", limit.as_millis());
            ours(Status::Timeout, "CpuTimeLimit", message)
        }
        End::Stopped(Verdict::Cancelled) => (Status::Cancelled, None),
        End::TooLarge => {
            let limit = expected.map_or(0, |(_, limit)| limit);
            let message = format!("the result is larger than the limit of {limit} bytes");
            ours(Status::LimitExceeded, "ResultTooLarge", message)
        }
        End::HungUp => ours(Status::Crashed, "GuestCrash", instance.cause_of_death()),
        End::Broken(message) => ours(Status::Crashed, "GuestCrash", message),
    };
    run
}

fn read_result(text: &[u8]) -> Result<(Value, Box<RawValue>), RunError> {
    if text.trim_ascii().is_empty() {
        return Err(RunError::new("MissingResult", "the program exited without giving a result"));
    }
    let invalid =
        |problem| RunError::new("InvalidResult", format!("the result is not JSON: {problem}"));
    let value = json::parse(text).map_err(|(_, problem)| invalid(problem))?;
    let exact = json::parse(&json::compact(text)).map_err(|(_, problem)| invalid(problem))?;
    Ok((value, exact))
}
