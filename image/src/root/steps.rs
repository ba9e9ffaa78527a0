//! Runs commands in a VM that boots the unfinished root, and applies their changes to the tree.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::erofs;
use super::tree::{FILE_TIME, Tree};
use crate::host::files;
use crate::recipe::EMPTY_DIRS;
use crate::{Error, Guests, Image, Recipe, Task};

pub(super) fn run(
    recipe: &Recipe,
    commands: &[Vec<String>],
    tree: &Tree,
    work: &Path,
    guests: &dyn Guests,
) -> Result<(), Error> {
    // Caches that the steps fill may record file times, so they must see the final ones.
    tree.normalize()?;
    let disk = work.join("unfinished.erofs");
    erofs::pack(tree, work, &disk)?;
    // The guest's root may write to a read-only directory, but we may not be root.
    files::walk(tree.path(), &mut |path, metadata| match metadata.mode() & 0o7777 {
        mode if metadata.is_dir() && mode & 0o200 == 0 => files::set_mode(path, mode | 0o200),
        _ => Ok(()),
    })?;

    // The language and the cached files may not exist until the steps have run.
    let mut unfinished = Recipe { language: None, ..recipe.clone() };
    unfinished.machine.cached.clear();
    // The files will get this time. Python then checks the bytecode that it installs by a hash.
    unfinished.env.entry("SOURCE_DATE_EPOCH".into()).or_insert(FILE_TIME.to_string());
    let image = Image::unlisted(&unfinished, &disk)?;
    let task = Task { image: &image, tools: None, input: None, commands };
    guests.run(&task, &mut |path, change| {
        let is_dropped = EMPTY_DIRS.iter().any(|(dir, _)| path.starts_with(dir));
        if is_dropped { Ok(()) } else { tree.apply(path, change) }
    })?;
    files::remove(&disk)
}
