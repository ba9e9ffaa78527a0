//! A session: requests that may overlap, each with one reply.
//!
//! The agent sends nothing that was not asked for, so a slow reader of one process or file holds up
//! no other, and the host never has more to keep than one reply for each request.

use serde::{Deserialize, Serialize};

use crate::{Exit, Program};

/// Pairs a reply with its request. A request with [`NO_REPLY`] gets none.
pub type Tag = u32;
/// See [`Tag`].
pub const NO_REPLY: Tag = 0;

/// The most of each output that one [`Reply::Progress`] has.
pub const MAX_PROGRESS: usize = crate::MAX_CHUNK / 2;

/// What the host asks for. It chooses the numbers of processes, readers and connections.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request<'a> {
    /// Begins a series of `Put`s that is undone unless its `Commit` succeeds.
    Stage,
    /// Makes a file, folder or link as the user, with its parents. A failure shows at `Check`.
    Put(#[serde(borrow)] Entry<'a>),
    /// Appends to the file that was put last.
    PutData(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Fails if a `Put` of this series has.
    Check,
    /// Ends a series of `Put`s, and fails as `Check` does.
    Commit,
    /// Ends a series of `Put`s that the host cannot finish.
    Abort,
    /// Removes a file, a link, or a folder with all that it holds.
    Remove(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Makes the files as they are now the baseline of a diff.
    Rebase,
    /// Opens a reader, and answers as `Next` does.
    Read(u32, #[serde(borrow)] Source<'a>),
    /// The answer is [`Reply::Bytes`].
    Next(u32),
    /// Drops a reader before its end.
    Close(u32),
    /// Starts a process. One that cannot be run ends at once, as in a shell.
    Spawn(u32, #[serde(borrow)] Spawn<'a>),
    /// The answer is [`Reply::Progress`] or [`Reply::Display`], once there is any.
    Poll(u32),
    /// The answer is [`Reply::Progress`], with output that the agent still keeps afterwards.
    ReadOutput {
        /// The process.
        process: u32,
        /// Where to start in each output.
        offsets: [u64; 2],
        /// Whether the answer waits until there is output or an exit.
        waits: bool,
    },
    /// Answers the `ReadOutput` with this tag now, if it still waits for this process.
    StopWaiting(u32, Tag),
    /// Its answer follows those to all polls that have news.
    Sync,
    /// The answer comes when the process has room for more.
    Input(u32, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Ends its standard input.
    EndInput(u32),
    /// Signals its process group.
    Signal(u32, u8),
    /// Gives its terminal these columns and rows.
    Resize(u32, [u16; 2]),
    /// Drops what is known of it, and answers its requests that wait.
    Forget(u32),
    /// The answer comes when every process of the user's is gone. Its `Bytes` are the paths that
    /// they were writing, each followed by a NUL.
    KillAll,
    /// After its answer no process runs and nothing is sent until `Thaw`, so a snapshot splits no
    /// frame, and a copy draws no random number before its seed has come.
    Freeze,
    /// Sets the time, in nanoseconds since 1970.
    Thaw {
        /// The time.
        now: u64,
        /// If so, the requests that wait were the original's, and are dropped, and every thread
        /// gets `SIGURG`, at which a runner renews its generators.
        is_copy: bool,
    },
    /// Listens on this port of the guest's loopback.
    Listen(u16),
    /// Numbers the next connection there that has something to say, and answers as `Receive` does.
    Accept(u32),
    /// Connects to this port of the guest's loopback.
    Connect(u32, u16),
    /// The answer is [`Reply::Bytes`], once the connection has any. At its end there are none.
    Receive(u32),
    /// The answer comes when the connection has taken all of them.
    Send(u32, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Lets the other end read an end-of-file, after all that was sent.
    EndSending(u32),
    /// The same, and drops what is known of it, and answers its requests that wait.
    HangUp(u32),
}

/// How to start a process.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn<'a> {
    /// `None` hands the job to the runner that is warm.
    pub program: Option<Program>,
    /// For a runner: the job.
    pub description: Option<&'a str>,
    /// Whether input follows. If not, it ends at once.
    pub has_stdin: bool,
    /// Columns and rows, if it gets a terminal and not pipes.
    pub terminal: Option<[u16; 2]>,
    /// What each output has beyond this is dropped, and the process waits for a slow reader. With
    /// `None` it never waits, and the oldest of what is unread is dropped.
    pub output_bytes: Option<u64>,
    /// Whether to remove the last job's result and error report first.
    pub is_job: bool,
    /// Whether it ends when any process is killed for want of memory.
    pub is_alone: bool,
    /// What a runner may say while it has this job.
    pub dialogue: Option<Dialogue>,
}

/// What a runner says through [`crate::paths::NOTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialogue {
    /// That it has a display.
    Displays,
    /// That too, and that the cell has ended. It then waits for another, which it gets in place of
    /// that one's `program`.
    Cell,
}

/// What a reader gives: a file's bytes, or else frames of [`Entry`], each followed by its content.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source<'a> {
    /// A regular file.
    File(#[serde(with = "serde_bytes")] &'a [u8]),
    /// What a folder holds, without content.
    Folder(#[serde(with = "serde_bytes")] &'a [u8]),
    /// All below a folder.
    Tree(#[serde(with = "serde_bytes")] &'a [u8]),
    /// What differs from the baseline, with content up to this many bytes in all.
    Diff(u64),
}

/// A file, folder or link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry<'a> {
    /// Absolute.
    #[serde(with = "serde_bytes")]
    pub path: &'a [u8],
    /// For what was deleted, what it was.
    pub kind: Kind,
    /// The permission bits. In a `Put`, `None` is the usual ones, or those that it has.
    pub mode: Option<u32>,
    /// A link's target.
    #[serde(with = "serde_bytes")]
    pub target: &'a [u8],
    /// A file's length.
    pub size: u64,
    /// Whether `size` bytes follow.
    pub has_content: bool,
    /// In a diff, what happened to it.
    pub change: Option<Change>,
}

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A regular file.
    File,
    /// A folder.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A FIFO, socket or device. Only [`Source::Folder`] lists these.
    Other,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// The baseline has nothing there.
    Added,
    /// Its kind, mode, content or target is another.
    Modified,
    /// Nothing is there now.
    Deleted,
}

/// What the agent answers. None of it can be trusted.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply<'a> {
    /// It is done.
    Done,
    /// It failed, with this `errno` and message.
    Failed(i32, &'a str),
    /// A reader's next bytes. After the last it says whether nothing had to be left out.
    Bytes(#[serde(with = "serde_bytes")] &'a [u8], Option<bool>),
    /// What a process has done since the last poll, or since the offsets that were asked for.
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
    /// All its earlier output has been given, and it waits for the next poll while the host reads
    /// [`crate::paths::DISPLAY`].
    Display,
}
