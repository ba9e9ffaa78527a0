//! The store. Each entry is built under `tmp/` and renamed into place, so readers need no lock and
//! never see a partial entry.

mod archive;
pub(crate) mod build_cache;
mod catalog;
pub(crate) mod kernels;
pub(crate) mod lease;
mod lock;
pub(crate) mod owners;
pub(crate) mod prune;
pub(crate) mod saved;
pub(crate) mod snapshots;
mod sweep;
pub(crate) mod temp;
mod tenant_snapshots;
mod unused;
pub(crate) mod volumes;

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::error::{Context, Error};
use crate::kernel::Source;

const IMAGES: &str = "images";
const KERNELS: &str = "kernels";
const LOCKS: &str = "locks";
const SNAPSHOTS: &str = "snapshots";
const TMP: &str = "tmp";

/// Kernels, images and snapshots on disk. Any number of threads and processes may share one.
#[derive(Clone, Debug)]
pub struct Store {
    path: PathBuf,
    kernel_source: Source,
}

impl Store {
    /// `$ONCEVM_HOME`, else `$XDG_DATA_HOME/oncevm`, else `~/.local/share/oncevm`.
    pub fn default_path() -> Result<PathBuf, Error> {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        // The XDG specification says to ignore a relative path.
        let data_home = variable("XDG_DATA_HOME")
            .filter(|path| path.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".local/share")));
        variable("ONCEVM_HOME").or_else(|| Some(data_home?.join("oncevm"))).ok_or_else(|| {
            let problem = "there is no home directory to keep images in; set ONCEVM_HOME".into();
            Error::Host { problem }
        })
    }

    /// Opens the store at `path`, and creates that directory if it is missing.
    pub fn open(path: impl AsRef<Path>) -> Result<Store, Error> {
        let path = path.as_ref();
        if path.exists() && !path.is_dir() {
            let problem = format!("the store {} is not a directory", path.display());
            return Err(Error::Host { problem });
        }
        fs::create_dir_all(path).context("create the store", path)?;
        let path = path.canonicalize().context("open the store", path)?;
        Ok(Store { path, kernel_source: Source::from_env() })
    }

    /// The store's directory, as an absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Builds kernels from this tarball or directory, whatever `$ONCEVM_KERNEL_SOURCE` says.
    #[must_use]
    pub fn with_kernel_source(self, path: impl AsRef<Path>) -> Store {
        Store { kernel_source: Source::named(path.as_ref()), ..self }
    }

    fn lock_path(&self, name: &str) -> PathBuf {
        self.path.join(LOCKS).join(name)
    }
}

fn create_parent(path: &Path) -> Result<&Path, Error> {
    let parent = path.parent().expect("paths in the store have a parent");
    fs::create_dir_all(parent).context("create", parent)?;
    Ok(parent)
}
