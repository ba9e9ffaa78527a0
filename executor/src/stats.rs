//! An executor's load, for dashboards.

/// An executor's load at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Jobs that have a VM.
    pub running: usize,
    /// Jobs that wait for one.
    pub queued: usize,
    /// Sandboxes that are alive.
    pub sandboxes: usize,
    /// The guest memory of sandboxes, and of VMs that are running or being torn down.
    pub memory_mib: u64,
    /// The limit on `memory_mib`.
    pub max_memory_mib: u64,
    /// One entry for each image in use, sorted by name.
    pub pools: Vec<PoolStats>,
}

/// One image's pool, and those of its tenants, added up.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The image's name.
    pub image: String,
    /// VMs that wait for a job.
    pub waiting: usize,
    /// The number that it is refilled to.
    pub size: usize,
}
