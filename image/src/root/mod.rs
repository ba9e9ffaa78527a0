//! Builds a root disk: unpack Debian packages, complete the system, prepare it, pack it.

mod debian;
pub(crate) mod erofs;
mod jail;
mod system;
pub(crate) mod tree;

use std::path::{Path, PathBuf};

pub(crate) use system::EMPTY_FOLDERS;

use crate::host::{files, tools};
use crate::progress::Steps;
use crate::{Error, Root, digest};
use tree::Tree;

/// Raise this when the same `[root]` section would now give a different disk.
const BUILDER_VERSION: &str = "1";
/// The modification time of every file: 2024-01-01. Not zero, which zip files cannot express.
const FILE_TIME: i64 = 1_704_067_200;

pub(crate) fn cache_key(root: &Root) -> String {
    let json = serde_json::to_vec(root).expect("a recipe is plain data");
    digest::of_parts([BUILDER_VERSION.as_bytes(), &json])
}

/// Builds the disk in the folder `work`, and returns its path there.
pub(crate) fn build(root: &Root, work: &Path, steps: &Steps) -> Result<PathBuf, Error> {
    tools::require(tools::missing_for_root_disk())?;
    jail::check_host(work)?;

    let tree = Tree::new(work.join("root"));
    debian::unpack(root, &tree, work, steps)?;
    steps.begin("Setting up the system", None);
    debian::strip_leftovers(&tree)?;
    system::complete(&tree)?;
    add_recipe_entries(root, &tree)?;
    jail::run(&tree, work, &["/usr/sbin/ldconfig".into()])?;
    // Caches that the steps fill may record file times, so they must see the final ones.
    tree.normalize()?;

    for command in &root.prepare {
        steps.begin(&format!("Preparing the root with {}", command[0]), None);
        jail::run(&tree, work, command)?;
    }

    steps.begin("Packing the root disk", None);
    system::empty_folders(&tree)?;
    tree.normalize()?;
    let disk = work.join("root.erofs");
    erofs::pack(&tree, work, &disk)?;
    // Gone before the flush, which would otherwise write the whole tree out too.
    files::remove(tree.path())?;
    Ok(disk)
}

fn add_recipe_entries(root: &Root, tree: &Tree) -> Result<(), Error> {
    root.directories.iter().try_for_each(|path| tree.create_folder(path).map(drop))?;
    root.files.iter().try_for_each(|(path, text)| tree.write(path, text))?;
    root.symlinks.iter().try_for_each(|(path, target)| tree.symlink(path, target))
}
