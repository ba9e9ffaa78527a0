//! A run as SandboxFusion reports it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oncevm_executor::{BatchRun, ChangeKind, FileKind, Run, Status};
use schemars::JsonSchema;
use serde::Serialize;

use super::request::RunCodeRequest;

const SIGKILL: i32 = 9;

/// SandboxFusion's response.
#[derive(Serialize, JsonSchema)]
pub(super) struct RunCodeResponse<'a> {
    status: RunCodeStatus,
    /// What the results do not say, such as that a limit was passed.
    message: String,
    compile_result: Option<CommandResult<'a>>,
    run_result: Option<CommandResult<'a>>,
    /// Always null.
    executor_pod_name: Option<String>,
    /// Those of `fetch_files` that exist, in base64.
    files: BTreeMap<&'a str, Cow<'a, str>>,
}

#[derive(Serialize, JsonSchema)]
enum RunCodeStatus {
    Success,
    Failed,
    /// A file that was asked for could not be sent.
    SandboxError,
}

/// How the compiler or the program ended.
#[derive(Serialize, JsonSchema)]
struct CommandResult<'a> {
    status: CommandStatus,
    /// In seconds.
    execution_time: f64,
    /// Negative for a signal, and null after a timeout.
    return_code: Option<i32>,
    stdout: &'a str,
    stderr: &'a str,
}

#[derive(Serialize, JsonSchema)]
enum CommandStatus {
    Finished,
    TimeLimitExceeded,
}

impl<'a> CommandResult<'a> {
    fn new(run: &'a Run, milliseconds: f64) -> Self {
        let (status, return_code) = match run.status {
            Status::Ok => (CommandStatus::Finished, Some(0)),
            Status::Timeout => (CommandStatus::TimeLimitExceeded, None),
            Status::CompileError => (CommandStatus::Finished, Some(1)),
            _ => (CommandStatus::Finished, run.exit_code.or(Some(-run.signal.unwrap_or(SIGKILL)))),
        };
        let execution_time = milliseconds / 1000.0;
        Self { status, execution_time, return_code, stdout: &run.stdout, stderr: &run.stderr }
    }
}

impl<'a> RunCodeResponse<'a> {
    /// The batch has one case.
    pub(super) fn new(request: &'a RunCodeRequest, batch: &'a BatchRun) -> Self {
        let failure = batch.compile.as_ref().filter(|it| it.status != Status::Ok);
        let run = failure.unwrap_or(&batch.cases[0].run);
        let compile = batch.compile.as_ref().filter(|_| request.compiles());
        let compile_result = compile.map(|it| CommandResult::new(it, it.usage.compile_ms));
        let run_result =
            compile.and(failure).is_none().then(|| CommandResult::new(run, run.usage.run_ms));
        let is_explained =
            run.exit_code.is_some() || run.signal.is_some() || run.status == Status::CompileError;
        let error = run.error.as_ref().filter(|_| !is_explained);
        let message = error.map(|it| it.message.clone()).unwrap_or_default();
        let status =
            if run.status == Status::Ok { RunCodeStatus::Success } else { RunCodeStatus::Failed };
        let (status, message, files) = match fetch(request, run) {
            Ok(files) => (status, message, files),
            Err(_) if run.status != Status::Ok => (status, message, BTreeMap::new()),
            Err(problem) => (RunCodeStatus::SandboxError, problem, BTreeMap::new()),
        };
        Self { status, message, compile_result, run_result, executor_pod_name: None, files }
    }
}

/// A file is either among the run's changes, or as the request gave it.
fn fetch<'a>(
    request: &'a RunCodeRequest,
    run: &'a Run,
) -> Result<BTreeMap<&'a str, Cow<'a, str>>, String> {
    let Some(changes) = &run.changes else { return Ok(BTreeMap::new()) };
    let locate = |name: &str| Path::new("/workspace").join(name);
    let given = request.files.iter().flatten();
    let mut given =
        BTreeMap::from_iter(given.filter_map(|(name, it)| Some((locate(name), it.as_deref()?))));
    let mut changed = BTreeMap::new();
    for change in &changes.list {
        given.remove(&change.path);
        if change.change != ChangeKind::Deleted && change.kind == FileKind::File {
            changed.insert(&change.path, &change.content);
        }
    }
    // Each is sent once, however many ways it is named, so that the response stays bounded.
    let names: BTreeMap<PathBuf, &str> =
        request.fetch_files.iter().flatten().map(|it| (locate(it), &**it)).collect();
    let mut files = BTreeMap::new();
    for (path, name) in names {
        match changed.get(&path) {
            Some(Some(content)) => files.extend([(name, BASE64_STANDARD.encode(content).into())]),
            None if !changes.is_truncated => {
                files.extend(given.get(&path).map(|it| (name, (*it).into())))
            }
            _ => {
                return Err(format!(
                    "{name:?} cannot be fetched, since the changed files exceed their ceiling"
                ));
            }
        }
    }
    Ok(files)
}
