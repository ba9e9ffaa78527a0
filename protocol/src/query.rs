//! Questions about a running sandbox. Each is answered with a stream of frames.

use serde::{Deserialize, Serialize};

use crate::Tag;

/// The longest frame of an answer.
pub const MAX_ANSWER_FRAME: u32 = 256 << 10;

/// What to find out.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Query<'a> {
    /// The [`Details`] of a path, or with a depth those of all that is so many levels below it.
    Details(#[serde(with = "serde_bytes")] &'a [u8], u32),
    /// The user's home directory, as a string.
    Home,
    /// One [`Usage`].
    Usage,
    /// The [`FileEvent`]s that a watcher has collected, which it then forgets.
    Events {
        /// The request that started it.
        watcher: Tag,
        /// Whether the answer waits for the first, or for `StopWaiting`.
        waits: bool,
    },
}

/// All that is known of a file, a directory or a link.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Details {
    /// Relative to the path that was asked for.
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    /// Its type and its permissions, as `stat` gives them.
    pub mode: u32,
    /// Its length.
    pub size: u64,
    /// The names of its user and its group, or else their numbers.
    pub owner: [String; 2],
    /// In nanoseconds since 1970.
    pub modified: u64,
    /// For a link, the absolute path that it leads to, or its text if it leads nowhere.
    #[serde(with = "serde_bytes")]
    pub target: Vec<u8>,
    /// The mode of what a link leads to.
    pub target_mode: Option<u32>,
    /// Its extended attributes below `user.`, without that prefix.
    pub attributes: Vec<(String, String)>,
}

/// The guest's memory and writable space, in bytes.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// In all, in use, and caching files.
    pub memory: [u64; 3],
    /// In all, and in use.
    pub disk: [u64; 2],
}

/// A change in a directory that is watched.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEvent {
    /// Relative to that directory.
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    /// What happened to it.
    pub kind: FileEventKind,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileEventKind {
    /// It was made, or moved here.
    Created,
    /// Its content changed.
    Written,
    /// It was removed.
    Removed,
    /// It was moved away.
    Renamed,
    /// Its mode, owner, times or attributes changed.
    Attributes,
}
