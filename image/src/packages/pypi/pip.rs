//! The host's pip, made to choose for the guest's Python.

use std::path::Path;
use std::process::Command;

use super::requirement::Requirement;
use crate::host::tools;
use crate::packages::client::{Outcome, Tool};
use crate::packages::ecosystem::numbers;
use crate::packages::site::Site;
use crate::{Error, MissingTool};

const DRIVER: &str = include_str!("../../../installers/host_pip.py");
const PYTHON: Tool = ("python3", "python3-pip");
const NO_MATCH: &str = "No matching distribution found for ";
/// The names that manylinux tags had before they were named for a glibc 2.N.
const OLD_TAGS: [(u8, &str); 3] = [(17, "manylinux2014"), (12, "manylinux2010"), (5, "manylinux1")];

pub(super) struct Pip<'a> {
    pub(super) site: &'a Site<'a>,
    pub(super) python: &'a str,
    pub(super) glibc: &'a str,
}

impl Pip<'_> {
    /// Unpacks wheels, from the index or among those that we built, into `target`.
    pub(super) fn install(&self, wanted: &[Requirement], target: &Path) -> Result<Outcome, Error> {
        let mut pip = self.command("install", wanted)?;
        pip.args(["--only-binary=:all:", "--no-compile", "--no-user", "--ignore-installed"]);
        pip.args(["--no-warn-script-location", "--no-warn-conflicts", "--find-links"]);
        self.run(pip.arg(self.site.folder("wheels")?).arg("--target").arg(target))
    }

    /// Unpacks a source distribution as `target`, which is left absent if there is none.
    pub(super) fn unpack_source(
        &self,
        wanted: Requirement,
        target: &Path,
    ) -> Result<Outcome, Error> {
        let mut pip = self.command("download", &[wanted])?;
        self.run(pip.args(["--no-deps", "--no-binary=:all:"]).env("ONCEVM_SOURCE", target))
    }

    fn command(&self, verb: &str, wanted: &[Requirement]) -> Result<Command, Error> {
        let lines: String = wanted.iter().map(|requirement| format!("{requirement}\n")).collect();
        let mut pip = self.site.client(PYTHON)?;
        pip.arg(self.site.write("host_pip.py", DRIVER)?).arg(&self.site.work).arg(self.python);
        pip.args([verb, "--quiet", "--no-input", "--no-cache-dir", "--disable-pip-version-check"]);
        pip.args(["--implementation=cp", "--python-version", self.python]);
        pip.args(platforms(self.glibc).iter().map(|tag| format!("--platform={tag}_x86_64")));
        pip.arg("--requirement").arg(self.site.write("requirements.txt", &lines)?);
        pip.env("PIP_REQUIRE_VIRTUALENV", "0").env("PIP_ROOT_USER_ACTION", "ignore");
        Ok(pip)
    }

    fn run(&self, pip: &mut Command) -> Result<Outcome, Error> {
        let outcome = self.site.attempt("pip", pip)?;
        if outcome.lines.last().is_some_and(|line| line.ends_with("No module named 'pip'")) {
            tools::require(vec![MissingTool { name: "pip", debian_package: PYTHON.1 }])?;
        }
        Ok(outcome)
    }
}

/// Best first. pip does not work out the older ones that a C library also runs.
fn platforms(glibc: &str) -> Vec<String> {
    let mut tags = Vec::new();
    for minor in (5..=numbers(glibc)[1]).rev() {
        tags.push(format!("manylinux_2_{minor}"));
        tags.extend(OLD_TAGS.iter().filter(|old| old.0 == minor).map(|old| old.1.to_owned()));
    }
    tags.push("linux".into());
    tags
}

/// The requirement for which pip found no wheel, if that is why it failed.
pub(super) fn lacking_a_wheel(outcome: &Outcome) -> Option<Requirement> {
    let spec = outcome.lines.iter().find_map(|line| line.split_once(NO_MATCH))?.1;
    // pip has found that any marker holds, and it may speak of an extra that is unknown by itself.
    Requirement::parse(spec.split(';').next()?).ok()
}
