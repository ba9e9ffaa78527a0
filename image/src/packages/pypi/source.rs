//! Builds a wheel, in a VM, from a source distribution.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::requirement::{Requirement, normalize};
use super::resolver::Resolver;
use crate::Error;
use crate::error::Context;
use crate::host::files;
use crate::packages::guest::{Step, command};
use crate::packages::site::{Site, name_of, read_text};
use crate::packages::syntax::{is_name, quoted};
use crate::root::tree::Tree;

const BUILDER: &str = include_str!("../../../installers/guest_wheel.py");
/// Where that script puts the wheel.
const BUILT: &str = "built";
const WAYS_OUT: &str = "Ask for a release that has a wheel, or put --prefer-binary in requirements";

/// A source distribution, as host_pip.py leaves it.
pub(super) struct Source {
    pub(super) project: String,
    pub(super) file: String,
    /// What a guest is given.
    folder: PathBuf,
}

/// One that we built, in the folder `wheels`.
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
    pub(super) fn left_in(folder: &Path) -> Option<Self> {
        let origin = read_text(&folder.join("origin"));
        let (project, file) = origin.split_once(' ')?;
        Some(Self { project: normalize(project), file: file.into(), folder: folder.into() })
    }

    pub(super) fn refusal(&self, site: &Site, problem: &str) -> Error {
        let file = quoted(&self.file);
        site.refusal(format!("pip chose {file}, which cannot be built: {problem}\n{WAYS_OUT}"))
    }

    pub(super) fn build(&self, resolver: &mut Resolver) -> Result<Wheel, Error> {
        let site = resolver.pip.site;
        let project: Project = toml::from_str(&read_text(
            &self.folder.join("source/pyproject.toml"),
        ))
        .map_err(|error| self.refusal(site, &format!("pyproject.toml: {}", error.message())))?;
        let mut system = project.build_system;
        let mut output = self.run_backend(&system, resolver)?;
        // Only the backend knows these, such as the `setup_requires` of a setup.py.
        let needs = read_text(&output.join("needs"));
        if !needs.is_empty() {
            system.requires.extend(needs.lines().map(str::to_owned));
            output = self.run_backend(&system, resolver)?;
        }

        let built = self.find_wheel(&output)?;
        let built = built.ok_or_else(|| self.refusal(site, "its build made no wheel of it"))?;
        let (wheels, file) = (site.folder("wheels")?, name_of(&built));
        fs::rename(&built, wheels.join(file)).context("move", &built)?;
        let mut sum = site.client(("sha256sum", "coreutils"))?;
        let line = site.download("sha256sum", sum.current_dir(wheels).arg(file))?;
        Ok(Wheel { file: file.into(), sha256: format!("{:.64}", line.concat()) })
    }

    /// Returns the folder of what the guest made.
    fn run_backend(&self, system: &BuildSystem, resolver: &mut Resolver) -> Result<PathBuf, Error> {
        let (site, name) = (resolver.pip.site, &self.project);
        let tools: Result<Vec<_>, _> =
            system.requires.iter().map(|it| Requirement::parse(it)).collect();
        let tools = tools.map_err(|problem| self.refusal(site, &problem))?;
        let (target, given) = (self.folder.join("tools"), self.folder.join("given"));
        files::remove(&target)?;
        if !tools.is_empty() {
            resolver.install(
                tools,
                &target,
                &format!("{name} needs tools to be built, and pip"),
            )?;
        }
        fs::write(&given, system.requires.join("\n")).context("write", &given)?;

        files::remove(&site.folder(BUILT)?)?;
        let (output, backend) = (Tree::new(site.folder(BUILT)?), &system.build_backend);
        let outcome = site.in_guest(Step {
            label: &format!("Building {name} from source"),
            input: &self.folder,
            command: command(&["python3", "-c", BUILDER, backend], system.backend_path.clone()),
            output: &output,
            kept: BUILT,
        });
        match outcome {
            Err(Error::Packages { problem, .. }) => Err(self.refusal(site, &problem)),
            other => other.map(|()| output.path().into()),
        }
    }

    /// A wheel of another name would be on offer in place of that project's own.
    fn find_wheel(&self, folder: &Path) -> Result<Option<PathBuf>, Error> {
        Ok(files::children(folder)?.into_iter().find(|path| {
            let name = name_of(path);
            let is_own = name.split_once('-').is_some_and(|it| normalize(it.0) == self.project);
            let is_wheel = is_name(name, "-_.+!") && name.ends_with(".whl");
            is_own && is_wheel && !path.is_symlink() && path.is_file()
        }))
    }
}
