//! The executor and the sandboxes of one client.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use oncevm_executor::{Error, Executor, ImageInfo, Job, Machine, Project, Sandbox, SandboxSpec};
use tokio::task::{JoinHandle, block_in_place};
use tokio::time::timeout;

use super::snapshots::Snapshots;
use crate::step::{LatestStep, Step};
use crate::util::{lock, set};

/// Many clients time out after a minute, even if they hear of progress.
const BUILD_TIMEOUT: Duration = Duration::from_secs(40);

/// What the user allows the model.
pub struct Settings {
    /// The project to copy into each sandbox.
    pub dir: Option<PathBuf>,
    /// Whether the project's history comes along.
    pub history: bool,
    /// The size of each VM, unless the model asks for another.
    pub machine: Machine,
    /// Whether the model may ask for packages.
    pub allow_packages: bool,
    /// How long a sandbox lasts after the last call to it.
    pub lifetime: Duration,
    /// The grants that every VM gets. The executor must define them.
    pub grants: Vec<String>,
}

impl Settings {
    fn project(&self) -> Result<Option<Project>, Error> {
        let project = self.dir.as_ref().map(Project::open).transpose()?;
        if self.history { project.map(Project::with_history).transpose() } else { Ok(project) }
    }
}

type BuildKey = (String, Vec<String>, Machine);
type Build = JoinHandle<Result<ImageInfo, Error>>;

pub(super) struct State {
    pub(super) executor: Executor,
    /// Empty while nothing is being built.
    pub(super) latest_step: LatestStep,
    /// The builds that outlasted their calls, by image, packages and size. The next call gets the
    /// outcome.
    builds: Mutex<HashMap<BuildKey, Build>>,
    pub(super) settings: Settings,
    /// The project's place in its repository, where a patch's paths start.
    pub(super) prefix: PathBuf,
    pub(super) snapshots: Snapshots,
    sandboxes: Mutex<Sandboxes>,
    /// Held while a sandbox is resumed, since calls to it may come together.
    resuming: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Sandboxes {
    /// Names are short, since the model must repeat them.
    by_name: BTreeMap<String, Arc<Entry>>,
    last_number: u64,
}

pub(super) struct Entry {
    pub(super) sandbox: Arc<Sandbox>,
    /// The project as it was when it was copied in.
    pub(super) project: Option<Arc<Project>>,
}

impl State {
    pub(super) fn new(executor: Executor, settings: Settings) -> Result<Self, Error> {
        // Fail now, not at the first call.
        let project = settings.project()?;
        Ok(Self {
            prefix: project.map(|it| it.prefix().into()).unwrap_or_default(),
            snapshots: Snapshots::new(executor.clone(), settings.dir.as_deref()),
            resuming: tokio::sync::Mutex::default(),
            executor,
            latest_step: LatestStep::default(),
            builds: Mutex::default(),
            settings,
            sandboxes: Mutex::default(),
        })
    }

    pub(super) fn has_grants(&self) -> bool {
        !self.settings.grants.is_empty()
    }

    pub(super) fn instructions(&self) -> String {
        let Settings { dir, allow_packages, lifetime, .. } = &self.settings;
        let images = self.executor.images().unwrap_or_default();
        let images = images.iter().map(|it| format!("- {}: {}\n", it.name, it.description));
        let network = match self.has_grants() {
            true => "They reach only the hosts that the user has granted, by TCP.",
            false => "They have no network.",
        };
        let packages = match allow_packages {
            true => "Get third-party packages with `packages` or install_packages.",
            false if self.has_grants() => "A sandbox can install packages from a granted registry.",
            false => "Third-party packages are turned off.",
        };
        let project = match dir {
            Some(_) => "Each sandbox starts with a copy of the user's project there.",
            None => "It starts empty.",
        };
        let saved = self.snapshots.names().unwrap_or_default().join(", ");
        let saved = if saved.is_empty() { saved } else { format!("Saved snapshots: {saved}\n") };
        format!(
            "Code runs in disposable Linux VMs, and cannot touch the user's machine. {network} \
             {packages} The working directory is /workspace. {project} A sandbox lasts {} after \
             its last use.\n{saved}Languages and images:\n{}",
            humantime::format_duration(*lifetime),
            images.collect::<String>(),
        )
    }

    pub(super) fn check_packages(&self, packages: &[String]) -> Result<()> {
        ensure!(
            packages.is_empty() || self.settings.allow_packages,
            "packages are off; the user can start oncevm mcp with --allow-packages"
        );
        Ok(())
    }

    /// Waits for an image and its packages to be built, or fails before the client would give up.
    pub(super) async fn prepare(
        &self,
        image: &str,
        packages: &[String],
        machine: Machine,
    ) -> Result<()> {
        self.check_packages(packages)?;
        let key = (image.to_owned(), packages.to_vec(), machine);
        let mut build = lock(&self.builds).remove(&key).unwrap_or_else(|| {
            let (executor, steps) = (self.executor.clone(), self.latest_step.clone());
            let job = Job::new(image, "").packages(packages).machine(machine);
            tokio::spawn(async move { executor.prepare_for_async(job, steps).await })
        });
        let Ok(outcome) = timeout(BUILD_TIMEOUT, &mut build).await else {
            lock(&self.builds).insert(key, build);
            let step = self.latest_step.0.borrow().step.clone();
            bail!(
                "what this call needs is being built ({step}), which takes a few minutes the first \
                 time. Nothing ran; call again"
            );
        };
        self.latest_step.0.send_replace(Step::default());
        Ok(outcome?.map(drop)?)
    }

    /// The user's project as it is now.
    pub(super) fn project(&self) -> Result<Option<Arc<Project>>> {
        Ok(block_in_place(|| self.settings.project())?.map(Arc::new))
    }

    /// Adds what the user gives every sandbox.
    pub(super) async fn start_sandbox(
        &self,
        spec: SandboxSpec,
        project: Option<Arc<Project>>,
    ) -> Result<Entry> {
        let Settings { lifetime, grants, .. } = &self.settings;
        let spec = spec.lifetime(*lifetime).idle_timeout(*lifetime).grants(grants);
        let spec = set(spec, project.as_deref(), SandboxSpec::project);
        Ok(Entry { sandbox: self.executor.sandbox_async(spec).await?, project })
    }

    /// Returns the sandbox's new name.
    pub(super) fn insert(&self, entry: Entry) -> String {
        let Sandboxes { by_name, last_number } = &mut *lock(&self.sandboxes);
        by_name.retain(|_, it| it.is_usable());
        *last_number += 1;
        let name = format!("{}-{last_number}", entry.sandbox.image_name());
        by_name.insert(name.clone(), entry.into());
        name
    }

    /// Resumes the sandbox if it is paused, and starts its lifetime again.
    pub(super) async fn find(&self, name: &str) -> Result<Arc<Entry>> {
        let entry = self.peek(name)?;
        if !entry.sandbox.is_paused() {
            entry.sandbox.extend(Some(self.settings.lifetime), None)?;
            return Ok(entry);
        }
        let _resuming = self.resuming.lock().await;
        let entry = self.peek(name)?;
        if !entry.sandbox.is_paused() {
            return Ok(entry);
        }
        let sandbox = self.executor.sandbox_async(SandboxSpec::resume(entry.sandbox.id())).await?;
        let resumed = Arc::new(Entry { sandbox, project: entry.project.clone() });
        lock(&self.sandboxes).by_name.insert(key(name), resumed.clone());
        Ok(resumed)
    }

    /// The sandbox as it is, which may be paused or ended.
    pub(super) fn peek(&self, name: &str) -> Result<Arc<Entry>> {
        let by_name = &lock(&self.sandboxes).by_name;
        by_name.get(&key(name)).cloned().with_context(|| {
            let usable = by_name.iter().filter(|(_, it)| it.is_usable());
            let names: Vec<_> = usable.map(|(name, _)| name).collect();
            format!("there is no sandbox {name:?}; there are {names:?}")
        })
    }

    pub(super) fn destroy(&self, name: &str) -> Result<()> {
        let sandbox = &self.peek(name)?.sandbox;
        if sandbox.is_paused() {
            lock(&self.sandboxes).by_name.remove(&key(name));
            return Ok(self.executor.remove_paused_sandbox("", sandbox.id())?);
        }
        sandbox.destroy();
        Ok(())
    }

    /// Call it once the sandbox's baseline is no longer the project.
    pub(super) fn forget_project(&self, name: &str) {
        if let Some(entry) = lock(&self.sandboxes).by_name.get_mut(&key(name)) {
            *entry = Entry { sandbox: entry.sandbox.clone(), project: None }.into();
        }
    }

    pub(super) fn close(&self) {
        let names = Vec::from_iter(lock(&self.sandboxes).by_name.keys().cloned());
        for name in names {
            let _ = self.destroy(&name);
        }
        lock(&self.sandboxes).by_name.clear();
    }
}

impl Entry {
    fn is_usable(&self) -> bool {
        self.sandbox.ending().is_none() || self.sandbox.is_paused()
    }
}

fn key(name: &str) -> String {
    name.trim().to_lowercase()
}
