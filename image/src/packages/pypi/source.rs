//! Builds a wheel, in a VM, from a source distribution.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::requirement::{Requirement, normalize};

use crate::Error;
use crate::digest;
use crate::error::Context;
use crate::host::files;
use crate::packages::guest::{Step, command};
use crate::packages::staging::{Staging, name_of, read_text};
use crate::packages::syntax::{is_name, quoted};
use crate::root::tree::Tree;

const BUILDER: &str = include_str!("../../../installers/guest_wheel.py");
/// Where that script puts the wheel.
const BUILT: &str = "built";
const ADVICE: &str = "Ask for a release that has a wheel, or put --prefer-binary in requirements";

/// Installs build dependencies into a directory. The text names the installer in errors.
type Install<'a> = &'a mut dyn FnMut(Vec<Requirement>, &Path, &str) -> Result<(), Error>;

/// A source distribution, as host_pip.py leaves it.
pub(super) struct Source {
    pub(super) project: String,
    pub(super) file: String,
    /// The directory that is copied into the guest.
    dir: PathBuf,
}

/// A wheel that we built, in the directory `wheels`.
#[derive(Clone)]
pub(super) struct Wheel {
    pub(super) file: String,
    pub(super) sha256: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Project {
    #[serde(default)]
    build_system: BuildSystem,
}

#[derive(Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct BuildSystem {
    requires: Vec<String>,
    build_backend: String,
    backend_path: Vec<String>,
}

impl Default for BuildSystem {
    fn default() -> Self {
        Self {
            requires: vec!["setuptools".into(), "wheel".into()],
            build_backend: "setuptools.build_meta:__legacy__".into(),
            backend_path: Vec::new(),
        }
    }
}

impl Source {
    pub(super) fn read_from(dir: &Path) -> Option<Self> {
        let origin = read_text(&dir.join("origin"));
        let (project, file) = origin.split_once(' ')?;
        Some(Self { project: normalize(project), file: file.into(), dir: dir.into() })
    }

    pub(super) fn request_error(&self, staging: &Staging, problem: &str) -> Error {
        let file = quoted(&self.file);
        staging
            .request_error(format!("pip chose {file}, which cannot be built: {problem}\n{ADVICE}"))
    }

    pub(super) fn build(&self, staging: &Staging, install: Install) -> Result<Wheel, Error> {
        let project: Project = toml::from_str(&read_text(&self.dir.join("source/pyproject.toml")))
            .map_err(|error| {
                self.request_error(staging, &format!("pyproject.toml: {}", error.message()))
            })?;
        let mut system = project.build_system;
        let mut output = self.run_backend(&system, staging, install)?;
        // Only the backend knows these, such as the `setup_requires` of a setup.py.
        let needs = read_text(&output.join("needs"));
        if !needs.is_empty() {
            system.requires.extend(needs.lines().map(str::to_owned));
            output = self.run_backend(&system, staging, install)?;
        }

        let built = self.find_wheel(&output)?;
        let built =
            built.ok_or_else(|| self.request_error(staging, "its build made no wheel of it"))?;
        let (wheels, file) = (staging.dir("wheels")?, name_of(&built));
        fs::rename(&built, wheels.join(file)).context("move", &built)?;
        let wheel = wheels.join(file);
        let sha256 = fs::File::open(&wheel).and_then(digest::sha256).context("read", &wheel)?;
        Ok(Wheel { file: file.into(), sha256 })
    }

    /// Returns the directory that holds the guest's output.
    fn run_backend(
        &self,
        system: &BuildSystem,
        staging: &Staging,
        install: Install,
    ) -> Result<PathBuf, Error> {
        let name = &self.project;
        let tools: Result<Vec<_>, _> =
            system.requires.iter().map(|it| Requirement::parse(it)).collect();
        let tools = tools.map_err(|problem| self.request_error(staging, &problem))?;
        let (target, given) = (self.dir.join("tools"), self.dir.join("given"));
        files::remove(&target)?;
        if !tools.is_empty() {
            install(tools, &target, &format!("{name} needs tools to be built, and pip"))?;
        }
        fs::write(&given, system.requires.join("\n")).context("write", &given)?;

        files::remove(&staging.dir(BUILT)?)?;
        let (output, backend) = (Tree::new(staging.dir(BUILT)?), &system.build_backend);
        let step = command(&["python3", "-c", BUILDER, backend], system.backend_path.clone());
        let label = format!("Building {name} from source");
        let step = Step { label: &label, input: &self.dir, command: step, needs_compiler: true };
        match staging.run_in_guest_keeping(step, BUILT, &output) {
            Err(Error::Packages { problem, .. }) => Err(self.request_error(staging, &problem)),
            other => other.map(|()| output.path().into()),
        }
    }

    /// Only the project's own wheel counts: one with another name could shadow another project.
    fn find_wheel(&self, dir: &Path) -> Result<Option<PathBuf>, Error> {
        Ok(files::children(dir)?.into_iter().find(|path| {
            let name = name_of(path);
            let is_own = name.split_once('-').is_some_and(|it| normalize(it.0) == self.project);
            let is_wheel = is_name(name, "-_.+!") && name.ends_with(".whl");
            is_own && is_wheel && !path.is_symlink() && path.is_file()
        }))
    }
}
