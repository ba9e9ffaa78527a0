//! Where the kernel's source comes from, and how a private copy of it is made.

use std::path::{self, Path, PathBuf};
use std::{env, fs};

use crate::error::{Context, Error};
use crate::host::tools::{self, Tool};
use crate::host::{files, process};
use crate::progress::Steps;
use crate::root::debian::{self, Archive};
use crate::root::tree::Tree;

const VERSION: &str = "6.12";
const DEBIAN_SUITE: &str = "trixie";
const DEBIAN_PACKAGE: &str = "linux-source-6.12";
/// The one file of that package that we need.
const DEBIAN_TARBALL: &str = "/usr/src/linux-source-6.12.tar.xz";

pub(crate) const TOOLCHAIN: &[Tool] = &[
    "make",
    "gcc",
    "strip",
    "flex",
    "bison",
    "bc",
    "awk",
    "cmp",
    "find",
    "patch",
    "tar",
    "xz",
    "/usr/include/gelf.h",
];

/// Over half of the source, mostly for hardware that no microVM has. Kconfig files must all stay.
const EXCLUDED: &[&str] = &[
    "*/Documentation/*/*",
    "*/arch/*/boot/dts",
    "*/drivers/gpu/drm/*.[ch]",
    "*/drivers/infiniband/*.[ch]",
    "*/drivers/media/*.[ch]",
    "*/drivers/net/ethernet/*.[ch]",
    "*/drivers/net/wireless/*.[ch]",
    "*/drivers/scsi/*.[ch]",
    "*/drivers/staging/*.[ch]",
    "*/sound/soc/*.[ch]",
    "*/tools/perf",
    "*/tools/testing",
];

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// Debian's package, which is downloaded for each build.
    Debian,
    /// A tarball or directory that the user chose.
    Named(PathBuf),
}

impl Source {
    pub(crate) fn from_env() -> Source {
        let named = env::var_os("ONCEVM_KERNEL_SOURCE").filter(|path| !path.is_empty());
        named.map_or(Source::Debian, |path| Source::named(path.as_ref()))
    }

    pub(crate) fn named(path: &Path) -> Source {
        // Not canonicalized: the cache key must stay the same once the source is gone.
        let absolute = path::absolute(path).unwrap_or_else(|_| path.into());
        Source::Named(absolute.components().collect())
    }

    pub(super) fn path(&self) -> &Path {
        match self {
            Source::Debian => Path::new(DEBIAN_TARBALL),
            Source::Named(path) => path,
        }
    }

    /// What the host needs in order to build from this source.
    pub(super) fn tools(&self) -> Vec<Tool> {
        match self {
            Source::Debian => [TOOLCHAIN, &[tools::CURL]].concat(),
            Source::Named(_) => TOOLCHAIN.to_vec(),
        }
    }

    /// Puts a writable copy of the source under `work`, and returns its top directory.
    pub(super) fn unpack(&self, work: &Path, steps: &Steps) -> Result<PathBuf, Error> {
        let copy = work.join("linux");
        fs::create_dir(&copy).context("create", &copy)?;
        let path = match self {
            Source::Debian => download(work, steps)?,
            Source::Named(path) => path.clone(),
        };
        steps.begin("Unpacking the kernel's source", None);
        let source = path.metadata().map_err(|cause| self.unusable(cause.to_string()))?;
        if source.is_dir() { self.copy_dir(copy) } else { self.extract_tarball(&path, copy) }
    }

    fn copy_dir(&self, copy: PathBuf) -> Result<PathBuf, Error> {
        self.check_version(self.path())?;
        let action = format!("copy {}", self.path().display());
        let mut entries = files::children(self.path())?;
        entries.retain(|entry| !entry.ends_with(".git"));
        let mut cp = process::command("cp", &copy);
        process::run(&action, cp.args(["-R", "--reflink=auto", "-t", "."]).args(entries))?;
        process::run(&action, process::command("chmod", &copy).args(["-R", "u+w", "."]))?;
        Ok(copy)
    }

    fn extract_tarball(&self, tarball: &Path, copy: PathBuf) -> Result<PathBuf, Error> {
        let mut tar = process::command("tar", &copy);
        tar.env("XZ_OPT", "--threads=0").args(["--extract", "--no-same-owner"]);
        tar.args(EXCLUDED.iter().map(|pattern| format!("--exclude={pattern}")));
        process::run(&format!("unpack {}", self.path().display()), tar.arg("-f").arg(tarball))?;
        let tree = match &files::children(&copy)?[..] {
            [only] if only.is_dir() && !only.is_symlink() => only.clone(),
            _ => copy,
        };
        self.check_version(&tree)?;
        Ok(tree)
    }

    fn check_version(&self, tree: &Path) -> Result<(), Error> {
        let makefile = fs::read_to_string(tree.join("Makefile")).unwrap_or_default();
        let variable = |name: &str| {
            let mut assignments = makefile.lines().filter_map(|line| line.split_once('='));
            assignments.find(|(left, _)| left.trim() == name).map(|(_, value)| value.trim())
        };
        let (Some(major), Some(minor)) = (variable("VERSION"), variable("PATCHLEVEL")) else {
            return Err(self.unusable("it has no Linux Makefile at its top".into()));
        };
        let version = format!("{major}.{minor}");
        if version == VERSION {
            return Ok(());
        }
        Err(self.unusable(format!("it is Linux {version}, but oncevm needs {VERSION}")))
    }

    fn unusable(&self, problem: String) -> Error {
        Error::KernelSource { path: self.path().into(), problem }
    }
}

/// Returns the path of Debian's tarball, under `work`.
fn download(work: &Path, steps: &Steps) -> Result<PathBuf, Error> {
    let (archive, tree) =
        (Archive::open(DEBIAN_SUITE, work, steps)?, Tree::new(work.join("package")));
    let step = ("Downloading the kernel's source", steps);
    for package in
        archive.download((&[DEBIAN_PACKAGE], &[]), |name| name == DEBIAN_PACKAGE, step)?
    {
        debian::unpack(&package, &tree)?;
    }
    archive.remove()?;
    tree.resolve(DEBIAN_TARBALL)
}
