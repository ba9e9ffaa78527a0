//! The tools. A model reads the doc comments of their arguments.

use std::io::Read;
use std::time::Duration;

use oncevm_executor::{Attach, Cancel, Job, Mode, unstable};
use rmcp::model::{CallToolResult, Tool, ToolAnnotations};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::report::{self, MAX_PICTURE_BYTES, MAX_TEXT_BYTES};
use super::workshop::{Kept, Workshop, once_built};
use crate::{Failure, set};

type Outcome = Result<CallToolResult, Failure>;
type Function = fn(&Workshop, Value, &Cancel) -> Outcome;

trait Call: DeserializeOwned + JsonSchema + 'static {
    const NAME: &str;
    const DESCRIPTION: &str;
    const ONLY_READS: bool = false;

    fn carry_out(self, workshop: &Workshop, cancel: &Cancel) -> Outcome;
}

fn table() -> [(Tool, Function); 7] {
    fn entry<T: Call>() -> (Tool, Function) {
        let tool = Tool::new(T::NAME, T::DESCRIPTION, serde_json::Map::new());
        let hints = ToolAnnotations::new().read_only(T::ONLY_READS);
        (tool.with_input_schema::<T>().annotate(hints), |workshop, arguments, cancel| {
            unstable::parse::<T>(arguments.to_string().as_bytes())?.carry_out(workshop, cancel)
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

pub(crate) fn find(name: &str) -> Option<Function> {
    table().into_iter().find(|(tool, _)| tool.name == name).map(|(_, function)| function)
}

fn limited(job: Job, timeout_seconds: Option<u32>) -> Job {
    let limit = timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    set(job, limit, Job::wall_time).output_bytes(MAX_TEXT_BYTES as u64)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCode {
    /// The source.
    code: String,
    /// python (the default), python-data (with numpy, pandas and matplotlib), javascript, ruby, go
    /// or bash. A sandbox has its own.
    language: Option<String>,
    /// A name from start_sandbox. Without it, the code gets a fresh VM, and nothing is kept.
    sandbox: Option<String>,
    /// Third-party packages for a fresh VM, such as "scipy" or "lodash@4".
    packages: Option<Vec<String>>,
    /// At most 600. By default 30, or 600 on a host with software KVM.
    timeout_seconds: Option<u32>,
}

impl Call for RunCode {
    const NAME: &str = "run_code";
    const DESCRIPTION: &str = "Run code in an isolated VM, and get its output. Python, JavaScript \
        and Ruby run as in a notebook: the last expression is the result, matplotlib figures come \
        back as images, and calls in one sandbox share their variables, also after an error or a \
        timeout. Go and bash run as a script.";

    fn carry_out(self, workshop: &Workshop, cancel: &Cancel) -> Outcome {
        let kept = self.sandbox.map(|name| workshop.find(&name)).transpose()?;
        let own = kept.as_ref().map(|it| it.sandbox.image_name());
        let image =
            workshop.executor.image(own.or(self.language.as_deref()).unwrap_or("python"))?;
        let mode = if image.runs_cells { Mode::Cell } else { Mode::Script };
        let job = limited(
            Job::new(self.language.unwrap_or(image.name), self.code).mode(mode),
            self.timeout_seconds,
        );
        let (packages, attach) =
            (self.packages.unwrap_or_default(), || Attach::new().result_as_text().cancel(cancel));
        let run = match kept {
            Some(kept) => kept.sandbox.run_attached(job.packages(packages), attach())?,
            None => {
                let job = workshop.equip(job, packages)?;
                once_built(cancel, || workshop.executor.run_attached(job.clone(), attach()))?
            }
        };
        Ok(report::run(&run))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StartSandbox {
    /// As for run_code. By default python.
    language: Option<String>,
    /// Third-party packages, such as "scipy" or "lodash@4". None can be added later.
    packages: Option<Vec<String>>,
    /// In place of those: a sandbox to copy, with its variables, files and processes.
    copy_of: Option<String>,
}

impl Call for StartSandbox {
    const NAME: &str = "start_sandbox";
    const DESCRIPTION: &str = "Start a VM that keeps its variables and files from call to call, \
        and get its name. Copy one to try something without risking its state.";

    fn carry_out(self, workshop: &Workshop, cancel: &Cancel) -> Outcome {
        let kept = match self {
            Self { copy_of: None, language, packages } => {
                let image = language.as_deref().unwrap_or("python");
                workshop.start(image, packages.unwrap_or_default(), cancel)?
            }
            Self { copy_of: Some(name), language: None, packages: None } => {
                let original = workshop.find(&name)?;
                Kept { sandbox: original.sandbox.fork()?, project: original.project.clone() }
            }
            _ => return Err("a copy has the original's language and packages; give neither".into()),
        };
        // Nobody would learn its name.
        if cancel.is_cancelled() {
            return Err("it was cancelled".into());
        }
        Ok(report::text(workshop.keep(kept)))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// A name from start_sandbox.
    sandbox: String,
    /// A command line for sh. What it starts with & goes on afterwards.
    command: String,
    /// At most 600. By default 30, or 600 on a host with software KVM.
    timeout_seconds: Option<u32>,
}

impl Call for RunCommand {
    const NAME: &str = "run_command";
    const DESCRIPTION: &str = "Run a shell command in a sandbox's /workspace, such as a test \
        suite, ls or grep, and get its output and exit code.";

    fn carry_out(self, workshop: &Workshop, cancel: &Cancel) -> Outcome {
        let job = limited(Job::exec(["sh", "-c", &self.command]), self.timeout_seconds);
        let kept = workshop.find(&self.sandbox)?;
        Ok(report::run(&kept.sandbox.run_attached(job, Attach::new().cancel(cancel))?))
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

impl Call for WriteFile {
    const NAME: &str = "write_file";
    const DESCRIPTION: &str = "Create or replace a file in a sandbox. Its folders are made too.";

    fn carry_out(self, workshop: &Workshop, _: &Cancel) -> Outcome {
        let bytes = match (self.text, self.base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => unstable::decode_base64("base64", &encoded)?,
            _ => return Err("give either text or base64".into()),
        };
        workshop.find(&self.sandbox)?.sandbox.write_file(&self.path, &bytes[..])?;
        Ok(report::text(format!("Wrote {} bytes.", bytes.len())))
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

impl Call for ReadFile {
    const NAME: &str = "read_file";
    const DESCRIPTION: &str = "Read a text file of a sandbox, look at a PNG, JPEG or GIF picture, \
        or list a folder. Long text is cut: use run_command with sed or grep for the rest.";
    const ONLY_READS: bool = true;

    fn carry_out(self, workshop: &Workshop, _: &Cancel) -> Outcome {
        let (sandbox, mut bytes) = (&workshop.find(&self.sandbox)?.sandbox, Vec::new());
        match sandbox.read_file(&self.path) {
            Ok(file) => file.take(MAX_PICTURE_BYTES as u64 + 1).read_to_end(&mut bytes)?,
            Err(error) => return Ok(report::listing(&sandbox.list(&self.path).or(Err(error))?)),
        };
        Ok(report::file(&bytes))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Diff {
    /// A name from start_sandbox.
    sandbox: String,
}

impl Call for Diff {
    const NAME: &str = "diff";
    const DESCRIPTION: &str = "List the files that were added, modified or deleted since a \
        sandbox started. For the user's project, this also gives a patch for git apply.";
    const ONLY_READS: bool = true;

    fn carry_out(self, workshop: &Workshop, _: &Cancel) -> Outcome {
        let Kept { sandbox, project } = &*workshop.find(&self.sandbox)?;
        let changes = sandbox.diff()?;
        Ok(report::changes(&changes, project.as_ref().map(|it| it.patch(&changes))))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct StopSandbox {
    /// A name from start_sandbox.
    sandbox: String,
}

impl Call for StopSandbox {
    const NAME: &str = "stop_sandbox";
    const DESCRIPTION: &str = "Destroy a sandbox, with its variables and files.";

    fn carry_out(self, workshop: &Workshop, _: &Cancel) -> Outcome {
        workshop.find(&self.sandbox)?.sandbox.destroy();
        Ok(report::text("Stopped."))
    }
}
