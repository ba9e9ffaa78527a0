//! Runs commands in a VM that boots the unfinished root, and applies their changes to the tree.

use std::path::{Path, PathBuf};

use super::erofs;
use super::tree::{FILE_TIME, Tree};
use crate::host::files;
use crate::recipe::EMPTY_DIRS;
use crate::{Changed, Error, Guests, Image, Recipe, Task};

/// Holds the changes below [`EMPTY_DIRS`] while they arrive.
const DROPPED: &str = "/.oncevm-dropped";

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

    // The language and the cached files may not exist until the steps have run.
    let mut unfinished = Recipe { language: None, ..recipe.clone() };
    unfinished.machine.cached.clear();
    // The files will get this time. Python then checks the bytecode that it installs by a hash.
    unfinished.env.entry("SOURCE_DATE_EPOCH".into()).or_insert(FILE_TIME.to_string());
    let image = Image::unlisted(&unfinished, &disk)?;
    let task = Task { image: &image, tools: None, input: None, commands, makes_layer: true };
    guests.run(&task, &mut |path, change| {
        // A file that is dropped may be the first name of one that stays, so it is put aside.
        let (kept, is_deleted) = (place(path), matches!(change, Changed::Deleted));
        match change {
            _ if is_deleted && kept != path => Ok(()),
            Changed::HardLink(first) => tree.apply(&kept, Changed::HardLink(&place(first))),
            change => tree.apply(&kept, change),
        }
    })?;
    tree.remove(DROPPED)?;
    files::remove(&disk)
}

fn place(path: &Path) -> PathBuf {
    match EMPTY_DIRS.iter().any(|(dir, _)| path.starts_with(dir)) {
        true => Path::new(DROPPED).join(path.strip_prefix("/").unwrap_or(path)),
        false => path.into(),
    }
}
