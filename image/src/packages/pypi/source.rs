//! Builds a wheel, in a VM, for a project that publishes only its source.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::pip::Pip;
use super::requirement::Requirement;
use crate::Error;
use crate::error::Context;
use crate::host::files;
use crate::packages::guest::{Step, command};
use crate::packages::site::{name_of, read_text};
use crate::packages::syntax::is_name;
use crate::root::tree::Tree;

const BUILDER: &str = include_str!("../../../installers/guest_wheel.py");
/// Where that script puts the wheel.
const BUILT: &str = "built";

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

/// Leaves the wheel where pip looks, and returns its hash. `None` means that there is no source.
pub(super) fn build_wheel(pip: &Pip, wanted: &Requirement) -> Result<Option<String>, Error> {
    let (site, name) = (pip.site, &wanted.name);
    let input = site.folder("source-build")?;
    let source = input.join("source");
    let outcome = pip.unpack_source(wanted.clone(), &source)?;
    if !source.exists() {
        let is_absent = outcome.succeeded || super::pip::lacking_a_wheel(&outcome).is_some();
        return if is_absent { Ok(None) } else { Err(site.failure("pip", &outcome)) };
    }

    let refusal = |problem: &str| site.refusal(format!("cannot build {name}: {problem}"));
    let project: Project = toml::from_str(&read_text(&source.join("pyproject.toml")))
        .map_err(|error| refusal(&format!("its pyproject.toml: {}", error.message())))?;
    let BuildSystem { requires, build_backend, backend_path } = project.build_system;
    let tools: Result<Vec<_>, _> = requires.iter().map(|it| Requirement::parse(it)).collect();
    let tools = tools.map_err(|problem| refusal(&problem))?;
    if !tools.is_empty() {
        let outcome = pip.install(&tools, &input.join("tools"))?;
        if !outcome.succeeded {
            return Err(site.failure(&format!("{name} needs tools to be built, and pip"), &outcome));
        }
    }

    let output = Tree::new(site.folder("source-built")?);
    site.in_guest(Step {
        label: &format!("Building {name} from source"),
        input: &input,
        command: command(&["python3", "-c", BUILDER, &build_backend], backend_path),
        output: &output,
        kept: BUILT,
    })?;
    let built = find_wheel(output.path())?.ok_or_else(|| refusal("its build made no wheel"))?;
    let wheel = site.folder("wheels")?.join(name_of(&built));
    fs::rename(&built, &wheel).context("move", &built)?;
    [&input, output.path()].into_iter().try_for_each(files::remove)?;

    let mut sum = site.client(("sha256sum", "coreutils"))?;
    let line =
        site.download("sha256sum", sum.current_dir(site.folder("wheels")?).arg(name_of(&wheel)))?;
    Ok(Some(format!("sha256:{:.64}", line.concat())))
}

fn find_wheel(folder: &Path) -> Result<Option<PathBuf>, Error> {
    Ok(files::children(folder)?.into_iter().find(|path| {
        let name = name_of(path);
        is_name(name, "-_.+!") && name.ends_with(".whl") && !path.is_symlink() && path.is_file()
    }))
}
