//! Leases: a shared `flock` marks a part of the store as in use.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::FlockOperation;

use super::lock::Lock;
use crate::error::{Context, Error};
use crate::host::files;

/// Keeps a part of the store from being pruned, until it is dropped or its process ends.
#[derive(Debug)]
pub struct Lease {
    _lock: Lock,
}

impl Lease {
    /// Leases a snapshot's, a volume's or a kernel's directory, or a root disk. Any number of
    /// leases may be held on one. If it has gone, the error is an [`Error::Io`] of the kind
    /// `NotFound`.
    pub fn hold(dir: &Path) -> Result<Lease, Error> {
        loop {
            let file = File::open(dir).context("lease", dir)?;
            let held = file.metadata().context("lease", dir)?;
            let _lock = Lock::wait(file, FlockOperation::LockShared).context("lease", dir)?;
            // It may have been removed or replaced while we waited for the lock.
            let named = dir.metadata().context("lease", dir)?;
            if (held.dev(), held.ino()) == (named.dev(), named.ino()) {
                return Ok(Lease { _lock });
            }
        }
    }
}

/// Locks that block new leases on a file, or on a directory and its subdirectories. `None` if there
/// is a lease. The caller holds the catalog's lock, so no other such lock is mistaken for one.
pub(super) fn lock_for_removal(path: &Path) -> Result<Option<Vec<Lock>>, Error> {
    let mut locks = Vec::new();
    files::walk(path, &mut |inner, metadata| {
        if metadata.is_dir() || inner == path && metadata.is_file() {
            locks.push(lock_exclusively(inner)?);
        }
        Ok(())
    })?;
    Ok(locks.into_iter().collect())
}

/// Whether `path` itself is leased, whatever is in it.
pub(super) fn is_leased(path: &Path) -> Result<bool, Error> {
    Ok(path.exists() && lock_exclusively(path)?.is_none())
}

fn lock_exclusively(path: &Path) -> Result<Option<Lock>, Error> {
    let file = File::open(path).context("open", path)?;
    // NFS always refuses this lock on a read-only file, so only `WouldBlock` counts as leased.
    let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    Ok((!is_held).then(|| Lock(file)))
}
