//! Tools for a sandbox's files.

use anyhow::{bail, ensure};
use oncevm_executor::{Edit, unstable};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

use super::{Outcome, ToolCall};
use crate::mcp::results::{self, MAX_IMAGE_BYTES};
use crate::mcp::state::{Entry, State};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadFile {
    /// A name from start_sandbox.
    sandbox: String,
    /// Absolute, or relative to /workspace.
    path: String,
    /// The first line to read, counted from 1.
    first_line: Option<usize>,
    /// How many lines to read. By default as many as fit in 32 KiB.
    line_count: Option<usize>,
}

impl ToolCall for ReadFile {
    const NAME: &str = "read_file";
    const DESCRIPTION: &str = "Read a sandbox's text file or some of its lines, view a PNG, JPEG \
        or GIF image, or list a directory.";
    const IS_READ_ONLY: bool = true;

    async fn execute(self, state: &State) -> Outcome {
        let (sandbox, mut bytes) = (&state.find(&self.sandbox).await?.sandbox, Vec::new());
        let is_range = self.first_line.is_some() || self.line_count.is_some();
        if !is_range {
            match sandbox.read_file_async(&self.path).await {
                Ok(file) => file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes).await?,
                Err(error) => {
                    let entries = sandbox.list_async(&self.path).await.or(Err(error))?;
                    return Ok(results::listing(&entries));
                }
            };
            if let Some(whole) = results::small_text_or_image(&bytes) {
                return Ok(whole);
            }
        }
        let (first, count) = (self.first_line.unwrap_or(1), self.line_count.unwrap_or(usize::MAX));
        match sandbox.read_lines_async(&self.path, first, count).await {
            Ok(lines) => Ok(results::lines(&lines, first)),
            Err(_) if !is_range => Ok(results::file(&bytes)),
            Err(error) => Err(error.into()),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteFile {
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
        state.find(&self.sandbox).await?.sandbox.write_file_async(&self.path, &bytes[..]).await?;
        Ok(results::text(format!("Wrote {} bytes.", bytes.len())))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EditFile {
    /// A name from start_sandbox.
    sandbox: String,
    /// Absolute, or relative to /workspace.
    path: String,
    /// The exact text to replace, with its indentation. Include enough that it occurs only once.
    old: String,
    /// What to put in its place.
    new: String,
    /// Replace every occurrence.
    all: Option<bool>,
}

impl ToolCall for EditFile {
    const NAME: &str = "edit_file";
    const DESCRIPTION: &str = "Replace part of a sandbox's text file. It changes nothing unless \
        the old text occurs exactly once. The file keeps its line ends, encoding and mode.";

    async fn execute(self, state: &State) -> Outcome {
        let edit = Edit::new(self.old, self.new).all(self.all == Some(true));
        let count =
            state.find(&self.sandbox).await?.sandbox.edit_file_async(&self.path, edit).await?;
        Ok(results::text(format!("Made {count} replacement{}.", if count == 1 { "" } else { "s" })))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Diff {
    /// A name from start_sandbox.
    sandbox: String,
    /// A directory in /workspace, such as a clone. You get only its patch, with paths from there.
    path: Option<String>,
    /// List every change in the whole VM, ignored files included, and give no patch.
    everywhere: Option<bool>,
    /// Report nothing, and compare with the current files from now on. Do this after a git clone.
    reset: Option<bool>,
}

impl ToolCall for Diff {
    const NAME: &str = "diff";
    const DESCRIPTION: &str = "List the files in /workspace that were added, modified or deleted \
        since a sandbox started, committed or not, and give a patch for git apply. It leaves out \
        .git, and caches and ignored files unless a file was moved there.";

    async fn execute(self, state: &State) -> Outcome {
        let Entry { sandbox, project } = &*state.find(&self.sandbox).await?;
        let [everywhere, reset] = [self.everywhere, self.reset].map(|it| it == Some(true));
        let chosen = [everywhere, reset, self.path.is_some()].iter().filter(|it| **it).count();
        ensure!(chosen <= 1, "give only one of path, everywhere and reset");
        if reset {
            sandbox.reset_diff_async().await?;
            state.forget_project(&self.sandbox);
            return Ok(results::text("The current files are the baseline."));
        } else if everywhere {
            return Ok(results::changes(&sandbox.diff_async().await?, None));
        } else if let Some(path) = self.path {
            return Ok(results::patch(sandbox.patch_async(path).await?));
        }
        let (sandbox, project, prefix) = (sandbox.clone(), project.clone(), state.prefix.clone());
        let describe = move || {
            let (changes, patch) = sandbox.workspace_changes_and_patch(&prefix)?;
            // The project knows how Git converts its files.
            let patch = project.map_or(Ok(patch), |project| project.patch(&changes));
            Ok(results::changes(&changes, Some(patch)))
        };
        spawn_blocking(describe).await?
    }
}
