//! The operator's upper bounds on what a request may ask for.

/// The upper bounds on what a job may ask for. Start from [`Ceilings::default`], whose values are
/// given here.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ceilings {
    /// The size of the source: 4 MiB.
    pub code_bytes: u64,
    /// The size of source, inputs, standard input and files together: 64 MiB.
    pub request_bytes: u64,
    /// The wall, CPU and compile time limits: ten minutes each.
    pub time_ms: u64,
    /// The bytes kept of each output stream: 16 MiB.
    pub output_bytes: u64,
    /// The size of a result as JSON, and the total size of a run's displays: 16 MiB each.
    pub result_bytes: u64,
    /// The number of a request's files: 10,000.
    pub files: u64,
    /// The number of a batch's cases: 100,000.
    pub cases: u64,
    /// The number of changes in a diff: 50,000.
    pub changes: u64,
    /// The total size of the files in a diff: 64 MiB.
    pub changes_bytes: u64,
    /// A sandbox's lifetime: a day.
    pub lifetime_ms: u64,
    /// The memory of a [machine](crate::Machine): 8 GiB. For this and the next two, as much as the
    /// image has is always allowed.
    pub memory_mib: u64,
    /// A machine's processors: 8.
    pub vcpus: u64,
    /// A machine's scratch disk: 32 GiB.
    pub disk_mib: u64,
}

impl Default for Ceilings {
    fn default() -> Self {
        Self {
            code_bytes: 4 << 20,
            request_bytes: 64 << 20,
            time_ms: 600_000,
            output_bytes: 16 << 20,
            result_bytes: 16 << 20,
            files: 10_000,
            cases: 100_000,
            changes: 50_000,
            changes_bytes: 64 << 20,
            lifetime_ms: 86_400_000,
            memory_mib: 8 << 10,
            vcpus: 8,
            disk_mib: 32 << 10,
        }
    }
}
