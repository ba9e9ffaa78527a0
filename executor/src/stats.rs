//! What an executor has and is doing, for dashboards and listings.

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
    /// The guest memory of running and dying VMs, and of sandboxes.
    pub memory_mib: u64,
    /// The bound on that.
    pub max_memory_mib: u64,
    /// One for each image in use, by name.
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
    /// How many it is refilled to.
    pub size: usize,
}

/// An image that jobs can name.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ImageInfo {
    /// Its name.
    pub name: String,
    /// One line about it.
    pub description: String,
    /// Other names for its language.
    pub aliases: Vec<String>,
    /// The version that jobs run on. None for a built-in image that is not built yet.
    pub digest: Option<String>,
    /// Whether a job can start without waiting for a build.
    pub ready: bool,
    /// Whether it takes mode `cell`.
    pub runs_cells: bool,
    /// Each VM's memory.
    pub memory_mib: u32,
    /// Each VM's processors.
    pub vcpus: u8,
}

impl ImageInfo {
    pub(crate) fn new(recipe: &oncevm_image::Recipe, digest: Option<&str>, ready: bool) -> Self {
        Self {
            name: recipe.name.clone(),
            description: recipe.description.clone(),
            runs_cells: crate::job::plan::runner_of(recipe).is_some_and(|it| it.cells.is_some()),
            aliases: recipe.language.iter().flat_map(|it| it.aliases.clone()).collect(),
            digest: digest.map(String::from),
            ready,
            memory_mib: recipe.machine.memory_mib,
            vcpus: recipe.machine.vcpus,
        }
    }
}
