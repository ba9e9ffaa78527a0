//! Places in the guest that the host, the agent and the runners agree on.

use std::borrow::Cow;

/// In the initramfs: one frame that holds the [`crate::Settings`].
pub const SETTINGS: &str = "/settings";
/// The program's working directory.
pub const WORKSPACE: &str = "/workspace";
/// The user's home.
pub const HOME: &str = "/home/user";
/// The directory that holds the language's runner.
pub const RUNNER: &str = "/run/oncevm/runner";
/// The directory of the files below, which the user owns.
pub const JOB: &str = "/run/oncevm/job";
/// A function's inputs as JSON, or a cell's source.
pub const INPUTS: &str = "/run/oncevm/job/inputs";
/// The standard input of a batch's case.
pub const STDIN: &str = "/run/oncevm/job/stdin";
/// Where a function's result goes, as JSON.
pub const RESULT: &str = "/run/oncevm/job/result";
/// Where a runner describes an uncaught exception, as JSON or as text.
pub const ERROR: &str = "/run/oncevm/job/error";
/// What a compiler made of the source.
pub const PROGRAM: &str = "/run/oncevm/job/program";
/// What a runner has to show: for each form of it, a line `MIME LENGTH` and so many bytes.
pub const DISPLAY: &str = "/run/oncevm/job/display";
/// A FIFO for a runner's lines: `display`, or a cell's exit code, peak memory and short result.
pub const NOTES: &str = "/run/oncevm/job/notes";
/// A FIFO that gets a byte when a display has been sent.
pub const SEEN: &str = "/run/oncevm/job/seen";
/// A FIFO that gets a byte, or `=` and a short source, for each cell but a runner's first.
pub const NEXT_CELL: &str = "/run/oncevm/job/next";
/// An abstract Unix socket for short calls of host functions. Each packet is one HTTP request, and
/// the connection stays open for the next.
pub const CALLS: &str = "oncevm-calls";
/// The output of the image's start command, and of what that left running.
pub const START_LOG: &str = "/run/oncevm/start.log";
/// Where a dependency volume is mounted.
pub const PACKAGES: &str = "/opt/packages";
/// It has a directory like [`JOB`] for each further context.
pub const CONTEXTS: &str = "/run/oncevm/contexts";

/// What a further context has in place of [`JOB`].
pub fn context_directory(context: u32) -> String {
    format!("{CONTEXTS}/{context}")
}

/// A context's counterpart of a file in [`JOB`], which is context zero's.
pub fn in_context(context: u32, path: &str) -> Cow<'_, str> {
    match context {
        0 => path.into(),
        _ => path.replacen(JOB, &context_directory(context), 1).into(),
    }
}
