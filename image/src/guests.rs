//! The interface through which builds use VMs. This crate boots none itself.

use std::io::{self, Read};
use std::path::Path;

use crate::{Error, Image};

/// Runs build steps where they cannot reach the host. `oncevm-executor` has the implementation.
pub trait Guests {
    /// Runs `task` in a fresh, confined VM with no network, and calls `apply` for each file system
    /// change, parents first. If a command fails, the error has the end of its output.
    fn run(
        &self,
        task: &Task<'_>,
        apply: &mut dyn FnMut(&Path, Changed<'_>) -> io::Result<()>,
    ) -> Result<(), Error>;

    /// The maximum disk space for the temporary files of one package installation.
    fn working_space_mib(&self) -> u64 {
        u64::MAX
    }
}

/// Commands for one VM.
#[derive(Debug)]
#[non_exhaustive]
pub struct Task<'a> {
    /// The image to boot. It need not be in the store's catalog, and its runner is not started.
    pub image: &'a Image,
    /// An image whose files the guest also has, where `image` has none of that name.
    pub tools: Option<&'a Image>,
    /// A host directory, and the guest path to copy it to. The copy is not reported as a change.
    pub input: Option<(&'a Path, &'a str)>,
    /// Run in order as root, in `/workspace`.
    pub commands: &'a [Vec<String>],
    /// Whether the changes are for a root disk, and so have owners and hard links.
    pub makes_layer: bool,
}

/// The new state of a normalized absolute path. The guest controls all of it.
#[non_exhaustive]
pub enum Changed<'a> {
    /// The path was deleted.
    Deleted,
    /// A directory with this mode.
    Directory(u32),
    /// A file with this mode and content.
    File(u32, &'a mut dyn Read),
    /// A symbolic link to this target.
    Symlink(&'a Path),
    /// Another name of the file at this normalized absolute path, which has come before.
    HardLink(&'a Path),
    /// The user and the group of what the previous change has put at this path. Without this
    /// change, they are root's.
    Owner([u32; 2]),
}

impl std::fmt::Debug for Changed<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Changed").finish_non_exhaustive()
    }
}
