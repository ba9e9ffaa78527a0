//! The calls that start and control processes.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::response::IntoResponse;
use futures_util::stream;
use oncevm_executor::unstable::{Spawn, decode_base64};
use oncevm_executor::{Job, Process, Sandbox};
use rustix::process::Signal;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::output::Follower;
use super::rpc::{Call, blocking};
use super::user::User;
use crate::access::SandboxAccess;
use crate::e2b::ids;
use crate::e2b::labels::{Labels, TAG};
use crate::e2b::wire::{Answer, ok};
use crate::http::{Code, JsonBody, Problem};
use crate::sandboxes::Entry;
use crate::util::set;

const ID_VARIABLE: &str = "E2B_SANDBOX_ID";
/// How often a process's timer looks whether it is still needed.
const TIMER_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Command,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Command {
    cmd: String,
    args: Vec<String>,
    envs: Labels,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    cols: u16,
    rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Selection {
    process: Selector,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Resize {
    process: Selector,
    pty: Option<Terminal>,
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendInput {
    process: Selector,
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum InputEvent {
    Start(Selection),
    Data { input: Input },
    Keepalive {},
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SendSignal {
    process: Selector,
    /// A name or a number.
    signal: Value,
}

fn missing() -> Problem {
    Problem::new(Code::NotFound, "there is no such process")
}

impl Selector {
    /// The newest, since the guest may use a process ID again.
    fn find(&self, sandbox: &Sandbox) -> Result<Process, Problem> {
        let is_named = |process: &Process| match self {
            Self::Pid(pid) => process.pid() == *pid,
            Self::Tag(tag) => process.labels().get(TAG) == Some(tag),
        };
        sandbox.processes().into_iter().rfind(is_named).ok_or_else(missing)
    }
}

impl Input {
    async fn write_to(&self, process: &Process) -> Result<(), Problem> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        Ok(process.write_async(&decode_base64("input", text)?).await?)
    }
}

pub(super) async fn start(access: SandboxAccess, user: User, mut call: Call) -> Answer {
    let Start { process: command, pty, tag, stdin } = call.only_message().await?;
    let (permit, deadline) = (access.connection_permit()?, call.deadline);
    let start = move || {
        let sandbox = access.sandbox();
        let cwd = user.resolve(sandbox, command.cwd.as_deref().unwrap_or_default())?;
        let job = Job::exec([command.cmd]).args(command.args).cwd(cwd.to_string_lossy());
        let job = set(set(job, user.0, Job::user), tag, |job, tag| job.label(TAG, tag));
        let job = job.env(ID_VARIABLE, ids::outer(sandbox.id()));
        let job = command.envs.into_iter().fold(job, |job, (name, value)| job.env(name, value));
        let terminal = pty.map(|Terminal { size }| [size.cols, size.rows]);
        let lacks_stdin = stdin == Some(false) && terminal.is_none();
        let process = access.spawn(job, Spawn { terminal, lacks_stdin, holds_output: true })?;
        if process.pid() == 0 {
            let output = process.read(Duration::ZERO)?;
            sandbox.remove_process(process.id())?;
            let cause = [output.stdout, output.stderr].concat();
            return Err(Problem::invalid("cmd", String::from_utf8_lossy(&cause).trim_end()));
        }
        let (entry, id) = (Arc::downgrade(&access.entry), process.id());
        let mut follower = Follower::new(access.entry.clone(), process, permit)?;
        follower.timer = deadline.map(|it| tokio::spawn(kill_at(it, entry, id)).abort_handle());
        Ok(follower)
    };
    Ok(spawn_blocking(start).await??.respond(call))
}

/// The call's timeout is the process's too, even after its client has left.
async fn kill_at(deadline: Instant, entry: Weak<Entry>, id: u32) {
    loop {
        sleep_until(deadline.min(Instant::now() + TIMER_INTERVAL)).await;
        let Some(Ok(process)) = entry.upgrade().map(|it| it.sandbox.process(id)) else { return };
        if Instant::now() >= deadline {
            // It fails only if the sandbox has ended.
            let _ = process.signal_async(Signal::KILL.as_raw()).await;
            return;
        }
    }
}

/// One that has ended is still found until a client has had its last output.
pub(super) async fn connect(access: SandboxAccess, mut call: Call) -> Answer {
    let process = call.only_message::<Selection>().await?.process.find(access.sandbox())?;
    Ok(Follower::new(access.entry.clone(), process, access.connection_permit()?)?.respond(call))
}

pub(super) async fn list(access: SandboxAccess, JsonBody(_): JsonBody<Value>) -> Answer {
    let list = |access: &SandboxAccess| {
        let mut running = Vec::new();
        for process in access.sandbox().processes() {
            if let Some((cmd, args)) = process.args().split_first()
                && process.is_running()?
            {
                let mut envs = process.env().clone();
                envs.remove(ID_VARIABLE);
                let config = json!({"cmd": cmd, "args": args, "envs": envs, "cwd": process.cwd()});
                let tag = process.labels().get(TAG);
                running.push(json!({"pid": process.pid(), "tag": tag, "config": config}));
            }
        }
        Ok(HashMap::from([("processes", running)]))
    };
    Ok(access.blocking_large(list).await?.into_response())
}

pub(super) async fn resize(access: SandboxAccess, JsonBody(request): JsonBody<Resize>) -> Answer {
    let process = request.process.find(access.sandbox())?;
    if let Some(Terminal { size }) = request.pty {
        process.resize_async([size.cols, size.rows]).await?;
    }
    ok(&json!({}))
}

pub(super) async fn send_input(
    access: SandboxAccess,
    JsonBody(request): JsonBody<SendInput>,
) -> Answer {
    request.input.write_to(&request.process.find(access.sandbox())?).await?;
    ok(&json!({}))
}

pub(super) async fn stream_input(access: SandboxAccess, mut call: Call) -> Answer {
    let mut process = None;
    while let Some(event) = call.next_message().await? {
        match event {
            InputEvent::Start(selection) => {
                process = Some(selection.process.find(access.sandbox())?)
            }
            InputEvent::Data { input } => {
                input.write_to(process.as_ref().ok_or_else(missing)?).await?
            }
            InputEvent::Keepalive {} => {}
        }
    }
    Ok(call.respond(stream::iter([Ok(vec![json!({})])])))
}

pub(super) async fn close_stdin(
    access: SandboxAccess,
    JsonBody(request): JsonBody<Selection>,
) -> Answer {
    request.process.find(access.sandbox())?.close_stdin_async().await?;
    ok(&json!({}))
}

pub(super) async fn signal(
    access: SandboxAccess,
    JsonBody(request): JsonBody<SendSignal>,
) -> Answer {
    let signal = match (request.signal.as_str(), request.signal.as_u64()) {
        (Some("SIGNAL_SIGKILL"), _) | (_, Some(9)) => Signal::KILL,
        (Some("SIGNAL_SIGTERM"), _) | (_, Some(15)) => Signal::TERM,
        _ => return Err(Problem::invalid("signal", "it must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
    };
    let send = move |access: &SandboxAccess| {
        let process = request.process.find(access.sandbox())?;
        process.is_running()?.then_some(()).ok_or_else(missing)?;
        process.signal(signal.as_raw())?;
        Ok(json!({}))
    };
    blocking(access, send).await
}
