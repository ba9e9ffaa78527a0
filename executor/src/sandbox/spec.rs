//! The settings of a new sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use oncevm_image::SavedKind;
use serde::Deserialize;

use crate::job::{FileJson, bounded, check_time, milliseconds, parse};
use crate::saved::{Lifecycle, OnTimeout};
use crate::{Ceilings, Error, Job, Machine, Project};

const DEFAULT_LIFETIME_MS: u64 = 600_000;
const DEFAULT_IDLE: Duration = Duration::from_secs(300);

/// A request for a [`crate::Sandbox`]. It is checked when the sandbox is started.
#[derive(Clone, Debug)]
#[must_use]
pub struct SandboxSpec {
    /// Only the fields that the methods below set are used.
    pub(super) job: Job,
    lifetime_ms: Option<u64>,
    idle_ms: Option<u64>,
    pub(super) saved: Option<SavedSource>,
    /// Whether even an empty list of grants replaces a snapshot's.
    pub(super) names_grants: bool,
    pub(super) reboots: bool,
    pub(super) lifecycle: Lifecycle,
    /// Whether its labels replace a snapshot's.
    pub(super) replaces_labels: bool,
}

/// The paused sandbox or the snapshot to start from.
#[derive(Clone, Debug)]
pub(super) struct SavedSource {
    pub(super) kind: SavedKind,
    pub(super) name: String,
}

/// A field that is `null` counts as absent.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct SandboxRequest {
    /// A language or its alias. Give this or `image`.
    language: Option<String>,
    /// An image's name or digest, or `docker://REFERENCE` where the operator allows it.
    image: Option<String>,
    /// The name of a snapshot to start from, in place of `language` or `image`.
    snapshot: Option<String>,
    /// Whether to take only the snapshot's files, and none of its processes.
    reboot: Option<bool>,
    machine: Option<Machine>,
    /// Files for the workspace, which are the baseline of its diff.
    #[serde(default, deserialize_with = "bounded")]
    files: Option<Vec<FileJson>>,
    /// Dependencies, in the language's own notation.
    #[serde(default, deserialize_with = "bounded")]
    packages: Option<Vec<String>>,
    /// The text of a requirements or lock file.
    requirements: Option<String>,
    /// Whether to provide the packages that a lock, requirements or project file in `files` lists.
    install: Option<bool>,
    /// Names of capabilities that the operator has configured for this tenant.
    #[serde(default, deserialize_with = "bounded")]
    grants: Option<Vec<String>>,
    /// Environment variables for every program.
    #[serde(default, deserialize_with = "bounded")]
    env: Option<BTreeMap<String, String>>,
    /// Who owns the workspace, and by default runs programs and accesses files: `USER` or
    /// `USER:GROUP`, each a name or a number. By default the image's user.
    user: Option<String>,
    /// Where programs start by default: absolute, or relative to `/workspace`.
    cwd: Option<String>,
    /// Copied to the audit records and traces of the sandbox and its runs.
    #[serde(default, deserialize_with = "bounded")]
    labels: Option<BTreeMap<String, String>>,
    /// Its maximum lifetime, by default 600,000.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    lifetime_ms: Option<u64>,
    /// How long it lasts without a request, by default 300,000.
    #[cfg_attr(feature = "schema", schemars(range(min = 1)))]
    idle_ms: Option<u64>,
    /// What the service does when either time is up.
    on_timeout: Option<OnTimeout>,
    /// Whether a request that needs it running resumes it from a pause.
    auto_resume: Option<bool>,
}

impl SandboxSpec {
    /// `image` is a language, or an image's name or digest.
    pub fn new(image: impl Into<String>) -> Self {
        Self::of(Job::default().image(image), None)
    }

    /// Brings back a [paused](crate::Sandbox::pause) sandbox of the tenant, under its id. Its
    /// lifetime starts again.
    pub fn resume(id: impl Into<String>) -> Self {
        Self::of(Job::default(), Some(SavedSource { kind: SavedKind::Sandbox, name: id.into() }))
    }

    /// Starts a new sandbox from a [named snapshot](crate::Sandbox::save_snapshot) of the tenant.
    /// Variables, labels and files are added to the snapshot's, and grants replace its grants.
    pub fn snapshot(name: impl Into<String>) -> Self {
        Self::of(Job::default(), Some(SavedSource { kind: SavedKind::Snapshot, name: name.into() }))
    }

    /// Boots a paused sandbox or a snapshot from its files, without its processes.
    pub fn reboot(self) -> Self {
        Self { reboots: true, ..self }
    }

    fn of(job: Job, saved: Option<SavedSource>) -> Self {
        Self {
            job,
            lifetime_ms: None,
            idle_ms: None,
            saved,
            names_grants: false,
            reboots: false,
            lifecycle: Lifecycle::default(),
            replaces_labels: false,
        }
    }

    /// Reads a request as `docs/sandboxes.md` describes it.
    pub fn from_json(text: &[u8]) -> Result<Self, Error> {
        let request: SandboxRequest = parse(text)?;
        let names_grants = request.grants.is_some();
        let job = Job {
            language: request.language,
            image: request.image,
            machine: request.machine.unwrap_or_default(),
            files: FileJson::uploads(request.files)?,
            packages: request.packages.unwrap_or_default(),
            requirements: request.requirements,
            install: request.install.unwrap_or_default(),
            grants: request.grants.unwrap_or_default(),
            env: request.env.unwrap_or_default(),
            user: request.user,
            cwd: request.cwd,
            labels: request.labels.unwrap_or_default(),
            ..Job::default()
        };
        Ok(Self {
            job,
            lifetime_ms: request.lifetime_ms,
            idle_ms: request.idle_ms,
            saved: request.snapshot.map(|name| SavedSource { kind: SavedKind::Snapshot, name }),
            names_grants,
            reboots: request.reboot.unwrap_or_default(),
            lifecycle: Lifecycle {
                on_timeout: request.on_timeout.unwrap_or_default(),
                auto_resume: request.auto_resume.unwrap_or_default(),
            },
            replaces_labels: false,
        })
    }

    /// Like [`Job::machine`].
    pub fn machine(self, machine: Machine) -> Self {
        Self { job: self.job.machine(machine), ..self }
    }

    /// Like [`Job::file`]. The files that a sandbox starts with are the baseline of its diff.
    pub fn file(self, path: impl Into<PathBuf>, content: impl AsRef<[u8]>) -> Self {
        Self { job: self.job.file(path, content), ..self }
    }

    /// Like [`Job::project`].
    pub fn project(self, project: &Project) -> Self {
        Self { job: self.job.project(project), ..self }
    }

    /// Like [`Job::packages`].
    pub fn packages(self, packages: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { job: self.job.packages(packages), ..self }
    }

    /// Like [`Job::requirements`].
    pub fn requirements(self, text: impl Into<String>) -> Self {
        Self { job: self.job.requirements(text), ..self }
    }

    /// Like [`Job::requirements_file`].
    pub fn requirements_file(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Self { job: self.job.requirements_file(path)?, ..self })
    }

    /// Like [`Job::install`].
    pub fn install(self) -> Self {
        Self { job: self.job.install(), ..self }
    }

    /// Like [`Job::grants`], for all its programs. Each copy has them too, with its own limits.
    pub fn grants(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { job: self.job.grants(names), names_grants: true, ..self }
    }

    /// Sets an environment variable for every program.
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { job: self.job.env(name, value), ..self }
    }

    /// Like [`Job::user`], for every program that names no other. This user also owns the workspace,
    /// and accesses files.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { job: self.job.user(user), ..self }
    }

    /// Like [`Job::cwd`], for every program that names no other. It must exist once the sandbox has
    /// its files.
    pub fn cwd(self, directory: impl Into<String>) -> Self {
        Self { job: self.job.cwd(directory), ..self }
    }

    /// Attaches a label to the sandbox and to its jobs.
    pub fn label(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { job: self.job.label(name, value), ..self }
    }

    /// Sets the tenant of the sandbox, and so of its jobs and its copies.
    pub fn tenant(self, name: impl Into<String>) -> Self {
        Self { job: self.job.tenant(name), ..self }
    }

    /// Sets its maximum lifetime, by default ten minutes.
    pub fn lifetime(self, limit: Duration) -> Self {
        Self { lifetime_ms: Some(milliseconds(limit)), ..self }
    }

    /// Sets how long it lasts while none of its methods is called, by default five minutes.
    pub fn idle_timeout(self, limit: Duration) -> Self {
        Self { idle_ms: Some(milliseconds(limit)), ..self }
    }

    #[doc(hidden)]
    pub fn lifecycle(self, lifecycle: Lifecycle) -> Self {
        Self { lifecycle, ..self }
    }

    /// Leaves out the labels of the snapshot that it starts from.
    #[doc(hidden)]
    pub fn only_own_labels(self) -> Self {
        Self { replaces_labels: true, ..self }
    }

    /// The lifetime and the idle timeout.
    pub(super) fn times(&self, ceilings: &Ceilings) -> Result<(Duration, Duration), Error> {
        let default = Duration::from_millis(DEFAULT_LIFETIME_MS.min(ceilings.lifetime_ms));
        let (lifetime, idle) = self.given_times(ceilings)?;
        Ok((lifetime.unwrap_or(default), idle.unwrap_or(DEFAULT_IDLE)))
    }

    pub(super) fn given_times(
        &self,
        ceilings: &Ceilings,
    ) -> Result<(Option<Duration>, Option<Duration>), Error> {
        Ok((
            check_time("lifetime_ms", self.lifetime_ms, ceilings.lifetime_ms)?,
            check_time("idle_ms", self.idle_ms, ceilings.lifetime_ms)?,
        ))
    }

    /// The name of the snapshot that it starts from, if it does.
    #[doc(hidden)]
    pub fn snapshot_name(&self) -> Option<&str> {
        self.saved.as_ref().filter(|it| it.kind == SavedKind::Snapshot).map(|it| &*it.name)
    }
}
