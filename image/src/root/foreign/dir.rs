//! A host directory as a root. Symlinks are copied, never followed, and owners are ignored.
//! So are set-ID bits, which would otherwise give root's rights in place of the owner's.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::input::within;
use super::unpacker::{Entry, Unpacker};
use crate::error::Context;
use crate::host::files;
use crate::root::tree::ROOT_OWNER;
use crate::{Changed, Error, digest};

struct Found {
    /// Relative to the directory.
    name: PathBuf,
    metadata: Metadata,
    /// For a hard link, the first name under which the file was found.
    same_as: Option<PathBuf>,
}

/// A digest of everything that [`copy`] reads from the directory. Timestamps are excluded.
pub(super) fn fingerprint(dir: &Path) -> Result<String, Error> {
    let mut hasher = blake3::Hasher::new();
    for Found { name, metadata, same_as } in list(dir)? {
        let path = dir.join(&name);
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

pub(super) fn copy(dir: &Path, unpacker: &mut Unpacker) -> io::Result<()> {
    for Found { name, metadata, same_as } in list(dir).map_err(io::Error::other)? {
        let (path, mode) = (dir.join(&name), metadata.mode() & 0o1777);
        let mut add = |entry: Entry<'_>| unpacker.add(&name, ROOT_OWNER, entry);
        let added = match same_as {
            Some(first) => add(Entry::HardLink(&first)),
            None if metadata.is_dir() => add(Entry::Plain(Changed::Directory(mode))),
            None if metadata.is_symlink() => {
                fs::read_link(path).and_then(|target| add(Entry::Plain(Changed::Symlink(&target))))
            }
            None if metadata.is_file() => File::open(path)
                .and_then(|mut file| add(Entry::Plain(Changed::File(mode, &mut file)))),
            None => add(Entry::Special),
        };
        let added = added.and_then(|()| unpacker.keep_source_time(&name, metadata.mtime() as u64));
        added.map_err(within(format_args!("{name:?}")))?;
    }
    Ok(())
}

fn list(dir: &Path) -> Result<Vec<Found>, Error> {
    let (mut found, mut first_names) = (Vec::new(), HashMap::new());
    files::walk(dir, &mut |path, metadata| {
        let name = path.strip_prefix(dir).expect("a walk stays in its directory").to_owned();
        let mut same_as = None;
        if metadata.is_file() && metadata.nlink() > 1 {
            let first = first_names.entry((metadata.dev(), metadata.ino())).or_insert(name.clone());
            same_as = (*first != name).then(|| first.clone());
        }
        if path != dir {
            found.push(Found { name, metadata: metadata.clone(), same_as });
        }
        Ok(())
    })?;
    Ok(found)
}
