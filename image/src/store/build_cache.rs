//! What builds from Dockerfiles keep for later ones: bases, layers, cache mounts and their VMs'
//! snapshot. Each is a directory that can be made again.

use std::path::{Path, PathBuf};

use super::Store;
use super::lease::Lease;
use super::lock::Lock;
use super::snapshots::mark_used;
use crate::progress::Steps;
use crate::{Error, Progress, digest};

pub(super) const BUILDS: &str = "builds";

/// A directory of the build cache, which is not pruned while this lasts.
#[derive(Debug)]
pub struct CacheEntry {
    path: PathBuf,
    _lease: Lease,
}

impl CacheEntry {
    /// The directory.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Store {
    /// Looks an entry up, and marks it as used.
    pub(crate) fn cached(&self, kind: &str, key: &str) -> Option<CacheEntry> {
        let path = self.path.join(BUILDS).join(entry_name(kind, key));
        let _lease = Lease::hold(&path).ok()?;
        mark_used(&path);
        Some(CacheEntry { path, _lease })
    }

    /// Gives what `open` makes of the entry. If there is none, or `open` refuses it, `make` fills a
    /// directory that takes its place. Of two processes that need it, one waits for the other.
    pub fn cached_or_made<T, E: From<Error>>(
        &self,
        (kind, key): (&str, &str),
        is_forced: bool,
        progress: &dyn Progress,
        open: impl Fn(CacheEntry) -> Result<T, E>,
        make: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<T, E> {
        let existing = || open(self.cached(kind, key).filter(|_| !is_forced)?).ok();
        if let Some(found) = existing() {
            return Ok(found);
        }
        let name = entry_name(kind, key);
        let lock = self.lock_path(BUILDS).join(&name);
        let _lock = Lock::for_building(&lock, &format!("this {kind}"), &Steps::new(progress))?;
        if let Some(found) = existing() {
            return Ok(found);
        }
        let temp = self.temp_dir()?;
        let staged = temp.create_dir("entry")?;
        make(&staged)?;
        // A lease is on the directory, whatever its name.
        let (_lease, path) = (Lease::hold(&staged)?, self.path.join(BUILDS).join(name));
        temp.publish(&staged, &path)?;
        open(CacheEntry { path, _lease })
    }
}

fn entry_name(kind: &str, key: &str) -> String {
    format!("{kind}-{}", digest::file_name(key))
}
