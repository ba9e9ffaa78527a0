use serde::{Deserialize, Serialize};

use crate::Tag;

/// What to read: a file's bytes, or else frames of [`Entry`], each followed by its content.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source<'a> {
    /// A regular file.
    File(#[serde(with = "serde_bytes")] &'a [u8]),
    /// A directory's entries, without content.
    Directory(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Everything below a directory.
    Tree(#[serde(with = "serde_bytes")] &'a [u8]),
    /// What differs from the baseline, with content up to this many bytes in all.
    Diff(u64),
    /// The same after all of the user's processes have been killed. If it names a program, it first
    /// waits for that one's end.
    FinalDiff(u64, Option<Tag>),
    /// A final diff for an image. Another owner is a change too, and a file that was sent before
    /// under another name has that name as its target, and no content.
    Layer(u64),
}

/// What to do to a path.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PathEdit<'a> {
    /// With its parents. It fails if the path exists.
    CreateDirectory,
    /// Renames it, and makes the destination's parents.
    MoveTo(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Sets these extended attributes below `user.`.
    SetAttributes(Vec<(String, String)>),
}

/// A file, directory or link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<'a> {
    /// Absolute.
    #[serde(with = "serde_bytes")]
    pub path: &'a [u8],
    /// For what was deleted, what it was.
    pub kind: Kind,
    /// The permission bits. In a `Put`, `None` is the default, or those of the file it replaces.
    pub mode: Option<u32>,
    /// The user and the group. A `Put` ignores them.
    pub owner: [u32; 2],
    /// A link's target.
    #[serde(with = "serde_bytes")]
    pub target: &'a [u8],
    /// A file's length. In a `Put`, zero if it is not known.
    pub size: u64,
    /// Whether `size` bytes follow.
    pub has_content: bool,
    /// In a diff, what happened to it.
    pub change: Option<Change>,
    /// In a final diff, whether a process was killed while it was writing this.
    pub is_unfinished: bool,
}

impl<'a> Entry<'a> {
    /// A regular file to put, with the default mode.
    pub fn file(path: &'a [u8], size: u64) -> Self {
        Self {
            path,
            kind: Kind::File,
            mode: None,
            owner: [0, 0],
            target: &[],
            size,
            has_content: false,
            change: None,
            is_unfinished: false,
        }
    }
}

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A FIFO, socket or device. Only [`Source::Directory`] lists these.
    Other,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// The baseline has nothing there.
    Added,
    /// It has another kind, mode, content or target.
    Modified,
    /// Nothing is there now.
    Deleted,
}
