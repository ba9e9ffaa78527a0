//! A sandbox's background processes.

use std::num::NonZero;
use std::time::Duration;

use axum::extract::Request;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_executor::unstable::Spawn;
use oncevm_executor::{Job, OutputOffset, Process, ProcessOutput};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandboxes::Done;
use crate::access::SandboxAccess;
use crate::http::{
    BodyReader, Code, Json, JsonBody, JsonBytes, JsonResult, Parameter, Problem, Query,
};

pub(super) const CLOSE: Parameter =
    Parameter::query("close", "If true, standard input is closed after this write");
pub(super) const TERMINAL: Parameter = Parameter::query(
    "terminal",
    "Starts it on a terminal of these columns and rows, such as 80x24",
);
pub(super) const MAX_WAIT_MS: u64 = 60_000;

/// A background process.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Process")]
pub(super) struct Description {
    /// Its id, in the sandbox and in copies of the sandbox.
    id: u32,
    /// Its process ID in the guest, or zero if the program could not be started.
    pid: u32,
    args: Vec<String>,
    /// Where a read without an offset starts.
    offset: OutputOffset,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Processes {
    processes: Vec<Description>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OutputRequest {
    /// How long to wait for new output, by default 0.
    #[schemars(range(max = MAX_WAIT_MS))]
    wait_ms: Option<u64>,
    /// Where to start. By default, where the last read without an offset ended.
    offset: Option<OutputOffset>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SignalRequest {
    /// The signal's number, such as 15.
    #[schemars(range(min = 1, max = 64))]
    signal: i32,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ResizeRequest {
    columns: NonZero<u16>,
    rows: NonZero<u16>,
}

/// A process's output from an offset, and its exit status.
#[derive(Serialize, JsonSchema)]
pub(super) struct Output {
    stdout: String,
    stderr: String,
    /// The exact bytes, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    /// The exact bytes, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    /// Whether output was dropped between the requested offset and this output.
    has_gap: bool,
    /// The `offset` for the next read.
    next_offset: OutputOffset,
    /// Whether the process has ended and this is the last of its output.
    has_ended: bool,
    exit_code: Option<i32>,
    signal: Option<i32>,
}

impl From<ProcessOutput> for Output {
    fn from(output: ProcessOutput) -> Self {
        let both = [&output.stdout, &output.stderr];
        let [stdout, stderr] = both.map(|bytes| String::from_utf8_lossy(bytes).into());
        let [stdout_base64, stderr_base64] =
            both.map(|bytes| str::from_utf8(bytes).is_err().then(|| BASE64_STANDARD.encode(bytes)));
        let ProcessOutput { has_gap, next_offset, exit_code, signal, .. } = output;
        Self {
            stdout,
            stderr,
            stdout_base64,
            stderr_base64,
            has_gap,
            next_offset,
            has_ended: output.has_ended(),
            exit_code,
            signal,
        }
    }
}

fn describe(process: &Process) -> Description {
    Description {
        id: process.id(),
        pid: process.pid(),
        args: process.args().into(),
        offset: process.offset(),
    }
}

pub(super) async fn spawn(
    access: SandboxAccess,
    query: Query,
    body: JsonBytes,
) -> JsonResult<Description> {
    let terminal = query.get(TERMINAL).map(|text| parse_size(&text)).transpose()?;
    let (job, reservation) = body.parse(Job::from_json)?;
    let spawn = move |access: &SandboxAccess| {
        let _reservation = reservation;
        let options = Spawn { terminal, holds_output: terminal.is_some(), lacks_stdin: false };
        Ok(describe(&access.spawn(job, options)?))
    };
    access.blocking(spawn).await
}

fn parse_size(text: &str) -> Result<[u16; 2], Problem> {
    let (columns, rows) = text.split_once(['x', 'X']).unwrap_or_default();
    match [columns, rows].map(str::parse::<NonZero<u16>>) {
        [Ok(columns), Ok(rows)] => Ok([columns.get(), rows.get()]),
        _ => Err(Problem::invalid(TERMINAL.name, "it must be columns and rows, such as 80x24")),
    }
}

pub(super) async fn list(access: SandboxAccess) -> Json<Processes> {
    let processes = access.sandbox().processes().iter().map(describe).collect();
    Json::tracked(&Processes { processes }, &access.caller.budget)
}

pub(super) async fn remove(access: SandboxAccess) -> JsonResult<Done> {
    let id = access.process()?.id();
    access.blocking(move |it| Ok(it.sandbox().remove_process(id).map(|()| Done {})?)).await
}

pub(super) async fn read(
    access: SandboxAccess,
    JsonBody(OutputRequest { wait_ms, offset }): JsonBody<OutputRequest>,
) -> JsonResult<Output> {
    let (timeout, process) = (wait_time(wait_ms)?, access.process()?);
    let output = match offset {
        Some(offset) => process.read_at_async(offset, timeout).await?,
        None => process.read_async(timeout).await?,
    };
    Ok(Json::tracked(&output.into(), &access.caller.budget))
}

pub(super) fn wait_time(wait_ms: Option<u64>) -> Result<Duration, Problem> {
    if wait_ms > Some(MAX_WAIT_MS) {
        return Err(Problem::invalid("wait_ms", format!("it must be at most {MAX_WAIT_MS}")));
    }
    Ok(Duration::from_millis(wait_ms.unwrap_or_default()))
}

pub(super) async fn write(
    access: SandboxAccess,
    query: Query,
    request: Request,
) -> JsonResult<Done> {
    let close = query.parse(CLOSE, "true or false")?.unwrap_or(false);
    let timeout = access.service.client_timeout();
    let mut input = BodyReader::new(request.into_body(), timeout);
    let process = access.process()?;
    let invalid = |error| Problem::new(Code::InvalidRequest, error);
    while let Some(chunk) = input.next_chunk().await.map_err(invalid)? {
        process.write_async(&chunk).await?;
    }
    if close {
        process.close_stdin_async().await?;
    }
    Ok(Json::new(&Done {}))
}

pub(super) async fn kill(
    access: SandboxAccess,
    JsonBody(SignalRequest { signal }): JsonBody<SignalRequest>,
) -> JsonResult<Done> {
    access.process()?.signal_async(signal).await?;
    Ok(Json::new(&Done {}))
}

pub(super) async fn resize(
    access: SandboxAccess,
    JsonBody(ResizeRequest { columns, rows }): JsonBody<ResizeRequest>,
) -> JsonResult<Done> {
    access.process()?.resize_async([columns.get(), rows.get()]).await?;
    Ok(Json::new(&Done {}))
}
