//! Finds files that a guest moved to an ignored name. A patch without them would delete their only copy.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use oncevm_protocol::{Change, Kind, Source, paths};

use super::Difference;
use super::archive::failure;
use super::walk::{ROOT, absolute, if_exists, is_in_git, spend, too_much_content};
use crate::Error;
use crate::guest::{Entries, Reader, Session};
use crate::project::{Blob, MAX_DEPTH, MovedDirectories};

/// The paths below `directory` that have the content of a file which only `differences` delete, and
/// those that moved with them. The two rooms bound the names that it keeps and the content that it reads.
pub(super) fn moved_to_ignored(
    session: &Arc<Session>,
    differences: &[Difference],
    directory: &Path,
    mut names_room: u64,
    mut content_room: u64,
) -> Result<BTreeSet<PathBuf>, Error> {
    let deleted = differences.iter().filter(|(_, [_, new])| new.is_none());
    let deleted: HashMap<&Path, &Blob> =
        deleted.filter_map(|(path, [old, _])| Some((&**path, old.as_ref()?))).collect();
    let mut lost: HashMap<&[u8], &Path> =
        deleted.iter().filter_map(|(path, old)| Some((old.content()?, *path))).collect();
    for content in differences.iter().filter_map(|(_, [_, new])| new.as_ref()?.content()) {
        lost.remove(content);
    }
    lost.remove(&b""[..]);
    let mut moved = BTreeSet::new();
    if lost.is_empty() {
        return Ok(moved);
    }

    let sizes: HashSet<u64> = lost.keys().map(|content| content.len() as u64).collect();
    let names: HashSet<_> = deleted.keys().map(|path| path.file_name()).collect();
    let (mut entries, mut candidates) = (Entries::open(session, Source::Diff(0))?, Vec::new());
    while let Some(entry) = entries.next()? {
        let size = Some(entry.size).filter(|it| entry.kind == Kind::File && sizes.contains(it));
        if let Ok(path) = entry.path.strip_prefix(paths::WORKSPACE)
            && path.starts_with(directory)
            && path.iter().count() <= MAX_DEPTH
            && !is_in_git(path)
            && entry.change != Some(Change::Deleted)
            && entry.kind != Kind::Directory
            && (size.is_some() || names.contains(&path.file_name()))
        {
            spend(&mut names_room, path)?;
            candidates.push((path.to_owned(), size));
        }
    }

    let mut directories = MovedDirectories::default();
    for (path, size) in &candidates {
        let Some(size) = *size else { continue };
        content_room = content_room.checked_sub(size).ok_or_else(too_much_content)?;
        if let Some(from) = lost.remove(&*read(session, path, size + 1)?) {
            directories.add(from, path);
            moved.insert(path.clone());
        }
    }
    let has_moved_along =
        |path: &&PathBuf| directories.origins(path).any(|it| deleted.contains_key(&*it));
    moved.extend(candidates.iter().map(|(path, _)| path).filter(has_moved_along).cloned());
    Ok(moved)
}

/// A file that has gone since it was listed counts as empty.
fn read(session: &Arc<Session>, path: &Path, max: u64) -> Result<Vec<u8>, Error> {
    let (whole, mut bytes) = (absolute(path), Vec::new());
    let opened = Reader::open_as(session, ROOT, Source::File(whole.as_os_str().as_bytes()));
    if let Some(file) = if_exists(opened)? {
        let read = file.take(max).read_to_end(&mut bytes);
        read.map_err(|cause| failure(path, cause))?;
    }
    Ok(bytes)
}
