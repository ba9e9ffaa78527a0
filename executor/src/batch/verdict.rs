//! Decides a case's verdict, on the host, from its run and what is expected of it.

use std::fmt;

use serde::Serialize;

use super::case::{Case, Content};
use super::compare::{Difference, Rules};
use super::saved_text;
use crate::{Error, Run, Status};

/// How a case was judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum Verdict {
    /// The program succeeded within its limits, and gave what was expected.
    Accepted,
    /// It succeeded, but gave something else.
    WrongAnswer,
    /// It passed its wall or CPU time limit.
    Timeout,
    /// It passed its memory limit, or failed for lack of memory.
    OutOfMemory,
    /// Its output or its result passed the limit.
    OutputLimit,
    /// It failed in any other way.
    Error,
    /// There was no program to run.
    CompileError,
    /// An earlier case failed, and the batch stops on failure.
    Skipped,
}

impl fmt::Display for Verdict {
    /// Writes the name that a response uses.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

pub(super) fn judge(
    case: &Case,
    rules: Rules,
    run: &Run,
) -> Result<(Verdict, Option<Difference>), Error> {
    let kind = run.error.as_ref().map_or("", |error| &error.kind);
    let verdict = match run.status {
        Status::Ok => {
            let difference = find_difference(case, rules, run)?;
            let verdict =
                if difference.is_some() { Verdict::WrongAnswer } else { Verdict::Accepted };
            return Ok((verdict, difference));
        }
        Status::Timeout => Verdict::Timeout,
        Status::OutOfMemory => Verdict::OutOfMemory,
        Status::LimitExceeded if kind != "FilesTooLarge" => Verdict::OutputLimit,
        // Python, Java, Ruby and C++ raise these when an allocation fails.
        _ if kind.ends_with("MemoryError") || kind == "std::bad_alloc" => Verdict::OutOfMemory,
        _ => Verdict::Error,
    };
    Ok((verdict, None))
}

fn find_difference(case: &Case, rules: Rules, run: &Run) -> Result<Option<Difference>, Error> {
    let actual = run.stdout_bytes();
    let in_output = match &case.expected_stdout {
        Some(Content::Bytes(expected)) => rules.compare_text(expected, actual),
        // Under `exact`, a file that was saved that way on purpose counts as it is too.
        Some(Content::File(path, length)) => Some(saved_text::read(path, *length)?)
            .filter(|saved| saved != actual)
            .and_then(|saved| rules.compare_text(&saved_text::normalize(saved), actual)),
        None => None,
    };
    Ok(in_output.or_else(|| rules.compare_json(case.expected_result.as_ref()?, run.result_json())))
}
