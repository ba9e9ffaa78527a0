//! Walking, flushing and removing trees of files. Nothing here follows a symbolic link.

use std::fs::{self, File, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::error::{Context, Error};

/// The paths in a directory, sorted. A directory that does not exist has none.
pub(crate) fn children(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = match fs::read_dir(dir) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.context("list", dir)?,
    };
    let paths = entries.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths.collect::<Result<Vec<_>, _>>().context("list", dir)?;
    paths.sort();
    Ok(paths)
}

/// Visits `path` and all below it, each directory before its contents.
pub(crate) fn walk(
    path: &Path,
    visit: &mut impl FnMut(&Path, &Metadata) -> Result<(), Error>,
) -> Result<(), Error> {
    let metadata = path.symlink_metadata().context("inspect", path)?;
    visit(path, &metadata)?;
    if metadata.is_dir() {
        children(path)?.iter().try_for_each(|child| walk(child, visit))?;
    }
    Ok(())
}

/// The disk usage of a file or tree, in bytes. Counting stops at the first unreadable entry.
pub(crate) fn disk_usage(path: &Path) -> u64 {
    let mut bytes = 0;
    let _ = walk(path, &mut |_, metadata| {
        bytes += metadata.blocks() * 512;
        Ok(())
    });
    bytes
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).context("set the mode of", path)
}

/// Removes a file or a tree if it exists, read-only directories included.
pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    let removed = match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => {
            if fs::remove_dir_all(path).is_ok() {
                return Ok(());
            }
            walk(path, &mut |path, metadata| {
                if metadata.is_dir() { set_mode(path, 0o700) } else { Ok(()) }
            })?;
            fs::remove_dir_all(path)
        }
        _ => fs::remove_file(path),
    };
    match removed {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context("remove", path),
    }
}

/// Gives a file that is never rewritten another name. It is copied if it cannot have one more.
pub fn link_or_copy(source: &Path, target: &Path) -> Result<(), Error> {
    let copy = || {
        fs::copy(source, target)?;
        // That keeps its stamp.
        File::open(target)?.set_modified(source.metadata()?.modified()?)
    };
    fs::hard_link(source, target).or_else(|_| copy()).context("copy", source)
}

/// Flushes a file, or a directory's entries.
pub(crate) fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).context("flush", path)
}

/// Flushes a file, or a directory and all that is in it.
pub(crate) fn sync_tree(path: &Path) -> Result<(), Error> {
    walk(path, &mut |path, metadata| {
        if metadata.is_file() || metadata.is_dir() { sync(path) } else { Ok(()) }
    })
}
