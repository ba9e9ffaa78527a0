use serde::{Deserialize, Serialize};

use crate::session::{Reply, Request, Tag};

/// What the agent sets up at boot, before the snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The cap on the root's writable layer.
    pub writable_mib: u32,
    /// The cap on the user's processes and threads.
    pub processes: u32,
    /// The name of the source file in the workspace, if the image has a language.
    pub main_file: Option<String>,
    /// Files for [`crate::paths::RUNNER`], as name and text.
    pub runner_files: Vec<(String, String)>,
    /// What runs to its end before the runner starts, and may leave processes behind.
    pub start: Option<Program>,
    /// The runner to start and keep warm.
    pub runner: Option<Program>,
    /// Files, or folders of them, to read into the page cache.
    pub cached: Vec<String>,
    /// The user and the group that programs run as.
    pub user: [u32; 2],
    /// If the second disk is a volume for [`crate::paths::PACKAGES`], the links that lead into it.
    pub volume_links: Option<Vec<(String, String)>>,
    /// Whether the last disk takes what is written, in place of memory.
    pub has_scratch_disk: bool,
}

/// A process to start, as the unprivileged user and in the workspace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The program's name, which is looked up in `PATH`, and its arguments.
    pub arguments: Vec<String>,
    /// The whole environment.
    pub environment: Vec<(String, String)>,
}

/// A file that the host fills or asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JobFile {
    /// The source, in the workspace.
    Main,
    /// [`crate::paths::INPUTS`]
    Inputs,
    /// [`crate::paths::RESULT`]
    Result,
    /// [`crate::paths::ERROR`]
    Error,
    /// [`crate::paths::PROGRAM`]
    Program,
}

/// One of a program's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// From the host to the agent.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToGuest<'a> {
    /// Reseeds the kernel's generator. It is the first message to every clone.
    Seed([u8; 32]),
    /// The clone is about to wait in a pool, so it does now what would fall to its job, and answers
    /// with [`ToHost::Ready`].
    Prepare {
        /// Whether to cue the runner to run through a job's code.
        rehearse: bool,
    },
    /// Appends to a file.
    Append(JobFile, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Removes the empty source file, for a job that has no source.
    NoSource,
    /// Runs a program. Another may follow its [`ToHost::Exit`].
    Start(#[serde(borrow)] Start<'a>),
    /// More of the program's standard input.
    Stdin(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The end of it.
    StdinEnd,
    /// Starts a runner that the settings left out, and answers with [`ToHost::Ready`].
    WarmUp(Program),
    /// From here on the agent takes only requests and seeds.
    OpenSession {
        /// The time, in nanoseconds since 1970.
        now: u64,
        /// Whether the warm runner stays, for a job or for cells.
        keeps_runner: bool,
        /// Whether the source file stays.
        keeps_source: bool,
    },
    /// A request in a session.
    Request(Tag, #[serde(borrow)] Request<'a>),
}

/// How to run a program.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start<'a> {
    /// The time, in nanoseconds since 1970.
    pub now: u64,
    /// The process to start. `None` hands the job to the runner that is already warm.
    pub program: Option<Program>,
    /// For a runner: the job, which it reads from descriptor 3.
    pub description: Option<&'a str>,
    /// Whether [`ToGuest::Stdin`] follows. If not, the input ends at once.
    pub has_stdin: bool,
    /// The agent drops what each output has beyond this many bytes.
    pub output_bytes: u64,
    /// A file to send back if the program succeeds, and the most bytes to send of it.
    pub collect: Option<(JobFile, u64)>,
}

/// From the agent to the host. None of it can be trusted.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToHost<'a> {
    /// The guest is set up or prepared, and about to be idle.
    Ready,
    /// The program wrote this.
    Output(Stream, #[serde(with = "serde_bytes")] &'a [u8]),
    /// The next part of a file that the program left.
    File(JobFile, #[serde(with = "serde_bytes")] &'a [u8]),
    /// The program has ended, and all its output has been sent.
    Exit(Exit),
    /// The agent cannot go on.
    Failure(&'a str),
    /// The kernel has booted. It is the agent's first message, and no clone sends it.
    Booted,
    /// The answer to a request.
    Reply(Tag, #[serde(borrow)] Reply<'a>),
}

/// How a program went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// What ended it.
    pub ending: Ending,
    /// The largest resident set of the program or a child that it waited for.
    pub peak_memory_bytes: u64,
}

/// What ended a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
    /// The guest's kernel killed one of its processes for want of memory.
    OutOfMemory,
}
