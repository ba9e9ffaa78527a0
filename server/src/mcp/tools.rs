//! The tools. A model reads the doc comments of their arguments.

use std::pin::Pin;
use std::time::Duration;

use anyhow::bail;
use oncevm_executor::{Attach, Job, Mode, unstable};
use rmcp::model::{CallToolResult, Tool, ToolAnnotations};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::task::block_in_place;

use super::results::{self, MAX_IMAGE_BYTES, MAX_TEXT_BYTES};
use super::state::{Entry, State};
use crate::util::set;

type Outcome = anyhow::Result<CallToolResult>;
type Handler = fn(&State, Value) -> Pin<Box<dyn Future<Output = Outcome> + Send + '_>>;

/// A tool, as the type of its arguments.
trait ToolCall: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const IS_READ_ONLY: bool = false;

    /// Dropping the future cancels the call.
    fn execute(self, state: &State) -> impl Future<Output = Outcome> + Send;
}

fn table() -> [(Tool, Handler); 7] {
    fn entry<T: ToolCall>() -> (Tool, Handler) {
        let tool = Tool::new(T::NAME, T::DESCRIPTION, serde_json::Map::new());
        let hints = ToolAnnotations::new().read_only(T::IS_READ_ONLY);
        (tool.with_input_schema::<T>().annotate(hints), |state, arguments| {
            let call = unstable::parse::<T>(arguments.to_string().as_bytes());
            Box::pin(async move { call?.execute(state).await })
        })
    }
    [
        entry::<RunCode>(),
        entry::<StartSandbox>(),
        entry::<RunCommand>(),
        entry::<WriteFile>(),
        entry::<ReadFile>(),
        entry::<Diff>(),
        entry::<StopSandbox>(),
    ]
}

pub(crate) fn descriptions(has_grants: bool) -> Vec<Tool> {
    let describe = |(tool, _): (Tool, _)| {
        let hints = tool.annotations.clone().unwrap_or_default().open_world(has_grants);
        tool.annotate(hints)
    };
    table().map(describe).into()
}

pub(crate) fn find(name: &str) -> Option<Handler> {
    table().into_iter().find(|(tool, _)| tool.name == name).map(|(_, handler)| handler)
}

fn with_limits(job: Job, timeout_seconds: Option<u32>) -> Job {
    let limit = timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    set(job, limit, Job::wall_time).output_bytes(MAX_TEXT_BYTES as u64)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCode {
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
        let entry = self.sandbox.map(|name| state.find(&name)).transpose()?;
        let sandbox_image = entry.as_ref().map(|it| it.sandbox.image_name());
        let image =
            state.executor.image(sandbox_image.or(self.language.as_deref()).unwrap_or("python"))?;
        let mode = if image.runs_cells { Mode::Cell } else { Mode::Script };
        let job = Job::new(self.language.as_ref().unwrap_or(&image.name), self.code).mode(mode);
        let job = with_limits(job, self.timeout_seconds);
        let (packages, attach) =
            (self.packages.unwrap_or_default(), || Attach::new().result_as_text());
        let run = match entry {
            Some(entry) => {
                entry.sandbox.run_attached_async(job.packages(packages), attach()).await?
            }
            None => {
                state.prepare(&image.name, &packages).await?;
                let job = state.complete_job(job, packages);
                state.executor.run_attached_async(job, attach()).await?
            }
        };
        Ok(block_in_place(|| results::run(&run)))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StartSandbox {
    /// As for run_code. By default python.
    language: Option<String>,
    /// Third-party packages, such as "scipy" or "lodash@4". None can be added later.
    packages: Option<Vec<String>>,
    /// A sandbox to copy, with its language, packages, variables, files and processes.
    copy_of: Option<String>,
}

impl ToolCall for StartSandbox {
    const NAME: &str = "start_sandbox";
    const DESCRIPTION: &str = "Start a VM that keeps its variables and files from call to call, \
        and get its name. Copy one to try something without risking its state.";

    async fn execute(self, state: &State) -> Outcome {
        let entry = match self {
            Self { copy_of: None, language, packages } => {
                let image = language.as_deref().unwrap_or("python");
                state.start_sandbox(image, packages.unwrap_or_default()).await?
            }
            Self { copy_of: Some(name), language: None, packages: None } => {
                let original = state.find(&name)?;
                let sandbox = original.sandbox.fork_async().await?;
                Entry { sandbox, project: original.project.clone() }
            }
            _ => bail!("a copy has the original's language and packages; give neither"),
        };
        Ok(results::text(state.insert(entry)))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// A name from start_sandbox.
    sandbox: String,
    /// A command line for sh. Processes started with & keep running afterwards.
    command: String,
    /// At most 600. By default 30, or 600 on a host with software KVM.
    timeout_seconds: Option<u32>,
}

impl ToolCall for RunCommand {
    const NAME: &str = "run_command";
    const DESCRIPTION: &str = "Run a shell command in a sandbox's /workspace, such as a test \
        suite, ls or grep, and get its output and exit code.";

    async fn execute(self, state: &State) -> Outcome {
        let job = with_limits(Job::exec(["sh", "-c", &self.command]), self.timeout_seconds);
        let entry = state.find(&self.sandbox)?;
        Ok(results::run(&entry.sandbox.run_async(job).await?))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    /// A name from start_sandbox.
    sandbox: String,
    /// Absolute, or relative to /workspace.
    path: String,
    /// The whole content. Give this or base64.
    text: Option<String>,
    /// Content that is not text.
    base64: Option<String>,
}

impl ToolCall for WriteFile {
    const NAME: &str = "write_file";
    const DESCRIPTION: &str =
        "Create or replace a file in a sandbox. Missing directories are created.";

    async fn execute(self, state: &State) -> Outcome {
        let bytes = match (self.text, self.base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => unstable::decode_base64("base64", &encoded)?,
            _ => bail!("give either text or base64"),
        };
        state.find(&self.sandbox)?.sandbox.write_file_async(&self.path, &bytes[..]).await?;
        Ok(results::text(format!("Wrote {} bytes.", bytes.len())))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    /// A name from start_sandbox.
    sandbox: String,
    /// Absolute, or relative to /workspace.
    path: String,
}

impl ToolCall for ReadFile {
    const NAME: &str = "read_file";
    const DESCRIPTION: &str = "Read a text file of a sandbox, view a PNG, JPEG or GIF image, \
        or list a directory. Long text is truncated: use run_command with sed or grep for more.";
    const IS_READ_ONLY: bool = true;

    async fn execute(self, state: &State) -> Outcome {
        let (sandbox, mut bytes) = (&state.find(&self.sandbox)?.sandbox, Vec::new());
        match sandbox.read_file_async(&self.path).await {
            Ok(file) => file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes).await?,
            Err(error) => {
                return Ok(results::listing(&sandbox.list_async(&self.path).await.or(Err(error))?));
            }
        };
        Ok(results::file(&bytes))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Diff {
    /// A name from start_sandbox.
    sandbox: String,
}

impl ToolCall for Diff {
    const NAME: &str = "diff";
    const DESCRIPTION: &str = "List the files that were added, modified or deleted since a \
        sandbox started. For the user's project, this also gives a patch for git apply.";
    const IS_READ_ONLY: bool = true;

    async fn execute(self, state: &State) -> Outcome {
        let Entry { sandbox, project } = &*state.find(&self.sandbox)?;
        let changes = sandbox.diff_async().await?;
        let patch = project.as_ref().map(|it| block_in_place(|| it.patch(&changes)));
        Ok(results::changes(&changes, patch))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StopSandbox {
    /// A name from start_sandbox.
    sandbox: String,
}

impl ToolCall for StopSandbox {
    const NAME: &str = "stop_sandbox";
    const DESCRIPTION: &str = "Destroy a sandbox, with its variables and files.";

    async fn execute(self, state: &State) -> Outcome {
        state.find(&self.sandbox)?.sandbox.destroy();
        Ok(results::text("Stopped."))
    }
}
