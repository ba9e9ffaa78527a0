//! Tools that run code and commands.

use std::time::{Duration, Instant};

use anyhow::ensure;
use oncevm_executor::{Attach, Job, Mode, Process, Sandbox};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use super::{Outcome, ToolCall};
use crate::mcp::results::{self, JobOutput, MAX_TEXT_BYTES};
use crate::mcp::state::State;
use crate::util::set;

/// An image may lack bash. The command line is the next argument.
const SHELL: [&str; 4] =
    ["sh", "-c", r#"command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1""#, "sh"];
/// Far more than is shown, since the end of a long log says the most.
const COMMAND_OUTPUT_BYTES: u64 = 8 << 20;
const MAX_WAIT_SECONDS: u32 = 600;
const SIGINT: i32 = 2;

fn with_timeout(job: Job, seconds: Option<u32>) -> Job {
    set(job, seconds.map(|seconds| Duration::from_secs(seconds.into())), Job::wall_time)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunCode {
    /// The source.
    code: String,
    /// python (the default), python-data (with numpy, pandas, matplotlib, scipy, scikit-learn and
    /// more), javascript, typescript, ruby, bash, go, c, cpp, rust or java. NAME@VERSION, such as
    /// python@3.11, picks a version. In a sandbox, the default is its language.
    language: Option<String>,
    /// A name from start_sandbox. Without it, the code gets a fresh VM, and nothing is kept.
    sandbox: Option<String>,
    /// Third-party packages for a fresh VM, such as "scipy" or "lodash@4".
    packages: Option<Vec<String>>,
    /// The memory of a fresh VM, if the default of 256 to 1024 MiB is too little.
    memory_mib: Option<u32>,
    /// At most 600. By default 30, or 600 on a host with software KVM.
    timeout_seconds: Option<u32>,
}

impl ToolCall for RunCode {
    const NAME: &str = "run_code";
    const DESCRIPTION: &str = "Run code in an isolated VM, and get its output. Python, JavaScript \
        and Ruby run as in a notebook: the last expression is the result, matplotlib figures come \
        back as images, and calls in one sandbox share their variables, also after an error or a \
        timeout. Go and bash run as a script.";

    async fn execute(self, state: &State) -> Outcome {
        let entry = match &self.sandbox {
            Some(name) => Some(state.find(name).await?),
            None => None,
        };
        let sandbox_image = entry.as_ref().map(|it| it.sandbox.image_name());
        let image =
            state.executor.image(sandbox_image.or(self.language.as_deref()).unwrap_or("python"))?;
        let mode = if image.runs_cells { Mode::Cell } else { Mode::Script };
        let job = Job::new(self.language.as_ref().unwrap_or(&image.name), self.code).mode(mode);
        let job = with_timeout(job, self.timeout_seconds).output_bytes(MAX_TEXT_BYTES as u64);
        let (packages, attach) =
            (self.packages.unwrap_or_default(), || Attach::new().result_as_text());
        let sized = |machine| set(machine, self.memory_mib, oncevm_executor::Machine::memory_mib);
        let run = match entry {
            Some(entry) => {
                let job = job.packages(packages).machine(sized(Default::default()));
                entry.sandbox.run_attached_async(job, attach()).await?
            }
            None => {
                let machine = sized(state.settings.machine);
                state.prepare(&image.name, &packages, machine).await?;
                let job = job.packages(packages).machine(machine).grants(&state.settings.grants);
                state.executor.run_attached_async(job, attach()).await?
            }
        };
        Ok(block_in_place(|| results::run(&run)))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RunCommand {
    /// A name from start_sandbox.
    sandbox: String,
    /// A command line for bash. Each call has a new shell, so cd and export do not carry over.
    command: String,
    /// Where it starts: absolute, or relative to /workspace. By default the sandbox's directory.
    cwd: Option<String>,
    /// Who runs it, such as root. By default the sandbox's user.
    user: Option<String>,
    /// True for a server, a watcher or a long build. The call returns a job's number for check_job.
    background: Option<bool>,
    /// At most 600. By default 30, or 600 on a host with software KVM. A job has no limit.
    timeout_seconds: Option<u32>,
}

impl ToolCall for RunCommand {
    const NAME: &str = "run_command";
    const DESCRIPTION: &str = "Run a bash command line in a sandbox, such as git, rg or a test \
        suite, and get its output and exit code. Of long output you get the start and the end.";

    async fn execute(self, state: &State) -> Outcome {
        let job = set(Job::exec(SHELL).args([self.command]), self.cwd, Job::cwd);
        let (job, sandbox) =
            (set(job, self.user, Job::user), &state.find(&self.sandbox).await?.sandbox);
        if self.background == Some(true) {
            ensure!(self.timeout_seconds.is_none(), "a background job takes no timeout_seconds");
            let id = sandbox.spawn_async(job).await?.id();
            return Ok(results::text(format!("Started job {id}. See its output with check_job.")));
        }
        let job = with_timeout(job, self.timeout_seconds).output_bytes(COMMAND_OUTPUT_BYTES);
        Ok(results::run(&sandbox.run_async(job).await?))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CheckJob {
    /// A name from start_sandbox.
    sandbox: String,
    /// A number from run_command. Without it, the sandbox's jobs are listed.
    job: Option<u32>,
    /// Text for its standard input. End a line with a newline.
    input: Option<String>,
    /// What to do after any input.
    action: Option<Action>,
    /// Return as soon as the new output has this text, such as "listening".
    wait_for: Option<String>,
    /// How long to wait for that text, or else for the job's end. By default 5, and at most 600.
    wait_seconds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Action {
    CloseInput,
    Interrupt,
    Kill,
}

impl ToolCall for CheckJob {
    const NAME: &str = "check_job";
    const DESCRIPTION: &str = "Get what a background job has printed since the last check, and \
        whether it has ended. It can first send the job input, interrupt it as Ctrl-C does, or kill it.";

    async fn execute(self, state: &State) -> Outcome {
        let (sandbox, seconds) =
            (&state.find(&self.sandbox).await?.sandbox, self.wait_seconds.unwrap_or(5));
        ensure!(seconds <= MAX_WAIT_SECONDS, "wait_seconds: it must be at most {MAX_WAIT_SECONDS}");
        let Some(id) = self.job else {
            ensure!(self.input.is_none() && self.action.is_none(), "job: say which one");
            return Ok(results::text(list_jobs(sandbox)));
        };
        let process = sandbox.process(id)?;
        if let Some(input) = &self.input {
            process.write_async(input.as_bytes()).await?;
        }
        match self.action {
            Some(Action::CloseInput) => process.close_stdin_async().await?,
            Some(Action::Interrupt) => process.signal_async(SIGINT).await?,
            Some(Action::Kill) => {
                process.signal_async(rustix::process::Signal::KILL.as_raw()).await?
            }
            None => {}
        }
        let (deadline, mut output) =
            (Instant::now() + Duration::from_secs(seconds.into()), JobOutput::default());
        loop {
            let more =
                process.read_async(deadline.saturating_duration_since(Instant::now())).await?;
            let has_ended = more.has_ended();
            let is_found = output.add(more, self.wait_for.as_deref());
            if has_ended || is_found || Instant::now() >= deadline {
                return Ok(output.into_result());
            }
        }
    }
}

fn list_jobs(sandbox: &Sandbox) -> String {
    let line = |job: &Process| {
        let command = job.args().last().map_or("", String::as_str);
        format!("{}{}: {command:.200}\n", job.id(), if job.has_ended() { " (ended)" } else { "" })
    };
    let lines = String::from_iter(sandbox.processes().iter().map(line));
    if lines.is_empty() { "There are no jobs.".into() } else { lines }
}
