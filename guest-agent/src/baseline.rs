//! What has changed in the file system since a moment in the past.
//!
//! The baseline is the image, with a record of where the files differed from it at that moment.
//! The overlay's upper layer says where to look. What is found there is compared by content, since
//! a file's times can be set, and do not move when it is written through a mapping.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use oncevm_protocol::session::Kind;
use oncevm_protocol::{MAX_CHUNK, paths};

use crate::sys;
use crate::system::{LOWER, UPPER};

/// Other file systems are mounted here.
const NOT_COMPARED: [&str; 4] = ["/dev", "/proc", "/run/oncevm", paths::PACKAGES];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Node {
    pub(crate) kind: Kind,
    pub(crate) mode: u32,
    pub(crate) size: u64,
}

impl Node {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        let (kind, size) = match metadata.file_type() {
            kind if kind.is_file() => (Kind::File, metadata.len()),
            kind if kind.is_dir() => (Kind::Directory, 0),
            kind if kind.is_symlink() => (Kind::Symlink, 0),
            _ => (Kind::Other, 0),
        };
        Self { kind, mode: metadata.mode() & 0o7777, size }
    }

    /// A FIFO, socket or device counts as nothing.
    fn at(path: &Path) -> io::Result<Option<Self>> {
        let node = if_there(path.symlink_metadata())?.as_ref().map(Self::of);
        Ok(node.filter(|node| node.kind != Kind::Other))
    }
}

pub(crate) struct Difference {
    pub(crate) path: PathBuf,
    pub(crate) before: Option<Node>,
    pub(crate) now: Option<Node>,
}

/// By folder and name: a node with the hash of its content, or `None` for what had been deleted.
#[derive(Default)]
pub(crate) struct Baseline(BTreeMap<PathBuf, BTreeMap<OsString, Option<(Node, u64)>>>);

impl Baseline {
    pub(crate) fn rebase(&mut self) -> io::Result<()> {
        let (mut walk, mut records) = (Walk::below("/".as_ref()), Vec::new());
        while let Some(difference) = walk.next(self) {
            let Difference { path, now, .. } = difference?;
            let record = now.map(|node| hash(&path, node.kind).map(|hash| (node, hash)));
            records.push((record.transpose()?, path));
        }
        for (record, path) in records {
            if let (Some(folder), Some(name)) = (path.parent(), path.file_name()) {
                self.0.entry(folder.into()).or_default().insert(name.into(), record);
            }
        }
        Ok(())
    }

    /// For a file of ours that is about to go.
    pub(crate) fn forget(&mut self, path: &Path) {
        let folder = path.parent().and_then(|folder| self.0.get_mut(folder));
        folder.zip(path.file_name()).map(|(names, name)| names.remove(name));
    }

    fn record(&self, path: &Path) -> Option<Option<(Node, u64)>> {
        self.0.get(path.parent()?)?.get(path.file_name()?).copied()
    }
}

/// Gives the differences in order, a folder before what it holds.
pub(crate) struct Walk(Vec<Visit>);

/// The flags are about the folder above. A link in its place must not be followed.
struct Visit {
    path: PathBuf,
    is_in_image: bool,
    is_there: bool,
    /// Whether the upper layer no longer says all that may differ.
    is_replaced: bool,
}

impl Walk {
    /// `folder` is the root, or directly in it.
    pub(crate) fn below(folder: &Path) -> Self {
        Self(vec![Visit {
            path: folder.into(),
            is_in_image: true,
            is_there: true,
            is_replaced: false,
        }])
    }

    /// It can go on after an error, without what lies below that path.
    pub(crate) fn next(&mut self, baseline: &Baseline) -> Option<io::Result<Difference>> {
        loop {
            let visit = self.0.pop()?;
            if let Some(outcome) = self.compare(visit, baseline).transpose() {
                return Some(outcome);
            }
        }
    }

    fn compare(&mut self, visit: Visit, baseline: &Baseline) -> io::Result<Option<Difference>> {
        let path = visit.path;
        let [lower, upper] = [LOWER, UPPER].map(|layer| {
            PathBuf::from_iter([layer.as_ref(), path.strip_prefix("/").unwrap_or(&path)])
        });
        let in_image = if visit.is_in_image { Node::at(&lower)? } else { None };
        let record = baseline.record(&path);
        let before = record.map_or(in_image, |record| record.map(|(node, _)| node));
        let now = if visit.is_there { Node::at(&path)? } else { None };

        let [is_in_image, was_there, is_there] =
            [in_image, before, now].map(|node| node.is_some_and(|it| it.kind == Kind::Directory));
        if was_there || is_there {
            let is_replaced = visit.is_replaced
                || was_there != is_there
                || !is_in_image
                || sys::files::replaces_lower(&upper);
            let mut names: BTreeSet<OsString> =
                baseline.0.get(&path).into_iter().flat_map(|names| names.keys().cloned()).collect();
            for (folder, is_listed) in [
                (&upper, !is_replaced),
                (&lower, is_replaced && is_in_image),
                (&path, is_replaced && is_there),
            ] {
                if is_listed && let Some(entries) = if_there(fs::read_dir(folder))? {
                    names.extend(entries.flatten().map(|entry| entry.file_name()));
                }
            }
            let paths = names.iter().rev().map(|name| path.join(name));
            let paths =
                paths.filter(|path| NOT_COMPARED.iter().all(|other| path != Path::new(other)));
            self.0.extend(paths.map(|path| Visit { path, is_in_image, is_there, is_replaced }));
        }

        let is_same = before == now
            && match (now, record.flatten()) {
                (None, _) => true,
                (Some(node), Some((_, old))) => hash(&path, node.kind)? == old,
                (Some(node), None) => hash(&path, node.kind)? == hash(&lower, node.kind)?,
            };
        Ok((!is_same && path.parent().is_some()).then_some(Difference { path, before, now }))
    }
}

/// Opens what was a regular file a moment ago, and may be a FIFO or a link by now.
pub(crate) fn open_file(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)
}

fn hash(path: &Path, kind: Kind) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    match kind {
        Kind::Symlink => hasher.write(fs::read_link(path)?.as_os_str().as_bytes()),
        Kind::File => {
            let (mut file, mut buffer) = (open_file(path)?, [0; MAX_CHUNK]);
            while let count @ 1.. = file.read(&mut buffer)? {
                hasher.write(&buffer[..count]);
            }
        }
        Kind::Directory | Kind::Other => {}
    }
    Ok(hasher.finish())
}

fn if_there<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
