//! The flags that `run` and `shell` share: a project and packages in, and changes out.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use oncevm_executor::{Builder, Ceilings, Changes, Executor, Job, Project};
use oncevm_server::describe_change;

use crate::exit_code::INTERNAL_ERROR;
use crate::output::notify;
use crate::progress::ProgressBars;
use crate::{machine, warnings, write_back};

#[derive(clap::Args)]
#[command(next_help_heading = "Files and packages")]
pub(crate) struct Flags {
    /// Copy this directory into /workspace, without .git and what Git ignores
    #[arg(long, value_name = "PROJECT")]
    dir: Option<PathBuf>,
    /// Also copy the repository's history, without its credentials and hooks
    #[arg(long, requires = "dir")]
    history: bool,
    /// Also copy ignored files, in both directions
    #[arg(long, requires = "dir")]
    no_ignore: bool,
    /// Provide the packages of the project's lock, requirements or project file
    #[arg(short, long, requires = "dir", conflicts_with = "requirements")]
    pub(crate) install: bool,
    /// Report what changed, anywhere in the guest
    #[arg(long)]
    diff: bool,
    /// Write what changed in the project as a patch for git apply, or - for standard output
    #[arg(long, value_name = "FILE", requires = "dir")]
    patch: Option<PathBuf>,
    /// Write what changed back to the project, unless the program was killed
    #[arg(long, requires = "dir")]
    apply: bool,
    #[command(flatten)]
    pub(crate) packages: PackageFlags,
}

#[derive(clap::Args)]
pub(crate) struct PackageFlags {
    /// Provide a package, in the language's own notation
    #[arg(
        id = "packages",
        short,
        long = "package",
        visible_alias = "packages",
        value_name = "SPEC"
    )]
    pub(crate) names: Vec<String>,
    /// Provide the packages of a requirements, project or lock file
    #[arg(short, long, value_name = "FILE")]
    requirements: Option<PathBuf>,
}

impl PackageFlags {
    pub(crate) fn requirements(&self) -> Option<&Path> {
        self.requirements
            .as_deref()
            .map(|path| if path == "-" { "/dev/stdin".as_ref() } else { path })
    }

    pub(crate) fn add_to(&self, job: Job) -> Result<Job> {
        let job = job.packages(&self.names);
        Ok(self.requirements().into_iter().try_fold(job, Job::requirements_file)?)
    }
}

impl Flags {
    pub(crate) fn wants_changes(&self) -> bool {
        self.diff || self.patch.is_some() || self.apply
    }

    pub(crate) fn patches_to_stdout(&self) -> bool {
        self.patch.as_ref().is_some_and(|path| path == "-")
    }

    pub(crate) fn executor(&self, mut ceilings: Ceilings) -> Builder {
        if self.dir.is_some() {
            raise_ceilings_for_project(&mut ceilings);
        }
        executor(ceilings)
    }

    pub(crate) fn project(&self) -> Result<Option<Project>> {
        // Fail now, not after the run.
        if let Some(path) = &self.patch
            && (path.is_dir() || !Path::new(".").join(path).parent().is_some_and(Path::is_dir))
        {
            bail!("cannot write a patch to {}", path.display());
        }
        let open = if self.no_ignore { Project::open_with_ignored } else { Project::open };
        let project = self.dir.as_ref().map(open).transpose()?;
        Ok(if self.history { project.map(Project::with_history).transpose()? } else { project })
    }

    /// Lists the changes on standard error, if `--diff` was given.
    pub(crate) fn print_changes(&self, changes: &Changes) {
        if !self.diff {
            return;
        }
        for change in &changes.list {
            notify(describe_change(change));
        }
        if changes.is_truncated {
            notify("the list of changes is truncated");
        }
    }

    /// Handles `--patch` and `--apply`. Returns `code`, but never 0 if `--apply` was skipped.
    pub(crate) fn write_back(
        &self,
        project: Option<&Project>,
        changes: &Changes,
        code: u8,
    ) -> Result<u8> {
        if let Some(project) = project.filter(|_| self.patch.is_some() || self.apply) {
            write_back::write_back(project, changes, self.patch.as_deref(), self.apply)?;
        }
        Ok(if code == 0 && self.apply && changes.is_interrupted { INTERNAL_ERROR } else { code })
    }
}

/// Packages and registries are allowed, since the user of the command is the operator.
pub(crate) fn executor(ceilings: Ceilings) -> Builder {
    let builder = Executor::builder().progress(ProgressBars::default()).on_warning(warnings::show);
    let builder = builder.allow_packages(true).allow_registry_images(["*"]);
    builder.ceilings(machine::allow_any_size(ceilings))
}

/// A project's changes can only be applied if they are complete.
pub(crate) fn raise_ceilings_for_project(ceilings: &mut Ceilings) {
    (ceilings.changes, ceilings.changes_bytes) = (1_000_000, 1 << 30);
}
