//! The flags that `run` and `shell` share: a project and packages in, and changes out.

use std::path::{Path, PathBuf};

use oncevm_executor::unstable::as_utf8;
use oncevm_executor::{Builder, Ceilings, Changes, Executor, Project};
use oncevm_server::describe_change;

use crate::progress::Bars;
use crate::write_back;
use crate::{Failure, OUR_FAILURE, read_file, tell, warnings};

const MAX_REQUIREMENTS_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Files and packages")]
pub(crate) struct Flags {
    /// Copy this folder into /workspace, without .git and what Git ignores
    #[arg(long, value_name = "PROJECT")]
    dir: Option<PathBuf>,
    /// Copy ignored files too, in and back
    #[arg(long, requires = "dir")]
    no_ignore: bool,
    /// Report what changed, anywhere in the guest
    #[arg(long)]
    diff: bool,
    /// Write what changed in the project as a patch for git apply, or - for standard output
    #[arg(long, value_name = "FILE", requires = "dir")]
    patch: Option<PathBuf>,
    /// Write what changed back to the project, unless the program was killed
    #[arg(long, requires = "dir")]
    apply: bool,
    /// Provide a package, in the language's own notation
    #[arg(short, long = "package", visible_alias = "packages", value_name = "SPEC")]
    pub(crate) packages: Vec<String>,
    /// Provide the packages of a requirements or lock file
    #[arg(short, long, value_name = "FILE")]
    requirements: Option<PathBuf>,
}

impl Flags {
    pub(crate) fn wants_changes(&self) -> bool {
        self.diff || self.patch.is_some() || self.apply
    }

    pub(crate) fn patches_to_stdout(&self) -> bool {
        self.patch.as_ref().is_some_and(|path| path == "-")
    }

    /// Whoever types the command is the operator.
    pub(crate) fn executor(&self, mut ceilings: Ceilings) -> Builder {
        if self.dir.is_some() {
            make_room_for_a_project(&mut ceilings);
        }
        let builder = Executor::builder().progress(Bars::default()).on_warning(warnings::show);
        builder.allow_packages(true).ceilings(ceilings)
    }

    pub(crate) fn project(&self) -> Result<Option<Project>, Failure> {
        // Rather now than after the work.
        if let Some(path) = &self.patch
            && (path.is_dir() || !Path::new(".").join(path).parent().is_some_and(Path::is_dir))
        {
            return Err(format!("cannot write a patch to {}", path.display()).into());
        }
        let open = if self.no_ignore { Project::open_with_ignored } else { Project::open };
        Ok(self.dir.as_ref().map(open).transpose()?)
    }

    pub(crate) fn requirements(&self) -> Result<Option<String>, Failure> {
        let Some(path) = &self.requirements else { return Ok(None) };
        let bytes = read_file(path, MAX_REQUIREMENTS_BYTES)?;
        let text = as_utf8(&bytes).map_err(|problem| format!("{}: {problem}", path.display()))?;
        // Only a comment can have other characters.
        Ok(Some(String::from_utf8_lossy(&text).into()))
    }

    /// Lists the changes on standard error, if that was asked for.
    pub(crate) fn list(&self, changes: &Changes) {
        changes.list.iter().filter(|_| self.diff).map(describe_change).for_each(tell);
        if self.diff && changes.is_truncated {
            tell("the changes are cut short");
        }
    }

    /// Writes the patch and applies the changes. Returns `code`, but never 0 if they were withheld.
    pub(crate) fn deliver(
        &self,
        project: Option<&Project>,
        changes: &Changes,
        code: u8,
    ) -> Result<u8, Failure> {
        if let Some(project) = project.filter(|_| self.patch.is_some() || self.apply) {
            write_back::deliver(project, changes, self.patch.as_deref(), self.apply)?;
        }
        Ok(if code == 0 && self.apply && changes.is_interrupted { OUR_FAILURE } else { code })
    }
}

/// A project's changes are no use in part.
pub(crate) fn make_room_for_a_project(ceilings: &mut Ceilings) {
    (ceilings.changes, ceilings.changes_bytes) = (1_000_000, 1 << 30);
}
