//! What a build needs of the executor: its policy on images, and its VMs.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use crate::root::tree::Tree;
use crate::root::{self, erofs};
use crate::{Error, Image, Machine, Recipe, Reference};

/// The part of a build that this crate cannot do.
pub trait BuildHost {
    /// Decides what a `FROM` or a `--from` names, and whether the build may use it.
    fn base(&mut self, name: &str) -> Result<BaseImage, String>;

    /// Runs `command` in a fresh VM. Writes its changes to the root into `root`, and those to its
    /// kept inputs into `inputs`, each as an OCI layer that is not trusted.
    fn run(
        &mut self,
        command: &StepCommand<'_>,
        root: &mut File,
        inputs: &mut File,
    ) -> Result<(), String>;

    /// Whether the build is to stop before its next step.
    fn is_cancelled(&self) -> bool;
}

/// An image that a build starts or copies from.
#[derive(Debug)]
pub enum BaseImage {
    /// One of the store's.
    Stored(Box<Image>),
    /// One to download, unless the build cache has it.
    Registry(Reference),
}

/// One `RUN`.
#[derive(Debug)]
#[non_exhaustive]
pub struct StepCommand<'a> {
    /// An EROFS file with the root so far. The caller may lengthen it.
    pub root_disk: &'a Path,
    /// The same with what [`StepMount::Input`] names.
    pub inputs_disk: &'a Path,
    /// The recipe of the stage's base, if that is one of the store's images.
    pub base: Option<&'a Recipe>,
    /// The program and its arguments.
    pub arguments: &'a [String],
    /// Its environment, without the variables of grants.
    pub env: BTreeMap<String, String>,
    /// Absolute.
    pub working_dir: &'a str,
    /// The user and the group.
    pub user: [u32; 2],
    /// The supplementary groups.
    pub groups: Vec<u32>,
    /// By their absolute paths, parents first.
    pub mounts: Vec<(String, StepMount<'a>)>,
    /// The inputs whose changes are wanted.
    pub kept_inputs: Vec<String>,
    /// Whether it gets the build's grants.
    pub has_network: bool,
}

/// What a command has at a path, in place of the root's own files.
#[derive(Debug)]
#[allow(missing_docs, reason = "the fields are as in `RUN --mount`")]
pub enum StepMount<'a> {
    /// The file or directory of this name on the disk of inputs.
    Input { name: String, is_writable: bool },
    /// An empty directory in memory, with this limit in bytes.
    Tmpfs(Option<u64>),
    /// A file in memory.
    Secret { content: &'a [u8], owner: [u32; 2], mode: u32 },
}

impl Image {
    /// An image with no programs, for the VMs that run steps. Its disk is made in `work`, and is the
    /// same every time.
    pub fn empty(machine: Machine, work: &Path) -> Result<Image, Error> {
        let (tree, disk) = (Tree::new(work.join("empty")), work.join("empty.erofs"));
        root::make_empty_system(&tree)?;
        erofs::pack(&tree, work, &disk)?;
        Image::unlisted(&Recipe { machine, ..Recipe::blank("build-steps") }, &disk)
    }
}
