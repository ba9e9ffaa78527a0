//! A Dockerfile's `RUN`, as the agent's program carries it out when it is not PID 1.
//!
//! Such a VM has three more disks, which the agent leaves alone: the root that is being built, the
//! command's inputs, and a scratch disk. The first two are not read before the snapshot, so each
//! clone can be given others.

use serde::{Deserialize, Serialize};

/// The agent's program, in a process that it has started.
pub const PROGRAM: &str = "/proc/self/exe";
/// Its argument to mount the scratch disk, before the snapshot.
pub const PREPARE: &str = "prepare-build-step";
/// Its argument to run the [`Command`] on its standard input. All output goes to standard error.
pub const RUN: &str = "run-build-step";
/// Its argument to write the command's changes to standard output, as an OCI layer. They are those
/// to the root, or with further arguments those to the inputs of these names.
pub const EXPORT: &str = "export-build-step";

/// What to run, in the root that is being built.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    /// The program's name, which is looked up in `PATH`, and its arguments.
    pub arguments: Vec<String>,
    /// The whole environment.
    pub environment: Vec<(String, String)>,
    /// It is created if it is missing.
    pub working_dir: String,
    /// The user and the group.
    pub user: [u32; 2],
    /// The supplementary groups.
    pub groups: Vec<u32>,
    /// By their paths, parents first.
    pub mounts: Vec<(String, Mount)>,
}

/// What a command has at a path, in place of the root's own files.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mount {
    /// The file or directory of this name on the disk of inputs.
    Input {
        /// Its name.
        name: String,
        /// Whether the command may change it.
        is_writable: bool,
    },
    /// An empty directory in memory, with this limit in bytes.
    Tmpfs(Option<u64>),
    /// A read-only file in memory.
    Secret {
        /// Its bytes.
        #[serde(with = "serde_bytes")]
        content: Vec<u8>,
        /// Its user and group.
        owner: [u32; 2],
        /// Its permission bits.
        mode: u32,
    },
}
