//! Hooks, listeners and cancellation for a run in progress.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{fmt, io};

use crate::result::displays::{DisplayData, DisplayListener};
use crate::result::output::{Chunk, Listener};
use crate::{Cancel, Mode};

pub(crate) type StartHook<'a> = Box<dyn FnOnce(&Admitted<'_>) -> io::Result<()> + Send + 'a>;

/// A job that has a VM and is about to be sent to it, with the limits that apply.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Admitted<'a> {
    /// The run's id.
    pub id: &'a str,
    /// The image's digest.
    pub image: &'a str,
    /// The image's name.
    pub image_name: &'a str,
    /// The digest of the volume that holds its packages.
    pub volume: Option<&'a str>,
    /// The packages that it asked for.
    pub packages: &'a [String],
    /// The names of its grants, or of its sandbox's.
    pub grants: &'a [String],
    /// The id of the sandbox that it runs in.
    pub sandbox: Option<&'a str>,
    /// How the code is run.
    pub mode: Mode,
    /// The source.
    pub code: Option<&'a [u8]>,
    /// The function that will be called.
    pub entrypoint: Option<&'a str>,
    /// The program's arguments.
    pub args: &'a [String],
    /// Who runs it, if not the image's user.
    pub user: Option<&'a str>,
    /// The working directory that it asked for, or its sandbox's.
    pub cwd: Option<&'a str>,
    /// The job's labels.
    pub labels: &'a BTreeMap<String, String>,
    /// The limit on wall time.
    pub wall_time: Duration,
    /// The limit on CPU time.
    pub cpu_time: Option<Duration>,
    /// The limit on compile time.
    pub compile_time: Duration,
    /// The limit on the program's memory.
    pub memory_mib: Option<u32>,
    /// The limit on each output stream.
    pub output_bytes: u64,
    /// For each case of a batch, the arguments that it adds. A run has no cases.
    pub case_args: &'a [&'a [String]],
}

/// Live input, live output and cancellation, for [`crate::Executor::run_attached`].
#[derive(Default)]
pub struct Attach<'a> {
    pub(crate) stdin: Option<BorrowedFd<'a>>,
    pub(crate) listener: Option<Listener<'a>>,
    pub(crate) on_display: Option<DisplayListener<'a>>,
    pub(crate) on_start: Option<StartHook<'a>>,
    pub(crate) discards_output: bool,
    pub(crate) keeps_result_as_text: bool,
    pub(crate) cancel: Option<Cancel>,
    pub(crate) diffs_after_cancel: bool,
}

impl<'a> Attach<'a> {
    /// Starts with nothing attached.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the caller exchanges input or output with the program while it runs.
    pub(crate) fn is_live(&self) -> bool {
        self.stdin.is_some() || self.listener.is_some() || self.on_display.is_some()
    }

    /// Forwards `source` to the program as data arrives, after the job's own standard input. The
    /// run does not wait for its end-of-file.
    pub fn stdin(self, source: &'a impl AsFd) -> Self {
        Self { stdin: Some(source.as_fd()), ..self }
    }

    /// Calls `listener` with output as it arrives. A slow listener slows the program, whose limits
    /// still apply.
    pub fn on_output(self, listener: impl FnMut(Chunk<'_>) + Send + 'a) -> Self {
        Self { listener: Some(Box::new(listener)), ..self }
    }

    /// Calls `listener` with each display, in all its formats, in order with the output.
    pub fn on_display(self, listener: impl FnMut(&[DisplayData]) + Send + 'a) -> Self {
        Self { on_display: Some(Box::new(listener)), ..self }
    }

    /// Calls `hook` before the job is sent to the guest. If it fails, the job does not run.
    pub fn on_start(self, hook: impl FnOnce(&Admitted<'_>) -> io::Result<()> + Send + 'a) -> Self {
        Self { on_start: Some(Box::new(hook)), ..self }
    }

    /// Leaves output out of the [`crate::Run`]. Output is then limited only if the job sets a
    /// limit.
    pub fn discard_output(self) -> Self {
        Self { discards_output: true, ..self }
    }

    /// Leaves [`crate::Run::result`] empty. The result is then only in [`crate::Run::result_json`]
    /// and the response, takes far less memory, and may hold more than a million values.
    pub fn result_as_text(self) -> Self {
        Self { keeps_result_as_text: true, ..self }
    }

    /// Ends the run as [`crate::Status::Cancelled`] when `cancel` fires. A cell in a sandbox is
    /// interrupted, and keeps its variables.
    pub fn cancel(self, cancel: &Cancel) -> Self {
        Self { cancel: Some(cancel.clone()), ..self }
    }

    /// Makes cancelling kill only the program, as a limit does, so that the command still gets a
    /// diff.
    #[doc(hidden)]
    pub fn diff_after_cancel(self, is_wanted: bool) -> Self {
        Self { diffs_after_cancel: is_wanted, ..self }
    }
}

impl fmt::Debug for Attach<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Attach").field("stdin", &self.stdin).finish_non_exhaustive()
    }
}
