//! A folder of the host as a root. Its links are copied, never followed, and its owners ignored.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::unpacker::{Entry, ROOT_OWNER, Unpacker};
use super::within;
use crate::error::Context;
use crate::host::files;
use crate::{Changed, Error, digest};

struct Found {
    /// Relative to the folder.
    name: PathBuf,
    metadata: Metadata,
    /// An earlier name of the same file.
    same_as: Option<PathBuf>,
}

/// A digest of all that [`copy`] takes from the folder. Times are no part of that.
pub(super) fn fingerprint(folder: &Path) -> Result<String, Error> {
    let mut hasher = blake3::Hasher::new();
    for Found { name, metadata, same_as } in list(folder)? {
        let path = folder.join(&name);
        let (kind, content): (&str, PathBuf) = match same_as {
            Some(first) => ("again", first),
            None if metadata.is_file() => ("file", digest::of_file(&path)?.0.into()),
            None if metadata.is_symlink() => ("link", fs::read_link(&path).context("read", &path)?),
            None => ("other", PathBuf::new()),
        };
        let [name, content] = [&name, &content].map(|path| path.as_os_str().as_bytes());
        let mode = metadata.mode().to_le_bytes();
        hasher.update(digest::of_parts([name, kind.as_bytes(), &mode, content]).as_bytes());
    }
    Ok(hasher.finalize().to_string())
}

pub(super) fn copy(folder: &Path, unpacker: &mut Unpacker) -> io::Result<()> {
    for Found { name, metadata, same_as } in list(folder).map_err(io::Error::other)? {
        let (path, mode) = (folder.join(&name), metadata.mode());
        let mut add = |entry: Entry<'_>| unpacker.add(&name, ROOT_OWNER, entry);
        let added = match same_as {
            Some(first) => add(Entry::HardLink(&first)),
            None if metadata.is_dir() => add(Entry::Plain(Changed::Folder(mode))),
            None if metadata.is_symlink() => {
                fs::read_link(path).and_then(|target| add(Entry::Plain(Changed::Symlink(&target))))
            }
            None if metadata.is_file() => File::open(path)
                .and_then(|mut file| add(Entry::Plain(Changed::File(mode, &mut file)))),
            None => add(Entry::Special),
        };
        added.map_err(within(format_args!("{name:?}")))?;
    }
    Ok(())
}

fn list(folder: &Path) -> Result<Vec<Found>, Error> {
    let (mut found, mut first_names) = (Vec::new(), HashMap::new());
    files::walk(folder, &mut |path, metadata| {
        let name = path.strip_prefix(folder).expect("a walk stays in its folder").to_owned();
        let mut same_as = None;
        if metadata.is_file() && metadata.nlink() > 1 {
            let first = first_names.entry((metadata.dev(), metadata.ino())).or_insert(name.clone());
            same_as = (*first != name).then(|| first.clone());
        }
        if path != folder {
            found.push(Found { name, metadata: metadata.clone(), same_as });
        }
        Ok(())
    })?;
    Ok(found)
}
