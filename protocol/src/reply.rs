use serde::{Deserialize, Serialize};

/// What the agent answers. None of it can be trusted.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply<'a> {
    /// Final: it is done.
    Done,
    /// Final: it failed, with this `errno` and message.
    Failed(i32, &'a str),
    /// Final: a read has ended, but had to leave something out.
    Incomplete,
    /// Final: what a background process has done since the offsets that were asked for.
    Progress {
        /// More of its standard output, or of its terminal's.
        #[serde(with = "serde_bytes")]
        stdout: &'a [u8],
        /// More of its standard error.
        #[serde(with = "serde_bytes")]
        stderr: &'a [u8],
        /// How many bytes of each output were dropped before these.
        dropped: [u64; 2],
        /// How it ended, once all its output has been given.
        exit: Option<Exit>,
    },
    /// The next bytes of a stream.
    Data(Channel, #[serde(with = "serde_bytes")] &'a [u8]),
    /// The [`Channel::Display`] data since the last one is a whole display.
    EndOfDisplay,
    /// The program has ended. This does not wait for credit, so output may follow it.
    Exit(Exit),
    /// The connection is open.
    Connected,
    /// Final: the process has this ID, which is zero if it could not be started.
    Spawned(u32),
}

impl Reply<'_> {
    /// What a reply costs beyond its data, so that a window holds a bounded number of them.
    pub const OVERHEAD: u32 = 128;

    /// The credit that it uses, or `None` if it is final. The agent sends while it has any credit, so
    /// it may overdraw by one reply and an exit.
    pub fn cost(&self) -> Option<u32> {
        match self {
            Self::Done
            | Self::Failed(..)
            | Self::Incomplete
            | Self::Progress { .. }
            | Self::Spawned(_) => None,
            Self::Data(_, bytes) => {
                Some(u32::try_from(bytes.len()).unwrap_or(u32::MAX).saturating_add(Self::OVERHEAD))
            }
            Self::EndOfDisplay | Self::Exit(_) | Self::Connected => Some(Self::OVERHEAD),
        }
    }
}

/// What [`Reply::Data`] is a part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
    /// [`crate::paths::DISPLAY`]
    Display,
    /// The [`crate::ResultFile`] that was asked for.
    Result,
    /// [`crate::paths::ERROR`]
    Error,
    /// What was read from files or from a connection.
    Bytes,
    /// A whole request on [`crate::paths::CALLS`].
    Call,
    /// The `HOST:PORT` that a program is connecting to.
    Destination,
    /// A name that a program is looking up.
    Lookup,
}

/// How a program ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// What ended it.
    pub ending: Ending,
    /// The largest resident set of the program or a child that it waited for.
    pub peak_memory_bytes: u64,
    /// If it was waiting in the snapshot, what a cold start would have left resident. Its peak then
    /// also counts memory that was only mapped ahead.
    pub base_memory_bytes: Option<u64>,
}

impl Exit {
    /// For a program that was not waiting in the snapshot.
    pub const fn new(ending: Ending, peak_memory_bytes: u64) -> Self {
        Self { ending, peak_memory_bytes, base_memory_bytes: None }
    }
}

/// What ended a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
    /// The guest's kernel killed one of its processes for lack of memory.
    OutOfMemory,
}
