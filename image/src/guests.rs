//! What a build needs of VMs. This crate boots none, so its caller lends it some.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use crate::{Error, Image};

/// Runs build steps where they cannot reach the host. `oncevm-executor` has the implementation.
pub trait Guests {
    /// Runs `task` in a fresh, confined VM with no network, and hands `apply` each change that it
    /// made to the file system, a folder before what it holds. A command that fails is an error,
    /// with the end of its output.
    fn run(
        &self,
        task: &Task<'_>,
        apply: &mut dyn FnMut(&Path, Changed<'_>) -> io::Result<()>,
    ) -> Result<(), Error>;

    /// The most of the store's disk that the working files of one installation of packages may take.
    fn working_space_mib(&self) -> u64 {
        u64::MAX
    }
}

/// Commands for one VM.
#[derive(Debug)]
#[non_exhaustive]
pub struct Task<'a> {
    /// What the VM boots. It need not be in the store's catalog, and its runner is not started.
    pub image: &'a Image,
    /// A folder of the host, and the path to copy it to first. The copy counts as unchanged.
    pub input: Option<(&'a Path, &'a str)>,
    /// Run in order as root, in `/workspace`.
    pub commands: &'a [Vec<String>],
    /// Added to the image's own.
    pub env: &'a BTreeMap<String, String>,
}

/// What is now at an absolute path that has no `.` or `..` in it. The guest chose all of it.
#[non_exhaustive]
pub enum Changed<'a> {
    /// Nothing.
    Deleted,
    /// A folder with this mode.
    Folder(u32),
    /// A file with this mode and content.
    File(u32, &'a mut dyn Read),
    /// A symbolic link to this target.
    Symlink(&'a Path),
}

impl std::fmt::Debug for Changed<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Changed").finish_non_exhaustive()
    }
}
