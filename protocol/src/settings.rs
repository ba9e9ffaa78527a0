use serde::{Deserialize, Serialize};

/// What the agent sets up at boot, before the snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The cap on the root's writable layer.
    pub writable_mib: u32,
    /// The cap on the user's processes and threads.
    pub processes: u32,
    /// If the image has a language, the two names that a source can have in the workspace:
    /// `main.EXT`, and the reserved one, which no diff shows.
    pub source_names: Option<[String; 2]>,
    /// Files for [`crate::paths::RUNNER`], as name and text.
    pub runner_files: Vec<(String, String)>,
    /// What runs to its end before the runner starts, and may leave processes behind.
    pub start: Option<Program>,
    /// The runner to start and keep warm.
    pub runner: Option<Program>,
    /// Files, or directories of them, to read into the page cache.
    pub cached: Vec<String>,
    /// The user and the group that programs run as.
    pub user: [u32; 2],
    /// If the second disk is a volume for [`crate::paths::PACKAGES`], the links that lead into it.
    pub volume_links: Option<Vec<(String, String)>>,
    /// Whether the second disk instead has build tools, which go under the root's own files.
    pub has_tools_disk: bool,
    /// Whether the last disk takes what is written, in place of memory.
    pub has_scratch_disk: bool,
    /// Whether it boots with a sandbox's [saved files](crate::saved_files). The host then sends
    /// those first, as `PutData` and a `Commit`, and nothing else but `Sync`.
    pub has_saved_files: bool,
}

/// A process to start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The program's name, which is looked up in `PATH`, and its arguments.
    pub arguments: Vec<String>,
    /// The whole environment.
    pub environment: Vec<(String, String)>,
    /// `USER[:GROUP]`, if not the image's user. The account's `HOME`, `USER` and `LOGNAME` are then
    /// added, unless the environment has them.
    pub user: Option<String>,
    /// The absolute path to start in, if not the workspace.
    pub directory: Option<String>,
}
