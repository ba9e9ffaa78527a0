//! Finishes the root of a container image: one from `docker://`, or from a Dockerfile.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::foreign::{Unpacker, accounts};
use super::tree::Tree;
use super::{erofs, system};
use crate::error::Context;
use crate::host::files;
use crate::recipe::{CONTAINER_PATH, Inherited};
use crate::{Container, Error, Recipe};

/// A container has what its image has there, such as `/run/postgresql`.
const KEPT_DIRS: &[&str] = &["/run", "/tmp", "/var/tmp"];

/// Packs `tree` into a disk in the directory `work`, and removes the tree.
pub(crate) fn pack_container(
    tree: &Tree,
    container: &Container,
    work: &Path,
) -> Result<(PathBuf, Inherited), Error> {
    system::complete_foreign(tree)?;
    system::empty_foreign_dirs(tree, KEPT_DIRS)?;
    tree.remove("/run/oncevm")?;
    tree.create_dir(&container.working_dir)?;
    for volume in &container.volumes {
        if !tree.resolve(volume)?.exists() {
            tree.create_dir(volume)?;
        }
    }
    let mut inherited = accounts::set_up_user(tree, None, &container.user).map_err(|cause| {
        Error::Build { action: "set up the user".into(), detail: cause.to_string() }
    })?;
    let mut container = container.clone();
    container.env.entry("PATH".into()).or_insert(CONTAINER_PATH.into());
    container.interpreters = interpreters(tree, &container.env["PATH"]);
    inherited.env.extend(container.env.clone());
    inherited.container = Some(container);

    tree.normalize()?;
    let disk = work.join("root.erofs");
    erofs::pack(tree, work, &disk)?;
    // Before the flush, which would otherwise write it to disk too.
    files::remove(tree.path())?;
    Ok((disk, inherited))
}

/// Makes a tree that the agent can start in, and that has no program.
pub(crate) fn make_empty_system(tree: &Tree) -> Result<(), Error> {
    Unpacker::new(tree).context("create", tree.path())?;
    system::complete_foreign(tree)?;
    system::empty_foreign_dirs(tree, &[])?;
    tree.normalize()
}

/// For each built-in language that is not compiled, the first of its programs on `search_path`.
fn interpreters(tree: &Tree, search_path: &str) -> BTreeMap<String, String> {
    let has = |dir: &str, program: &String| {
        let path = tree.resolve(Path::new(dir).join(program)).ok();
        path.and_then(|it| it.metadata().ok())
            .is_some_and(|it| it.is_file() && it.mode() & 0o111 != 0)
    };
    let interpreter = |recipe: Recipe| {
        let language =
            recipe.language.filter(|it| it.compile.is_none() && !recipe.name.contains('@'))?;
        let mut found = language.interpreters.into_iter();
        Some((recipe.name, found.find(|it| search_path.split(':').any(|dir| has(dir, it)))?))
    };
    Recipe::builtins().into_iter().filter_map(interpreter).collect()
}
