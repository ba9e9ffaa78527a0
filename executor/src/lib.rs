//! Runs untrusted code in a fresh microVM that is used once.
//!
//! ```
//! use oncevm_executor::{Executor, Job};
//! use serde_json::json;
//!
//! let executor = Executor::builder().warm("python", 4).start()?;
//! let job = Job::new("python", "def handler(inputs): return inputs['n'] * 2");
//! let run = executor.run(job.inputs(json!({"n": 21})))?;
//! assert_eq!(run.result, Some(json!(42)));
//! # Ok::<(), oncevm_executor::Error>(())
//! ```
//!
//! [`Executor::run`] fails only if the request is refused or the host fails. Whatever the code or
//! its guest does is reported in the [`Run`].
//!
//! The methods block. The feature `tokio` adds `_async` versions of them, and `stream`.

mod admission;
#[cfg(feature = "tokio")]
mod asynchronous;
mod batch;
mod ceilings;
mod error;
mod event;
mod executor;
#[cfg(any(test, fuzzing))]
mod fuzzing;
mod guest;
mod image_build;
mod images;
mod job;
mod json;
mod pool;
mod prepared;
mod progress;
mod project;
mod random;
mod result;
mod sandbox;
mod saved;
mod scheduler;
mod shared;
mod stats;
mod surface;
mod text;
mod vm;

pub use admission::quota::Quota;
#[cfg(feature = "tokio")]
pub use asynchronous::{AsyncPort, RunEvent, RunStream};
pub use batch::{Batch, BatchAttach, BatchRun, Case, CaseRun, Compare, Difference, Verdict};
pub use ceilings::Ceilings;
pub use error::Error;
pub use event::Cancel;
pub use executor::Executor;
pub use executor::builder::Builder;
pub use image_build::ImageBuild;
pub use images::catalog::ImageInfo;
pub use job::attach::{Admitted, Attach};
pub use job::{Job, Machine, Mode};
pub use oncevm_grants::{
    Call, Egress, Grant, GrantError, Holder, Network, Proxy, Secret, Stage, Upstream, Use,
};
pub use oncevm_image::{BuildStep, Progress, Silent};
pub use project::Project;
pub use result::changes::{Change, ChangeKind, Changes, FileKind};
pub use result::displays::DisplayData;
pub use result::output::{Chunk, Stream};
pub use result::run::{Run, RunError, Status, Usage};
pub use sandbox::{
    Attachment, Checkpoint, Context, ContextSpec, Edit, FileDetails, FileEvent, FileEventKind,
    FileInfo, Lines, OutputOffset, PackageManager, Port, Process, ProcessOutput, Sandbox,
    SandboxSpec, SandboxUsage,
};
pub use saved::SavedSandbox;
pub use stats::{PoolStats, Stats};
pub use vm::confinement::Layer;

/// Internals for oncevm's own command, service and benchmarks. They may change in any release.
#[doc(hidden)]
pub mod unstable {
    pub use oncevm_grants::Broker;
    pub use oncevm_protocol::Spawn;

    pub use crate::admission::shares::{Share, Shares};
    #[cfg(feature = "schema")]
    pub use crate::batch::BatchRequest;
    pub use crate::batch::{BatchResponse, CaseResponse};
    pub use crate::executor::builder::SOFTWARE_KVM_WARNING;
    #[cfg(any(test, fuzzing))]
    pub use crate::fuzzing::check_replies;
    pub use crate::images::golden::SnapshotSpec;
    pub use crate::images::owned::owned_image_name;
    pub use crate::job::{Request, bounded, decode_base64, parse};
    pub use crate::pool::{WorkingSet, run_on_channel};
    pub use crate::random::seed;
    pub use crate::result::displays::DisplayJson;
    pub use crate::result::run::Response;
    pub use crate::sandbox::{PAUSED, SandboxRequest};
    pub use crate::saved::{Lifecycle, OnTimeout, SandboxSecret, snapshot_name};
    pub use crate::surface::{Entry, Section, sections as surface};
    pub use crate::text::as_utf8;
    pub use crate::vm::prepare_for_pool;

    /// Whether any pool is below its size, including pools with packages.
    pub fn is_refilling(executor: &crate::Executor) -> bool {
        executor.0.provider.pools.any_needs_refill()
    }
}

/// Ignores poisoning: no panic can leave the data behind these locks inconsistent.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
