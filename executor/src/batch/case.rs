//! One case of a batch: what its program is given, and what is expected of it.

use std::borrow::Cow;
use std::path::PathBuf;

use serde_json::Value;

use super::saved_text;
use crate::job::{check_max, check_strings};
use crate::{Ceilings, Error, Job, Mode, json};

const MAX_NAME_BYTES: u64 = 1024;

/// One input for a [`crate::Batch`]. With nothing expected, it is accepted if its program succeeds.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Case {
    pub(super) name: Option<String>,
    pub(super) stdin: Option<Content>,
    pub(super) args: Vec<String>,
    /// Both are JSON text, so that no number is rounded.
    pub(super) inputs: Option<String>,
    pub(super) expected_result: Option<String>,
    pub(super) expected_stdout: Option<Content>,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Bytes(Vec<u8>),
    /// With its length. It is read when its case runs.
    File(PathBuf, u64),
}

impl Case {
    /// Starts with the job's own input, and expects nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names it in the results.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets its standard input, in place of the job's.
    pub fn stdin(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { stdin: Some(Content::Bytes(bytes.into())), ..self }
    }

    /// Adds arguments, after the job's.
    pub fn args(mut self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets the function's argument, in place of the job's.
    pub fn inputs(self, inputs: Value) -> Self {
        Self { inputs: Some(inputs.to_string()), ..self }
    }

    /// Sets what the program must print.
    pub fn expected_stdout(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { expected_stdout: Some(Content::Bytes(bytes.into())), ..self }
    }

    /// Sets what the function must return.
    pub fn expected_result(self, result: Value) -> Self {
        Self { expected_result: Some(result.to_string()), ..self }
    }

    pub(super) fn check(&self, job: &Job, ceilings: &Ceilings) -> Result<(), Error> {
        let length = |text: &Option<String>| text.as_ref().map_or(0, String::len) as u64;
        check_max("name", length(&self.name), MAX_NAME_BYTES, "bytes")?;
        for (field, text, ceiling) in [
            ("inputs", &self.inputs, ceilings.request_bytes),
            ("expected_result", &self.expected_result, ceilings.result_bytes),
        ] {
            check_max(field, length(text), ceiling, "bytes")?;
            let text = text.as_deref().unwrap_or_default();
            json::check_depth(text.as_bytes()).map_err(|why| Error::invalid(field, why))?;
        }
        for (field, content, ceiling) in [
            ("stdin", &self.stdin, ceilings.request_bytes),
            ("expected_stdout", &self.expected_stdout, ceilings.output_bytes),
        ] {
            let unit = match content {
                Some(Content::File(path, _)) => format!("bytes in {path:?}"),
                _ => "bytes".into(),
            };
            check_max(field, content.as_ref().map_or(0, Content::len), ceiling, &unit)?;
        }
        if !self.args.is_empty() {
            let given = Job { args: job.args.clone(), env: job.env.clone(), ..Job::default() };
            check_strings(&given.args(&self.args))?;
        }
        let mode = job.effective_mode();
        if self.inputs.is_some() && mode != Mode::Function {
            return Err(Error::invalid("inputs", "only mode function takes inputs"));
        } else if self.expected_result.is_some() && !matches!(mode, Mode::Function | Mode::Cell) {
            let problem = "only a function or a cell has a result; give inputs or such a mode";
            return Err(Error::invalid("expected_result", problem));
        }
        Ok(())
    }
}

/// What no right answer is likely to pass, though it may have more spaces or digits.
pub(super) fn likely_output_bytes(cases: &[Case]) -> u64 {
    let lengths = cases.iter().filter_map(|case| Some(case.expected_stdout.as_ref()?.len()));
    (2 * lengths.max().unwrap_or(0)).max(1 << 20)
}

impl Content {
    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, length) => *length,
        }
    }

    /// A file's text is made what it would be if it had been saved on Linux.
    pub(super) fn read(&self) -> Result<Cow<'_, [u8]>, Error> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.into()),
            Self::File(path, length) => {
                Ok(saved_text::normalize(saved_text::read(path, *length)?).into())
            }
        }
    }
}
