//! Python packages. The user's site directory leads to them, and stays writable for pip.

mod file;
mod inline;
mod lock;
mod pip;
mod project;
mod requirement;
mod resolver;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

pub(super) use inline::inline_dependencies;
pub(super) use requirement::Wanted;

use super::guest::{Step, command};
use super::staging::{MOUNT_POINT, Staging, Usage, name_of, read_text};
use super::syntax::is_name;
use crate::Error;
use crate::error::Context;
use crate::host::files;
use crate::recipe::version_numbers;
use pip::{Pip, Selection};
use requirement::normalize;
use resolver::Resolver;

const COMPILER: &str = include_str!("../../../installers/guest_bytecode.py");
const USER_BASE: &str = "/home/user/.local";
const PATH_FILE: &str = "oncevm-packages.pth";
/// The shebang that pip writes into scripts when host_pip.py runs it.
const PIP_SHEBANG: &[u8] = b"#!/python";
/// Directories that wheels ship but programs do not import. They hold most of pandas's source.
const UNUSED: [&str; 5] = ["tests", "test", "docs", "examples", "benchmarks"];
/// Importing these changes how other imports work.
const NOT_PRELOADED: [&str; 5] = ["pip", "setuptools", "pkg_resources", "wheel", "setup"];

/// Returns the directory in the volume that has the modules.
pub(super) fn unpack(
    wanted: &Wanted,
    python: &str,
    glibc: &str,
    staging: &Staging,
) -> Result<String, Error> {
    let version = version_numbers(python);
    let dir = format!("lib/python{}.{}/site-packages", version[0], version[1]);
    let library = staging.volume.create_dir(&dir)?;
    let mut resolver = Resolver::new(Pip { staging, python, glibc, options: &wanted.options });
    resolver.install(selection(wanted), &library, "pip")?;
    move_scripts(&library.join("bin"), &staging.volume.path().join("bin"))?;
    Ok(dir)
}

pub(super) fn install(
    wanted: &Wanted,
    python: &str,
    glibc: &str,
    staging: &Staging,
) -> Result<Usage, Error> {
    let dir = unpack(wanted, python, glibc, staging)?;
    let imports = top_modules(wanted, &staging.volume.path().join(&dir))?;
    compile(staging)?;
    // Python 3.15 runs the second line only after it has added the image's own directories.
    let script =
        format!("{MOUNT_POINT}/{dir}\nimport site; site.addsitedir('{MOUNT_POINT}/{dir}')\n");
    staging.volume.write(PATH_FILE, &script)?;
    let link = (format!("{USER_BASE}/{dir}/{PATH_FILE}"), format!("{MOUNT_POINT}/{PATH_FILE}"));
    Ok(Usage {
        env: staging.env("bin", &[("PYTHONUSERBASE", USER_BASE)]),
        links: vec![link],
        imports,
    })
}

fn selection(wanted: &Wanted) -> Selection {
    let requirements = wanted.locked.iter().chain(&wanted.requirements).cloned().collect();
    let constraints = wanted.constraints.iter().cloned().collect();
    Selection { requirements, constraints, is_complete: wanted.requirements.is_empty() }
}

fn move_scripts(from: &Path, to: &Path) -> Result<(), Error> {
    if !from.is_dir() {
        return Ok(());
    }
    fs::rename(from, to).context("move", from)?;
    for script in files::children(to)?.iter().filter(|it| it.is_file() && !it.is_symlink()) {
        if let Some(rest) = fs::read(script).context("read", script)?.strip_prefix(PIP_SHEBANG) {
            fs::write(script, [b"#!/usr/bin/env python3", rest].concat())
                .context("write", script)?;
        }
    }
    Ok(())
}

/// The public modules of the projects that were asked for by name.
fn top_modules(wanted: &Wanted, library: &Path) -> Result<Vec<String>, Error> {
    let mut modules = BTreeSet::new();
    for dir in files::children(library)? {
        let project = name_of(&dir).strip_suffix(".dist-info").and_then(|it| it.split_once('-'));
        let project = project.map(|(name, _)| normalize(name));
        if wanted
            .requirements
            .iter()
            .chain(&wanted.locked)
            .any(|it| Some(&it.name) == project.as_ref())
        {
            let record = read_text(&dir.join("RECORD"));
            modules.extend(record.lines().filter_map(top_module).map(str::to_owned));
        }
    }
    Ok(modules.into_iter().collect())
}

fn top_module(record_line: &str) -> Option<&str> {
    let path = record_line.split(',').next()?;
    let extension = || path.strip_suffix(".so")?.split('.').next();
    let name = path.strip_suffix("/__init__.py").or(path.strip_suffix(".py")).or_else(extension)?;
    (is_name(name, "_") && !UNUSED.contains(&name) && !NOT_PRELOADED.contains(&name))
        .then_some(name)
}

/// The volume is read-only, so without bytecode every run would compile what it imports.
fn compile(staging: &Staging) -> Result<(), Error> {
    let (sources, mut count) = (staging.dir("sources")?, 0);
    files::walk(staging.volume.path(), &mut |path, metadata| {
        let inside = path.strip_prefix(staging.volume.path()).expect("found in the volume");
        let is_source = metadata.is_file() && name_of(path).ends_with(".py");
        if !is_source || inside.iter().any(|part| part == "tests") {
            return Ok(());
        }
        let copy = sources.join(inside);
        count += 1;
        fs::create_dir_all(copy.with_file_name("")).context("create a directory for", &copy)?;
        fs::copy(path, &copy).map(drop).context("copy", path)
    })?;
    if count == 0 {
        return Ok(());
    }
    let step = command(&["python3", "-c", COMPILER, MOUNT_POINT], []);
    staging.run_in_guest(Step {
        label: "Compiling the packages",
        input: &sources,
        command: step,
        needs_compiler: false,
    })
}
