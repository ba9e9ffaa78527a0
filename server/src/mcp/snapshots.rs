//! The model's named snapshots. A prefix keeps them apart from the user's own, and from those that
//! were made for another project.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use oncevm_executor::{Executor, Sandbox, SandboxSpec};
use tokio::sync::Mutex;
use tokio::task::block_in_place;

const MAX_COUNT: usize = 16;
const MAX_NAME_CHARS: usize = 40;

pub(super) struct Snapshots {
    executor: Executor,
    prefix: String,
    /// Held from counting them until one more is saved.
    saving: Mutex<()>,
}

impl Snapshots {
    pub(super) fn new(executor: Executor, project: Option<&Path>) -> Self {
        let project = project.map(|it| it.canonicalize().unwrap_or(it.into())).unwrap_or_default();
        let hash = blake3::hash(project.as_os_str().as_bytes()).to_hex();
        Self { executor, prefix: format!("mcp-{hash:.12}-"), saving: Mutex::default() }
    }

    pub(super) fn names(&self) -> Result<Vec<String>> {
        let all = self.executor.snapshots("")?;
        Ok(all.iter().filter_map(|it| Some(it.name.strip_prefix(&self.prefix)?.into())).collect())
    }

    pub(super) async fn save(
        &self,
        sandbox: &Arc<Sandbox>,
        name: &str,
        replaces: bool,
    ) -> Result<()> {
        let _saving = self.saving.lock().await;
        let (name, names) = (name.trim().to_lowercase(), block_in_place(|| self.names())?);
        let has_length = (1..=MAX_NAME_CHARS).contains(&name.len());
        ensure!(has_length, "name: it must have 1 to {MAX_NAME_CHARS} characters");
        if names.contains(&name) {
            ensure!(replaces, "there is a snapshot {name:?}; give replace, or another name");
        } else {
            ensure!(names.len() < MAX_COUNT, "there are {MAX_COUNT}; replace one of {names:?}");
        }
        sandbox.replace_snapshot_async(&format!("{}{name}", self.prefix)).await?;
        Ok(())
    }

    pub(super) fn spec(&self, name: &str) -> Result<SandboxSpec> {
        let (name, names) = (name.trim().to_lowercase(), block_in_place(|| self.names())?);
        ensure!(names.contains(&name), "there is no snapshot {name:?}; these are saved: {names:?}");
        Ok(SandboxSpec::snapshot(format!("{}{name}", self.prefix)))
    }
}
