//! Runs untrusted code in a fresh microVM that is used once.
//!
//! ```
//! use oncevm_executor::{Executor, Job, Status};
//!
//! let executor = Executor::builder().start()?;
//! let run = executor.run(Job::new("python", "print(6 * 7)"))?;
//! assert_eq!((run.status, run.stdout.as_str()), (Status::Ok, "42\n"));
//! # Ok::<(), oncevm_executor::Error>(())
//! ```
//!
//! [`Executor::run`] fails only if the request is refused or the host fails. Whatever the code or
//! its guest does is reported in the [`Run`].

mod attach;
mod catalog;
mod conversation;
mod error;
mod executor;
mod golden;
mod instance;
mod job;
mod json;
mod outcome;
mod output;
mod plan;
mod reaper;
mod run;
mod watch;

pub use attach::{Attach, Cancel};
pub use error::Error;
pub use executor::{Builder, Executor};
pub use job::{Ceilings, Job, Mode};
pub use oncevm_image::Progress;
pub use output::{Chunk, Stream};
pub use run::{Run, RunError, Status, Usage};

/// What the project's own benchmarks need. It may change in any release.
#[doc(hidden)]
pub mod unstable {
    pub use crate::golden::Blueprint;
    pub use crate::plan::opening_frames;
}
