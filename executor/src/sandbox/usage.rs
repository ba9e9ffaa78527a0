//! What a sandbox uses now.

use oncevm_protocol::query::{Query, Usage};
use serde::Serialize;

use super::Sandbox;
use crate::Error;
use crate::result::run::milliseconds;

/// A sandbox's use of its machine. The host measures the CPU time, and the guest reports the rest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct SandboxUsage {
    /// The CPU time of its VM so far.
    pub cpu_ms: f64,
    /// The memory that its kernel manages.
    pub memory_bytes: u64,
    /// How much of that is not available to programs.
    pub memory_used_bytes: u64,
    /// How much holds files.
    pub memory_cached_bytes: u64,
    /// The space for what it writes.
    pub disk_bytes: u64,
    /// How much of that is taken.
    pub disk_used_bytes: u64,
}

impl Sandbox {
    /// Asks the guest for its present use of memory and disk.
    pub fn usage(&self) -> Result<SandboxUsage, Error> {
        let _active = self.activity.begin()?;
        let Usage { memory, disk } = self.session.ask_one((None, Query::Usage))?;
        Ok(SandboxUsage {
            cpu_ms: milliseconds(self.cpu_time()),
            memory_bytes: memory[0],
            memory_used_bytes: memory[1],
            memory_cached_bytes: memory[2],
            disk_bytes: disk[0],
            disk_used_bytes: disk[1],
        })
    }
}
