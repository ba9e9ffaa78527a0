//! Recipes: the data that an image is made from.

mod base;
mod container;
mod ecosystem;
mod extend;
mod inherited;
mod load;
mod reference;
mod validate;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub(crate) use base::{Base, BaseKind, split_reference};
pub use container::Container;
pub(crate) use container::{CONTAINER_PATH, MAX_ENV_BYTES};
pub(crate) use ecosystem::{Ecosystem, version_numbers};
pub(crate) use inherited::Inherited;
pub use reference::Reference;
pub(crate) use validate::{check_name, is_name};

use crate::digest;

/// The guest's `PATH`, unless its recipe sets one.
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Empty in every image, with these modes. The guest mounts over them or hands them to the user.
pub(crate) const EMPTY_DIRS: &[(&str, u32)] = &[
    ("/dev", 0o755),
    ("/home/user", 0o755),
    ("/proc", 0o555),
    ("/run", 0o755),
    ("/sys", 0o555),
    ("/tmp", 0o1777),
    ("/var/tmp", 0o1777),
    ("/workspace", 0o755),
];

/// Everything that defines an image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Recipe {
    /// The version of the recipe format: 1.
    pub format: u32,
    /// The image's name, in lower case.
    pub name: String,
    /// The recipe that this one adds to. Loading merges the two.
    #[serde(default, skip_serializing)]
    pub(crate) extends: Option<String>,
    /// One line for listings.
    #[serde(default)]
    pub description: String,
    /// What is on the root disk.
    #[serde(default)]
    pub root: Root,
    /// The size of the VM.
    #[serde(default)]
    pub machine: Machine,
    /// Environment variables for every program in the guest.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// More variables for the programs of a sandbox. A value that ends in `:` or a space goes in
    /// front of the program's own, and any other is a default.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sandbox_env: BTreeMap<String, String>,
    /// Settings for jobs with grants.
    #[serde(default, skip_serializing_if = "Grants::is_default")]
    pub grants: Grants,
    /// How to run source code, if the image is for a language.
    pub language: Option<Language>,
    /// For an image from `docker://` or a Dockerfile. No recipe's file can set it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Container>,
    /// Whether this is a built-in recipe. It is not deserialized, so no recipe file can claim it.
    #[serde(skip)]
    pub(crate) builtin: bool,
}

impl Recipe {
    /// A recipe with nothing but its name.
    pub fn blank(name: &str) -> Recipe {
        Recipe {
            format: validate::FORMAT,
            name: name.into(),
            extends: None,
            description: String::new(),
            root: Root::default(),
            machine: Machine::default(),
            env: BTreeMap::new(),
            sandbox_env: BTreeMap::new(),
            grants: Grants::default(),
            language: None,
            container: None,
            builtin: false,
        }
    }

    /// The name that a user knows it by, which for a registry's image is its reference.
    pub fn shown_name(&self) -> &str {
        let reference = Reference::parse(&self.description).ok();
        if reference.is_some_and(|it| it.image_name() == self.name) {
            &self.description
        } else {
            &self.name
        }
    }

    /// The version of its language, which follows the `@` in a name such as `python@3.13`.
    pub fn version(&self) -> Option<&str> {
        self.language.as_ref()?.version.as_deref()
    }

    /// Whether a VM may start with files in `/workspace`, from a foreign root or `machine.start`.
    pub fn may_fill_workspace(&self) -> bool {
        self.root.from.is_some() || self.machine.start.is_some()
    }

    /// The recipe of a disk with its `language.build_packages`, if it has any. A VM that builds
    /// packages has that disk under its root.
    pub fn build_tools(&self) -> Option<Recipe> {
        let packages = &self.language.as_ref()?.build_packages;
        let compilers = [("/usr/bin/cc", "gcc"), ("/usr/bin/c++", "g++")];
        let mut root = Root {
            suite: self.root.suite.clone(),
            packages: packages.clone(),
            symlinks: compilers.map(|(path, target)| (path.into(), target.into())).into(),
            ..Root::default()
        };
        root.packages.sort();
        let key = digest::of_parts(root.packages.iter().chain([&root.suite]).map(String::as_bytes));
        (!packages.is_empty()).then(|| Recipe {
            description: format!("For building packages: {}", root.packages.join(", ")),
            root,
            ..Recipe::blank(&format!("build-tools@{:.8}", digest::hex(&key)))
        })
    }
}

/// The contents of a root disk, beyond the base system. Equal sections share one disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Root {
    /// What the root starts from, if not Debian's packages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) from: Option<Base>,
    /// The Debian release.
    pub suite: String,
    /// Debian packages, unpacked with their dependencies. Their maintainer scripts do not run,
    /// unless [`Self::apt`] is set.
    pub packages: Vec<String>,
    /// Whether dpkg installs those packages, so that apt can add more in a guest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub apt: bool,
    /// Dependencies of those packages to leave out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub without: Vec<String>,
    /// Packages from conda-forge, unpacked into `/opt/conda` with their dependencies.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conda: Vec<String>,
    /// Directories to create.
    pub directories: Vec<String>,
    /// Text files to write, by path. One that starts with `#!` is executable.
    pub files: BTreeMap<String, String>,
    /// From path to a file beside the recipe. Loading moves each into `files` or `binaries`.
    #[serde(skip_serializing)]
    pub(crate) copy: BTreeMap<String, String>,
    /// Files of `copy` that are not short texts, by path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) binaries: BTreeMap<String, Binary>,
    /// Symbolic links to create, from path to target.
    pub symlinks: BTreeMap<String, String>,
    /// Commands that run next, in order, inside the root and without a network.
    pub prepare: Vec<Vec<String>>,
    /// From path to the user and the group that then get it, with all that is below it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub owners: BTreeMap<String, [u32; 2]>,
    /// Commands that run last, in order, as root of a VM. See [`crate::Store::build_with`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Vec<String>>,
}

impl Default for Root {
    fn default() -> Self {
        Self {
            from: None,
            suite: "bookworm".into(),
            packages: Vec::new(),
            apt: false,
            without: Vec::new(),
            conda: Vec::new(),
            directories: Vec::new(),
            files: BTreeMap::new(),
            copy: BTreeMap::new(),
            binaries: BTreeMap::new(),
            symlinks: BTreeMap::new(),
            prepare: Vec::new(),
            owners: BTreeMap::new(),
            steps: Vec::new(),
        }
    }
}

/// A host file to copy as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Binary {
    pub(crate) digest: String,
    pub(crate) executable: bool,
    /// It is never stored, so an image's digest is the same anywhere.
    #[serde(default, skip_serializing)]
    pub(crate) source: Option<PathBuf>,
}

/// The resources of each VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Machine {
    /// Guest memory.
    pub memory_mib: u32,
    /// Virtual CPUs.
    pub vcpus: u8,
    /// The cap on what a guest may write over its root.
    pub writable_mib: u32,
    /// The cap on a job's processes and threads.
    pub processes: u32,
    /// More parameters for the guest kernel's command line, such as
    /// `sysctl.vm.overcommit_memory=1`.
    pub kernel_arguments: String,
    /// Files to load into the guest's page cache before the snapshot. A directory means its files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cached: Vec<String>,
    /// A command that runs before the snapshot, as the user. What it leaves running is in every VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Vec<String>>,
    /// The user and the group that programs run as. By default 1000 and 1000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<[u32; 2]>,
    /// A disk of this size holds what a guest writes, in place of its memory and `writable_mib`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scratch_mib: Option<u32>,
    /// The cap on reading and writing that disk. By default 200.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scratch_mib_per_second: Option<u32>,
}

impl Machine {
    /// The user and the group, unless [`Self::user`] names others.
    pub const DEFAULT_USER: [u32; 2] = [1000, 1000];
    /// The values that [`Self::memory_mib`] may have.
    pub const MEMORY_MIB: RangeInclusive<u32> = 64..=65_536;
    /// The values that [`Self::vcpus`] may have.
    pub const VCPUS: RangeInclusive<u32> = 1..=32;
    /// The values that [`Self::scratch_mib`] may have.
    pub const SCRATCH_MIB: RangeInclusive<u32> = 16..=65_536;
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            memory_mib: 256,
            vcpus: 1,
            writable_mib: 128,
            processes: 256,
            kernel_arguments: String::new(),
            cached: Vec::new(),
            start: None,
            user: None,
            scratch_mib: None,
            scratch_mib_per_second: None,
        }
    }
}

/// An image's settings for jobs with grants. They grant nothing by themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Grants {
    /// Whether to refuse all grants but egress, because the guest runs code that it downloads.
    pub egress_only: bool,
    /// More variables for the programs of a job that has egress.
    pub egress_env: BTreeMap<String, String>,
}

impl Grants {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// How an image recognises and runs source code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Language {
    /// Other names for the language.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// Its version, by which `NAME@VERSION` selects this image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// File extensions without the dot. There is at least one, and the first names `main.EXT`.
    #[serde(default)]
    pub extensions: Vec<String>,
    /// Program names that select this language in a shebang line.
    #[serde(default)]
    pub interpreters: Vec<String>,
    /// Runs `main.EXT` from a cold start. Never empty.
    #[serde(default)]
    pub command: Vec<String>,
    /// Makes the file `$ONCEVM_PROGRAM` from `main.EXT`, for `command` to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compile: Option<Vec<String>>,
    /// Whether the compiled program waits for its case when `$ONCEVM_CASE` is `warm`, so that a
    /// batch can load it once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub preloads: bool,
    /// Where a job's packages come from. Without it, a job can ask for none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) packages: Option<Ecosystem>,
    /// Debian packages, such as a compiler, that only the VMs which build packages have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub build_packages: Vec<String>,
    /// The process that waits in the snapshot and becomes the user's program.
    pub runner: Option<Runner>,
    /// How the runner's files serve a further context of any image's sandbox. With this, the warm
    /// runner must also take a cell's options and a directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<ContextRunner>,
}

/// Starts an interpreter for a context's cells.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ContextRunner {
    /// Here and in `env`, `/run/oncevm/runner` stands for the directory with the runner's files.
    pub command: Vec<String>,
    /// Added as [`Runner::env`] is.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

/// A language's warm runner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Runner {
    /// Where `source` was read from, relative to the recipe.
    #[serde(default)]
    pub file: String,
    /// The text of `file`.
    #[serde(default)]
    pub source: String,
    /// More files for the runner's directory in the guest, relative to the recipe.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub helpers: Vec<String>,
    /// The helpers' contents, in the same order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) helper_sources: Vec<String>,
    /// Cold-starts the runner for cells, which have no `main.EXT`. Cells are unsupported without
    /// it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cells: Option<Vec<String>>,
    /// Whether scripts and functions can show displays too, which makes each a little slower.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub displays: bool,
    /// Starts the runner. If the recipe gives none, this is the language's command.
    #[serde(default)]
    pub command: Vec<String>,
    /// Environment variables that only the runner's start needs.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// A job that sets one of these variables starts cold. A final `*` matches any suffix.
    #[serde(default)]
    pub cold_env: Vec<String>,
    /// A short program that is run when the snapshot is made, to find the pages that jobs use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<String>,
    /// Whether an empty line before the job makes the runner do a warm-up pass over its job path.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rehearses: bool,
    /// Whether it can run the file that its job names as `source`. If not, such a job starts cold.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_source: bool,
    /// Whether the line `batch` before the job makes it prepare for the cases of a batch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_batches: bool,
}

impl Runner {
    /// The guest file name and contents of the runner, and then of each helper.
    pub fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        let helpers = self.helpers.iter().zip(&self.helper_sources);
        let all = [(&self.file, &self.source)].into_iter().chain(helpers);
        all.map(|(file, source)| (last_component(file), &**source))
    }
}

fn last_component(file: &str) -> &str {
    file.rsplit_once('/').map_or(file, |(_, name)| name)
}

fn unversioned(name: &str) -> &str {
    name.split_once('@').map_or(name, |(name, _)| name)
}
