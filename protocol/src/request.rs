use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::query::Query;
use crate::{Entry, PathEdit, Program, Source, Tag};

/// What the host asks for. Unless it says otherwise, the only reply is `Done` or `Failed`.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request<'a> {
    /// A new key for the kernel's generator, and entropy for its later keys. It is the first request
    /// to every clone.
    Seed([[u8; 32]; 2]),
    /// Sets the clock, in nanoseconds since 1970.
    SetTime(u64),
    /// The clone is about to wait in a pool, so it does now what would otherwise delay its job.
    Prepare {
        /// Whether the runner runs through a job's code.
        warms_up: bool,
    },
    /// Starts a runner that the settings left out. Anything that it prints is streamed.
    StartRunner(Program),
    /// Frees what was kept ready for a single job.
    OpenSandbox {
        /// Whether the warm runner stays, for cells.
        keeps_runner: bool,
    },
    /// Gives the workspace to this `USER[:GROUP]`, as whom files are accessed from now on.
    SetUser(&'a str),
    /// Does nothing. Its reply shows that earlier requests have been handled.
    Sync,
    /// Lets the stream with this tag send so much more, as [`crate::Reply::cost`] counts.
    Credit(Tag, u32),
    /// Drops a process, reader or connection, and answers its requests that are still open. A
    /// connection first gets what was sent to it. A process is not killed. For a `ReadOutput` that
    /// waits, it brings the reply now.
    Close(Tag),

    /// Begins a series of `Put`s that is undone unless it is committed.
    Stage,
    /// `Stage`, as this user. If there is none such, that shows at `Check`.
    StageAs(&'a str),
    /// Makes a file, directory or link as the user, with its parents. A failure shows at `Check`.
    Put(#[serde(borrow)] Entry<'a>),
    /// Appends to the file that was put last.
    PutData(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Fails if a `Put` of this series has.
    Check,
    /// Ends a series of `Put`s, and fails as `Check` does.
    Commit,
    /// Ends a series of `Put`s that the host cannot finish.
    Abort,
    /// Removes a file, a link, or a directory with all that it holds.
    Remove(#[serde(with = "serde_bytes")] &'a [u8]),
    /// `Remove`, as this user.
    RemoveAs(&'a str, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Makes the files as they are now the baseline of a diff.
    Rebase,
    /// Streams `Data`, and ends with `Done` or `Incomplete`.
    Read(#[serde(borrow)] Source<'a>),
    /// `Read`, as this user.
    ReadAs(&'a str, #[serde(borrow)] Source<'a>),

    /// Runs a program, and streams its output, displays, exit and result.
    Run(#[serde(borrow)] Run<'a>),
    /// Starts a process in the background, and replies `Spawned`. The agent keeps the end of its output.
    Spawn(Program, Spawn),
    /// The reply is `Progress`, with output of a background process that can be read again.
    ReadOutput {
        /// The process.
        process: Tag,
        /// Where to start in each output.
        offsets: [u64; 2],
        /// Whether the reply waits until there is output or an exit.
        waits: bool,
    },
    /// More standard input. The reply comes when the process has taken it.
    Input(Tag, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Ends its standard input.
    EndInput(Tag),
    /// Signals its process group. It fails if the process has ended.
    Signal(Tag, u8),
    /// Gives its terminal these columns and rows.
    Resize(Tag, [u16; 2]),

    /// After its reply no process runs and nothing is sent until `Thaw`. So a snapshot splits no
    /// frame, and a copy draws no random number before its seed has come.
    Freeze,
    /// Lets the processes run again.
    Thaw {
        /// If so, the open requests were the original's, and are dropped. Every thread gets
        /// `SIGURG`, at which a runner renews its generators.
        is_copy: bool,
    },

    /// Takes connections and lookups for the host. It comes again whenever the grants may have changed.
    Listen {
        /// The gateway's, on the guest's loopback. The agent also listens on [`crate::paths::CALLS`].
        port: u16,
        /// With egress, the servers on the host's loopback that it allows. Port 0 is every port.
        egress: Option<Vec<SocketAddr>>,
    },
    /// Refuses them from now on, in a copy that has no grants.
    StopListening,
    /// Waits for a lookup, a connection to another machine, or one to the gateway that has sent
    /// something. Streams what it sends, and ends at its EOF.
    Accept,
    /// Lets a lookup or a connection to another machine succeed. `Close` alone makes it fail.
    Admit(Tag),
    /// Like `Close`, but the other end reads an error in place of an EOF.
    Reset(Tag),
    /// Connects to this port of the guest's loopback. Streams `Connected`, and then as `Accept` does.
    Connect(u16),
    /// The reply comes when the connection has taken all of these bytes.
    Send(Tag, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Lets the other end read an EOF, after all that was sent.
    EndSending(Tag),
    /// Like `Freeze`, but first flushes any scratch disk, and streams the [saved
    /// files](crate::saved_files) as `Data`.
    SaveFiles,

    /// The VM is about to be saved, and each clone of it then runs one case of a batch. A case puts
    /// its standard input in [`crate::paths::STDIN`].
    PrepareBatch(Batch),
    /// Ends this program as [`crate::Ending::OutOfMemory`] if its processes hold more than `limit`.
    CheckMemory {
        /// The program.
        process: Tag,
        /// In bytes.
        limit: u64,
        /// How many bytes of the VM's memory have been written since the program started.
        written: u64,
    },

    /// Changes [`Spawn::holds_output`].
    HoldOutput(Tag, bool),
    /// Streams the answer as `Read` does. Here and below, `None` is the VM's user.
    Ask(Option<&'a str>, #[serde(borrow)] Query<'a>),
    /// Changes a path.
    Edit(Option<&'a str>, #[serde(with = "serde_bytes")] &'a [u8], #[serde(borrow)] PathEdit<'a>),
    /// Starts a watcher of a directory, and if the flag is set of all below it.
    Watch(Option<&'a str>, #[serde(with = "serde_bytes")] &'a [u8], bool),
    /// Stops that watcher.
    Unwatch(Tag),
    /// Answers that request if it still waits for events. Unlike `Close`, it cuts no answer short.
    StopWaiting(Tag),
    /// Prepares a further context for the cells that this program will run.
    OpenContext(u32, Program),
    /// Kills a context's interpreter. Its next cell starts another.
    ResetContext {
        /// Zero is the image's own.
        context: u32,
        /// Whether there are no more cells.
        removes: bool,
    },
}

/// How to start a background process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// The columns and rows of its terminal, if it has one.
    pub terminal: Option<[u16; 2]>,
    /// Whether its standard input is `/dev/null`.
    pub lacks_stdin: bool,
    /// Whether it waits when much of its output is unread. Otherwise the oldest is dropped.
    pub holds_output: bool,
}

impl Request<'_> {
    /// The first credit of a stream.
    pub const WINDOW: u32 = 256 << 10;

    /// The credit that its stream of replies starts with. Zero if it has only a final reply.
    pub fn window(&self) -> u32 {
        match self {
            Self::StartRunner(_)
            | Self::SaveFiles
            | Self::Read(_)
            | Self::ReadAs(..)
            | Self::Ask(..)
            | Self::Run(_)
            | Self::Accept
            | Self::Connect(_) => Self::WINDOW,
            _ => 0,
        }
    }
}

/// How to run a program. One that cannot be started ends at once, as in a shell.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run<'a> {
    /// Whether to `Commit` first. If that fails, nothing is started.
    pub commits: bool,
    /// Whether to `Rebase` first, likewise.
    pub rebases: bool,
    /// `None` hands the job to the warm runner.
    pub program: Option<Program>,
    /// For a runner: the job, which it reads from descriptor 3. A cell may leave this and `program`
    /// out. It then fails with `ENOENT` unless the runner of an earlier cell is still there.
    pub description: Option<&'a str>,
    /// For a runner: what it may report while it has this job.
    pub runner_mode: Option<RunnerMode>,
    /// The context that runs a cell. Zero is the image's own.
    pub context: u32,
    /// A cell's source, unless that has been put in [`crate::paths::INPUTS`].
    #[serde(borrow, with = "serde_bytes")]
    pub cell: Option<&'a [u8]>,
    /// Whether the program gets a copy of the reserved source in its [`Program::directory`]. The
    /// copy is removed with the source.
    pub copies_source: bool,
    /// Whether `Input` follows. If not, standard input ends at once.
    pub has_stdin: bool,
    /// The agent drops what each output has beyond this many bytes.
    pub output_bytes: u64,
    /// The same for all displays together.
    pub display_bytes: u64,
    /// A file to send if the program succeeds, and the maximum number of its bytes to send.
    pub result: Option<(ResultFile, u64)>,
    /// Whether it may leave a result or an error report. The last job's are then removed first.
    pub is_job: bool,
    /// Whether the VM is its own, so that it ends when any process is killed for lack of memory.
    pub owns_vm: bool,
}

/// What the cases of a batch have in common.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// What runs a case.
    pub start: CaseStart,
    /// While each of a case's outputs has fewer bytes than this, they are sent only after its exit.
    pub held_bytes: u64,
}

/// What runs the cases of a batch.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CaseStart {
    /// The warm runner.
    Runner {
        /// Whether it is first told of the batch.
        takes_batches: bool,
    },
    /// This program, which is started now and waits as a runner does. If it does not, each case
    /// starts its own.
    Preloaded(Program),
    /// The program that each case starts.
    Cold,
}

/// What a runner reports through [`crate::paths::NOTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunnerMode {
    /// That it has a display.
    Displays,
    /// That too, and that the cell has ended. It then waits for the next cell, which it runs in
    /// place of that request's `program`.
    Cell,
}

/// The file that a successful program leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResultFile {
    /// [`crate::paths::RESULT`]
    Value,
    /// [`crate::paths::PROGRAM`]
    Program,
}
