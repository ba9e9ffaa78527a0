//! Tools that start, equip and stop sandboxes.

use anyhow::ensure;
use oncevm_executor::{Machine, PackageManager, SandboxSpec};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use super::{Outcome, ToolCall};
use crate::mcp::results;
use crate::mcp::state::{Entry, State};
use crate::util::set;

#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StartSandbox {
    /// A language as for run_code, or an image. By default dev, which has git, GCC, Python, Node,
    /// apt and sudo, and runs Python as its language.
    language: Option<String>,
    /// Third-party packages of that language, such as "scipy" or "lodash@4".
    packages: Option<Vec<String>>,
    /// Who runs its commands, such as root. By default an ordinary user.
    user: Option<String>,
    /// Where its commands start. By default /workspace.
    cwd: Option<String>,
    /// Its memory, if not the image's. The first use of another size takes longer.
    memory_mib: Option<u32>,
    /// Its processors, if not the image's.
    vcpus: Option<u32>,
    /// Its disk, if not the image's.
    disk_mib: Option<u32>,
    /// A sandbox to copy, with its settings, variables, files and processes. Give nothing else.
    copy_of: Option<String>,
    /// A name from save_snapshot to start from. Give nothing else.
    snapshot: Option<String>,
}

impl ToolCall for StartSandbox {
    const NAME: &str = "start_sandbox";
    const DESCRIPTION: &str = "Start a VM that keeps its variables and files from call to call, \
        and get its name. Copy one to try something without risking its state.";

    async fn execute(mut self, state: &State) -> Outcome {
        if let Some(name) = self.copy_of.take() {
            ensure!(
                self == Self::default(),
                "a copy has the original's settings; give only copy_of"
            );
            let original = state.find(&name).await?;
            let sandbox = original.sandbox.fork_async().await?;
            return Ok(results::text(
                state.insert(Entry { sandbox, project: original.project.clone() }),
            ));
        }
        if let Some(name) = self.snapshot.take() {
            ensure!(self == Self::default(), "a snapshot has its own settings; give only its name");
            let entry = state.start_sandbox(state.snapshots.spec(&name)?, None).await?;
            let has_lost_processes = entry.sandbox.has_lost_processes();
            let mut result = results::text(state.insert(entry));
            if has_lost_processes {
                let note = "It has the snapshot's files, but not its variables or jobs.";
                result.content.extend(results::text(note).content);
            }
            return Ok(result);
        }
        let (image, packages) =
            (self.language.as_deref().unwrap_or("dev"), self.packages.unwrap_or_default());
        let machine = set(state.settings.machine, self.memory_mib, Machine::memory_mib);
        let machine =
            set(set(machine, self.vcpus, Machine::vcpus), self.disk_mib, Machine::disk_mib);
        state.prepare(image, &packages, machine).await?;
        let spec = SandboxSpec::new(image).packages(packages).machine(machine);
        let spec = set(set(spec, self.user, SandboxSpec::user), self.cwd, SandboxSpec::cwd);
        Ok(results::text(state.insert(state.start_sandbox(spec, state.project()?).await?)))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct InstallPackages {
    /// A name from start_sandbox.
    sandbox: String,
    /// Such as "scipy", "flask>=3" or "lodash@4".
    packages: Vec<String>,
    /// By default that of the sandbox's language, which in dev is pip.
    manager: Option<PackageManager>,
}

impl ToolCall for InstallPackages {
    const NAME: &str = "install_packages";
    const DESCRIPTION: &str = "Add Python or npm packages to a running sandbox, even one without a \
        network. It changes none of the project's files, such as package.json.";

    async fn execute(self, state: &State) -> Outcome {
        if state.settings.grants.is_empty() {
            state.check_packages(&self.packages)?;
        }
        let sandbox = &state.find(&self.sandbox).await?.sandbox;
        Ok(results::text(sandbox.install_async(self.manager, self.packages).await?))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SaveSnapshot {
    /// A name from start_sandbox.
    sandbox: String,
    /// Up to 40 letters, digits, dots, dashes and underscores.
    name: String,
    /// Replace the snapshot that has this name.
    replace: Option<bool>,
}

impl ToolCall for SaveSnapshot {
    const NAME: &str = "save_snapshot";
    const DESCRIPTION: &str = "Save a sandbox's files, variables and jobs under a name, such as \
        after installing dependencies. It runs on. start_sandbox starts from the snapshot any \
        number of times, also in later conversations.";

    async fn execute(self, state: &State) -> Outcome {
        let sandbox = &state.find(&self.sandbox).await?.sandbox;
        state.snapshots.save(sandbox, &self.name, self.replace == Some(true)).await?;
        Ok(results::text("Saved."))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StopSandbox {
    /// A name from start_sandbox.
    sandbox: String,
    /// Only pause it. It then holds no memory and does not expire, and its next use resumes it.
    pause: Option<bool>,
}

impl ToolCall for StopSandbox {
    const NAME: &str = "stop_sandbox";
    const DESCRIPTION: &str = "Destroy a sandbox with its variables and files, or pause it.";

    async fn execute(self, state: &State) -> Outcome {
        if self.pause != Some(true) {
            block_in_place(|| state.destroy(&self.sandbox))?;
            return Ok(results::text("Stopped."));
        }
        let sandbox = &state.peek(&self.sandbox)?.sandbox;
        if !sandbox.is_paused() {
            sandbox.pause_async().await?;
        }
        Ok(results::text("Paused."))
    }
}
