//! The outcome of a job.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::result::changes::{Change, Changes};
use crate::result::displays::{DisplayData, DisplayJson};
use crate::result::output::{Capture, Stream};

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum Status {
    /// The program exited with code 0, and a function gave its result.
    Ok,
    /// An uncaught exception, another exit code, or a function without a usable result.
    Error,
    /// The source did not compile.
    CompileError,
    /// A signal killed the program.
    Signaled,
    /// It exceeded its wall, CPU or compile time limit.
    Timeout,
    /// The guest ran out of memory.
    OutOfMemory,
    /// Its files, its result or its compiled program were too large.
    LimitExceeded,
    /// The guest's kernel panicked, or the guest misused a device or violated the protocol.
    Crashed,
    /// It was cancelled.
    Cancelled,
}

impl fmt::Display for Status {
    /// Writes the name that a response uses.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// An uncaught exception, or why oncevm ended or failed the run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct RunError {
    /// The exception's class, or one of the names in `docs/running.md`. `type` in JSON.
    #[serde(rename = "type")]
    pub kind: String,
    /// Its message.
    pub message: String,
    /// The language's own traceback, or empty.
    #[serde(default)]
    pub traceback: String,
}

impl RunError {
    pub(crate) fn new(kind: &str, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into(), traceback: String::new() }
    }
}

/// The resources that a run used. The host measures the times; the guest reports the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Usage {
    /// Time spent in the queue.
    pub queue_ms: f64,
    /// Time spent getting a VM.
    pub restore_ms: f64,
    /// Time spent compiling.
    pub compile_ms: f64,
    /// Time from sending the job to its end.
    pub run_ms: f64,
    /// Host CPU time that the VM used while the program ran, without compiling.
    pub cpu_ms: f64,
    /// The largest resident set of the program, or of a child that it waited for. If that is not
    /// known, as after a timeout, it is absent in JSON and zero in Rust.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub peak_memory_bytes: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// The outcome of a job. It serializes to the response in `docs/running.md`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// A unique, random id.
    pub id: String,
    /// The digest of the image that it ran on.
    pub image: String,
    /// How it ended.
    pub status: Status,
    /// The program's exit code, if it exited.
    pub exit_code: Option<i32>,
    /// The signal that killed it, if one did.
    pub signal: Option<i32>,
    /// What a function returned, or a cell's last expression. An integer beyond 64 bits is exact
    /// only in [`Self::result_json`].
    pub result: Option<Value>,
    /// Details of what went wrong, if there are any.
    pub error: Option<RunError>,
    /// Standard output, with U+FFFD for bytes that are not UTF-8. See [`Self::stdout_bytes`].
    pub stdout: String,
    /// Standard error, with U+FFFD for bytes that are not UTF-8. See [`Self::stderr_bytes`].
    pub stderr: String,
    /// Whether standard output exceeded its limit.
    pub stdout_truncated: bool,
    /// Whether standard error exceeded its limit.
    pub stderr_truncated: bool,
    /// The plots and tables that it showed, in order.
    pub displays: Vec<DisplayData>,
    /// Whether later displays were dropped because they exceeded their limit.
    pub displays_truncated: bool,
    /// What it changed, if the job asked for a diff.
    pub changes: Option<Changes>,
    /// What was passed over in its requirements, such as a line that names another registry.
    pub warnings: Vec<String>,
    /// The time and memory that it used.
    pub usage: Usage,
    pub(crate) exact: Exact,
}

/// The exact data, where the public fields are lossy.
#[derive(Clone, Debug, Default)]
pub(crate) struct Exact {
    pub(crate) result: Option<Box<RawValue>>,
    /// Set only for an output that is not UTF-8.
    pub(crate) outputs: [Option<Vec<u8>>; 2],
}

pub(crate) fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

impl Run {
    /// Whether the program was ended from outside, as by a limit or a signal, and did not exit.
    pub fn was_killed(&self) -> bool {
        use Status::{CompileError, Error, LimitExceeded, Ok};
        !matches!(self.status, Ok | Error | CompileError | LimitExceeded)
    }

    /// A run that has not ended yet. Its status is `Crashed` until its outcome is set.
    pub(crate) fn new(id: String, image: &str) -> Self {
        Self {
            id,
            image: image.into(),
            status: Status::Crashed,
            exit_code: None,
            signal: None,
            result: None,
            error: None,
            stdout: String::new(),
            stderr: String::new(),
            stdout_truncated: false,
            stderr_truncated: false,
            displays: Vec::new(),
            displays_truncated: false,
            changes: None,
            warnings: Vec::new(),
            usage: Usage::default(),
            exact: Exact::default(),
        }
    }

    pub(crate) fn set_output(&mut self, output: Capture) {
        let (text, truncated) = match output.stream {
            Stream::Stdout => (&mut self.stdout, &mut self.stdout_truncated),
            Stream::Stderr => (&mut self.stderr, &mut self.stderr_truncated),
        };
        let bytes = &mut self.exact.outputs[output.stream as usize];
        *truncated = output.truncated;
        (*text, *bytes) = output.finish();
    }

    /// The exact bytes of standard output.
    pub fn stdout_bytes(&self) -> &[u8] {
        self.exact.outputs[0].as_deref().unwrap_or(self.stdout.as_bytes())
    }

    /// The exact bytes of standard error.
    pub fn stderr_bytes(&self) -> &[u8] {
        self.exact.outputs[1].as_deref().unwrap_or(self.stderr.as_bytes())
    }

    /// The result as one line of JSON, with every number as the function wrote it.
    pub fn result_json(&self) -> Option<&str> {
        self.exact.result.as_deref().map(RawValue::get)
    }
}

/// The outcome of a run.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(rename = "Run"))]
pub struct Response<'a> {
    id: &'a str,
    /// The digest of the image that it ran on.
    image: &'a str,
    status: Status,
    exit_code: Option<i32>,
    signal: Option<i32>,
    /// What the function returned, or the cell's last expression. Absent when there is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Value>"))]
    result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a RunError>,
    stdout: &'a str,
    stderr: &'a str,
    /// The exact bytes, where they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    /// The exact bytes, where they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    stdout_truncated: bool,
    stderr_truncated: bool,
    /// Plots and tables, in order.
    displays: Vec<DisplayJson<'a>>,
    displays_truncated: bool,
    /// What differs from the files that the job was given, if it asked for a diff.
    #[serde(skip_serializing_if = "Option::is_none")]
    changes: Option<&'a [Change]>,
    /// Whether a change, or a file's content, is missing from those.
    #[serde(skip_serializing_if = "Option::is_none")]
    changes_truncated: Option<bool>,
    /// What was passed over in its requirements. Absent when nothing was.
    #[serde(skip_serializing_if = "Option::is_none")]
    warnings: Option<&'a [String]>,
    usage: Usage,
}

impl<'a> From<&'a Run> for Response<'a> {
    fn from(run: &'a Run) -> Self {
        let encode = |bytes: &Option<Vec<u8>>| bytes.as_ref().map(|it| BASE64_STANDARD.encode(it));
        let [stdout_base64, stderr_base64] = run.exact.outputs.each_ref().map(encode);
        Self {
            id: &run.id,
            image: &run.image,
            status: run.status,
            exit_code: run.exit_code,
            signal: run.signal,
            result: run.exact.result.as_deref(),
            error: run.error.as_ref(),
            stdout: &run.stdout,
            stderr: &run.stderr,
            stdout_base64,
            stderr_base64,
            stdout_truncated: run.stdout_truncated,
            stderr_truncated: run.stderr_truncated,
            displays: run.displays.iter().map(Into::into).collect(),
            displays_truncated: run.displays_truncated,
            changes: run.changes.as_ref().map(|changes| &*changes.list),
            changes_truncated: run.changes.as_ref().map(|changes| changes.is_truncated),
            warnings: Some(&*run.warnings).filter(|list| !list.is_empty()),
            usage: run.usage,
        }
    }
}

impl Serialize for Run {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Response::from(self).serialize(serializer)
    }
}
