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

mod admission;
mod allowed_images;
mod attach;
mod build_steps;
mod builder;
mod builds;
mod catalog;
mod changes;
mod confinement;
mod conversation;
mod disk_shares;
mod displays;
mod error;
mod execution;
mod executor;
mod frames;
mod golden;
mod grants;
mod inventory;
mod job;
mod json;
mod outcome;
mod output;
mod plan;
mod pool;
mod programs;
mod project;
mod quota;
mod random;
mod run;
mod sandbox;
mod session;
mod shares;
mod single_use;
mod surface;
mod value;
mod venue;
mod volume_shares;
mod volumes;
mod watch;

pub use attach::{Admitted, Attach, Cancel};
pub use builder::Builder;
pub use changes::{Change, ChangeKind, Changes, FileKind};
pub use confinement::Layer;
pub use displays::DisplayData;
pub use error::Error;
pub use executor::Executor;
pub use inventory::{ImageInfo, PoolStats, Stats};
pub use job::{Ceilings, Job, Mode};
pub use oncevm_grants::{
    Call, Egress, Grant, GrantError, Holder, Network, Secret, Stage, Upstream, Use,
};
pub use oncevm_image::Progress;
pub use output::{Chunk, Stream};
pub use project::Project;
pub use quota::Quota;
pub use run::{Run, RunError, Status, Usage};
pub use sandbox::{
    Checkpoint, FileInfo, OutputOffset, Port, Process, ProcessOutput, Sandbox, SandboxSpec,
};

/// What the project's own service and benchmarks need. It may change in any release.
#[doc(hidden)]
pub mod unstable {
    pub use oncevm_grants::Broker;

    pub use crate::builder::SOFTWARE_KVM_WARNING;
    pub use crate::displays::DisplayJson;
    pub use crate::frames::{job_frames, pool_frames};
    pub use crate::golden::Blueprint;
    pub use crate::job::{Request, as_utf8, decode_base64, parse};
    pub use crate::run::Response;
    pub use crate::sandbox::SandboxRequest;
    pub use crate::shares::{Share, Shares};
    pub use crate::surface::{Entry, Section, sections as surface};

    /// Whether any pool lacks a VM, those with packages included.
    pub fn is_refilling(executor: &crate::Executor) -> bool {
        executor.0.pools.is_any_short()
    }
}

/// No panic leaves what these locks guard half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
