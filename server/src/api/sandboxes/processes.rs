//! A sandbox's background processes.

use std::io::Read;
use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_executor::{Admitted, Attach, Cancel, Job, OutputOffset, Process, ProcessOutput};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Done, Visit};
use crate::http::body::Inflow;
use crate::http::problem::{Code, Problem};

const LONGEST_WAIT_MS: u64 = 60_000;

/// A background process.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Process")]
pub(crate) struct Description {
    /// Its number in the sandbox, and in copies of that.
    id: u32,
    args: Vec<String>,
    /// Where a read that gives no offset starts.
    offset: OutputOffset,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Processes {
    processes: Vec<Description>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OutputRequest {
    /// How long to wait if there is nothing new, by default not at all.
    #[schemars(range(max = LONGEST_WAIT_MS))]
    wait_ms: Option<u64>,
    /// Where to start. By default, after what reads without an offset have returned.
    offset: Option<OutputOffset>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SignalRequest {
    /// Its number, such as 15.
    #[schemars(range(min = 1, max = 64))]
    signal: i32,
}

/// What a process has done from an offset on.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Output {
    stdout: String,
    stderr: String,
    /// The exact bytes, where they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    /// The exact bytes, where they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    /// Whether output between the offset and this was dropped.
    has_gap: bool,
    /// The `offset` of the output after this.
    next_offset: OutputOffset,
    /// Whether this is the last.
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
    Description { id: process.id(), args: process.args().into(), offset: process.offset() }
}

pub(crate) async fn spawn(visit: Visit, request: Request) -> Result<Response, Problem> {
    let (bytes, charge) = visit.read(request).await?;
    let spawn = move |visit: &Visit| {
        let _charge = charge;
        let record = |job: &Admitted| {
            visit.service.audit.iter().try_for_each(|it| it.spawn(&visit.caller, job))
        };
        let attach = Attach::new().on_start(record);
        Ok(describe(&visit.sandbox().spawn_attached(Job::from_json(&bytes)?, None, attach)?))
    };
    visit.answer(spawn).await
}

pub(crate) async fn list(visit: Visit) -> Result<Response, Problem> {
    visit
        .answer(|it| {
            Ok(Processes { processes: it.sandbox().processes().iter().map(describe).collect() })
        })
        .await
}

pub(crate) async fn remove(visit: Visit) -> Result<Response, Problem> {
    visit.answer(|it| Ok(it.sandbox().remove_process(it.process()?.id()).map(|()| Done {})?)).await
}

pub(crate) async fn read(visit: Visit, request: Request) -> Result<Response, Problem> {
    let OutputRequest { wait_ms, offset } = visit.parse(request).await?;
    if wait_ms > Some(LONGEST_WAIT_MS) {
        return Err(Problem::invalid("wait_ms", format!("it is above {LONGEST_WAIT_MS}")));
    }
    let (timeout, cancel) = (Duration::from_millis(wait_ms.unwrap_or_default()), Cancel::new()?);
    let _guard = visit.service.cancels.add(&cancel);
    let read = move |visit: &Visit| {
        Ok(Output::from(visit.process()?.read_cancellable(offset, timeout, Some(&cancel))?))
    };
    visit.answer(read).await
}

pub(crate) async fn write(visit: Visit, request: Request) -> Result<Response, Problem> {
    let [close] = visit.query(["close"])?;
    let closes = close.map_or(Ok(false), |text| text.to_lowercase().parse());
    let closes = closes.map_err(|_| Problem::invalid("close", "it is true or false"))?;
    let mut input = Inflow::new(request.into_body(), visit.service.config.http.client_timeout());
    let write = move |visit: &Visit| {
        let (process, mut bytes) = (visit.process()?, vec![0; 64 << 10]);
        let broken = |error| Problem::new(Code::InvalidRequest, error);
        while let count @ 1.. = input.read(&mut bytes).map_err(broken)? {
            process.write(&bytes[..count])?;
        }
        closes.then(|| process.close_stdin()).transpose()?;
        Ok(Done {})
    };
    visit.answer(write).await
}

pub(crate) async fn signal(visit: Visit, request: Request) -> Result<Response, Problem> {
    let SignalRequest { signal } = visit.parse(request).await?;
    visit.answer(move |it| Ok(it.process()?.signal(signal).map(|()| Done {})?)).await
}
