//! The executor and the sandboxes of one client.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use oncevm_executor::{Cancel, Error, Executor, Job, Project, Sandbox, SandboxSpec};

use super::Settings;
use crate::{Failure, set};

/// Within the minute after which many clients give up.
const BUILD_PATIENCE: Duration = Duration::from_secs(40);

pub(crate) struct Workshop {
    pub(crate) executor: Executor,
    settings: Settings,
    /// By a name that is short, since a model must repeat it. With the last number given out.
    sandboxes: Mutex<(BTreeMap<String, Arc<Kept>>, u64)>,
}

pub(crate) struct Kept {
    pub(crate) sandbox: Sandbox,
    /// The folder as it was when it was copied in.
    pub(crate) project: Option<Arc<Project>>,
}

impl Workshop {
    pub(crate) fn new(executor: Executor, settings: Settings) -> Result<Self, Error> {
        settings.dir.as_ref().map(Project::open).transpose()?;
        Ok(Self { executor, settings, sandboxes: Mutex::default() })
    }

    pub(crate) fn has_grants(&self) -> bool {
        !self.settings.grants.is_empty()
    }

    pub(crate) fn instructions(&self) -> String {
        let Settings { dir, allow_packages, lifetime, .. } = &self.settings;
        let images = self.executor.images().unwrap_or_default();
        let images = images.iter().map(|it| format!("- {}: {}\n", it.name, it.description));
        let network = match self.has_grants() {
            true => "They reach only what the user has granted, through the proxy in HTTP_PROXY.",
            false => "They have no network.",
        };
        let packages = match allow_packages {
            true => "Name third-party packages in `packages`; do not install them yourself.",
            false => "Third-party packages are turned off.",
        };
        let project = match dir {
            Some(_) => "Each sandbox starts with a copy of the user's project there.",
            None => "It starts empty.",
        };
        format!(
            "Code runs in disposable Linux VMs, and cannot touch the user's machine. {network} \
             {packages} The working directory is /workspace. {project} A sandbox lasts {}.\n\
             Languages and images:\n{}",
            humantime::format_duration(*lifetime),
            images.collect::<String>(),
        )
    }

    /// Adds what every fresh VM gets.
    pub(crate) fn equip(&self, job: Job, packages: Vec<String>) -> Result<Job, Failure> {
        Ok(job.packages(self.allowed(packages)?).grants(&self.settings.grants))
    }

    pub(crate) fn start(
        &self,
        image: &str,
        packages: Vec<String>,
        cancel: &Cancel,
    ) -> Result<Kept, Failure> {
        let Settings { dir, lifetime, grants, .. } = &self.settings;
        let project = dir.as_ref().map(Project::open).transpose()?.map(Arc::new);
        let packages = self.allowed(packages)?;
        let start = || {
            let spec = SandboxSpec::new(image).lifetime(*lifetime).idle_timeout(*lifetime);
            let spec = spec.packages(&packages).grants(grants);
            self.executor.sandbox(set(spec, project.as_deref(), SandboxSpec::project))
        };
        Ok(Kept { sandbox: once_built(cancel, start)?, project })
    }

    /// Returns its name.
    pub(crate) fn keep(&self, kept: Kept) -> String {
        let (all, count) = &mut *self.lock();
        all.retain(|_, it| it.sandbox.ending().is_none());
        *count += 1;
        let name = format!("{}-{count}", kept.sandbox.image_name());
        all.insert(name.clone(), kept.into());
        name
    }

    pub(crate) fn find(&self, name: &str) -> Result<Arc<Kept>, Failure> {
        let (all, _) = &*self.lock();
        all.get(&name.trim().to_lowercase()).cloned().ok_or_else(|| {
            let running = all.iter().filter(|(_, it)| it.sandbox.ending().is_none());
            let names: Vec<_> = running.map(|(name, _)| name).collect();
            format!("there is no sandbox {name:?}; these are running: {names:?}").into()
        })
    }

    pub(crate) fn close(&self) {
        std::mem::take(&mut self.lock().0).values().for_each(|it| it.sandbox.destroy());
    }

    fn allowed(&self, packages: Vec<String>) -> Result<Vec<String>, &'static str> {
        match packages.is_empty() || self.settings.allow_packages {
            true => Ok(packages),
            false => Err("packages are off; the user can start oncevm mcp with --allow-packages"),
        }
    }

    fn lock(&self) -> MutexGuard<'_, (BTreeMap<String, Arc<Kept>>, u64)> {
        self.sandboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Waits a while for an image that is being built.
pub(crate) fn once_built<T>(
    cancel: &Cancel,
    attempt: impl Fn() -> Result<T, Error>,
) -> Result<T, Failure> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error @ Error::ImageNotReady { .. }) => {
                if cancel.is_cancelled() || started.elapsed() > BUILD_PATIENCE {
                    let advice = "which takes some minutes, once. Nothing ran; call again";
                    return Err(format!("{error}, {advice}").into());
                }
                std::thread::sleep(Duration::from_millis(250));
            }
            outcome => return Ok(outcome?),
        }
    }
}
