//! What is at a path, as far as a listing or a diff tells.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use oncevm_protocol::Kind;
use oncevm_protocol::saved_files::BaselineNode;

pub(super) const DEFAULT_MODE: u32 = 0o644;

#[derive(Clone, Copy)]
pub(super) struct Node {
    pub(super) kind: Kind,
    pub(super) mode: u32,
    pub(super) size: u64,
    pub(super) owner: [u32; 2],
    /// The device and inode of a file that has several names.
    pub(super) shared_inode: Option<[u64; 2]>,
}

impl Node {
    pub(super) fn of(metadata: &Metadata) -> Self {
        let (kind, size) = match metadata.file_type() {
            kind if kind.is_file() => (Kind::File, metadata.len()),
            kind if kind.is_dir() => (Kind::Directory, 0),
            kind if kind.is_symlink() => (Kind::Symlink, 0),
            _ => (Kind::Other, 0),
        };
        let has_other_names = kind == Kind::File && metadata.nlink() > 1;
        let shared_inode = has_other_names.then(|| [metadata.dev(), metadata.ino()]);
        let owner = [metadata.uid(), metadata.gid()];
        Self { kind, mode: metadata.mode() & 0o7777, size, owner, shared_inode }
    }

    pub(super) fn saved(self, hash: u64) -> BaselineNode {
        let kind = match self.kind {
            Kind::Directory => libc::S_IFDIR,
            Kind::Symlink => libc::S_IFLNK,
            Kind::File | Kind::Other => libc::S_IFREG,
        };
        BaselineNode { mode: kind | self.mode, owner: self.owner, size: self.size, hash }
    }

    pub(super) fn restored(BaselineNode { mode, owner, size, .. }: BaselineNode) -> Self {
        let kind = match mode & libc::S_IFMT {
            libc::S_IFDIR => Kind::Directory,
            libc::S_IFLNK => Kind::Symlink,
            _ => Kind::File,
        };
        Self { kind, mode: mode & 0o7777, size, owner, shared_inode: None }
    }

    /// What a diff compares, apart from the content.
    pub(super) fn key(self, with_owner: bool) -> impl Eq {
        (self.kind, self.mode, self.size, with_owner.then_some(self.owner))
    }

    /// A FIFO, socket or device counts as nothing.
    pub(super) fn at(path: &Path) -> io::Result<Option<Self>> {
        let node = if_exists(path.symlink_metadata())?.as_ref().map(Self::of);
        Ok(node.filter(|node| node.kind != Kind::Other))
    }
}

/// Opens what was a regular file a moment ago, and may be a FIFO or a link by now.
pub(super) fn open_file(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)
}

pub(super) fn require_regular(metadata: &Metadata) -> io::Result<()> {
    match Node::of(metadata).kind {
        Kind::File => Ok(()),
        Kind::Directory => Err(io::Error::new(ErrorKind::IsADirectory, "it is a directory")),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is a FIFO, a socket or a device")),
    }
}

pub(super) fn if_exists<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
