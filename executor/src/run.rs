//! What came of a job.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::output::{Capture, Stream};

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// The program exited with code 0, and a function gave its result.
    Ok,
    /// An uncaught exception, another exit code, or a function without a usable result.
    Error,
    /// The compiler refused the source.
    CompileError,
    /// A signal killed the program.
    Signaled,
    /// It passed its wall, CPU or compile time.
    Timeout,
    /// The guest ran out of memory.
    OutOfMemory,
    /// Its result or its compiled program was too large.
    LimitExceeded,
    /// The guest broke: its kernel panicked, or it broke a device or the protocol.
    Crashed,
    /// It was cancelled.
    Cancelled,
}

/// An uncaught exception, or why oncevm ended or failed the run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

/// What a run took. The host measures the times; the guest reports the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Waiting for a turn.
    pub queue_ms: f64,
    /// Getting a VM.
    pub restore_ms: f64,
    /// Compiling.
    pub compile_ms: f64,
    /// From sending the job to its end.
    pub run_ms: f64,
    /// Host CPU time that the VM used for the job.
    pub cpu_ms: f64,
    /// The largest resident set of the program, or of a child that it waited for. Zero if unknown.
    pub peak_memory_bytes: u64,
}

/// The outcome of a job. It serializes to the response in `docs/running.md`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run {
    /// Random, and so unique.
    pub id: String,
    /// The digest of the image that it ran on.
    pub image: String,
    /// How it ended.
    pub status: Status,
    /// The program's exit code, if it exited.
    pub exit_code: Option<i32>,
    /// The signal that killed it, if one did.
    pub signal: Option<i32>,
    /// What a function returned. An integer beyond 64 bits is exact only in [`Self::result_json`].
    pub result: Option<Value>,
    /// What went wrong, where more is known than the status says.
    pub error: Option<RunError>,
    /// Standard output, with U+FFFD for bytes that are not UTF-8. See [`Self::stdout_bytes`].
    pub stdout: String,
    /// Standard error, likewise.
    pub stderr: String,
    /// Whether standard output went past its cap.
    pub stdout_truncated: bool,
    /// Whether standard error did.
    pub stderr_truncated: bool,
    /// What it took.
    pub usage: Usage,
    pub(crate) exact: Exact,
}

/// What the public fields can only come close to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Exact {
    pub(crate) result: Option<Box<RawValue>>,
    /// Only for an output that is not UTF-8.
    pub(crate) outputs: [Option<Vec<u8>>; 2],
}

pub(crate) fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

impl Run {
    /// A run that has not ended yet. Until it is judged, it is not `Ok`.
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

impl Serialize for Run {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &self.id)?;
        map.serialize_entry("image", &self.image)?;
        map.serialize_entry("status", &self.status)?;
        map.serialize_entry("exit_code", &self.exit_code)?;
        map.serialize_entry("signal", &self.signal)?;
        if let Some(result) = &self.exact.result {
            map.serialize_entry("result", result)?;
        }
        if let Some(error) = &self.error {
            map.serialize_entry("error", error)?;
        }
        map.serialize_entry("stdout", &self.stdout)?;
        map.serialize_entry("stderr", &self.stderr)?;
        for (name, bytes) in ["stdout_base64", "stderr_base64"].iter().zip(&self.exact.outputs) {
            if let Some(bytes) = bytes {
                map.serialize_entry(name, &BASE64_STANDARD.encode(bytes))?;
            }
        }
        map.serialize_entry("stdout_truncated", &self.stdout_truncated)?;
        map.serialize_entry("stderr_truncated", &self.stderr_truncated)?;
        map.serialize_entry("usage", &self.usage)?;
        map.end()
    }
}
