//! Leases: a shared `flock` marks a part of the store as in use.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Error};
use crate::host::files;

/// Keeps a part of the store from being pruned, until it is dropped or its process ends.
#[derive(Debug)]
pub struct Lease(File);

impl Lease {
    /// Leases a snapshot's, a volume's or a kernel's directory, or a root disk. Any number of
    /// leases may be held on one. If it has gone, the error is an [`Error::Io`] of the kind
    /// `NotFound`.
    pub fn hold(dir: &Path) -> Result<Lease, Error> {
        loop {
            let lease = Lease(File::open(dir).context("lease", dir)?);
            match lease.0.lock_shared() {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                locked => locked.context("lease", dir)?,
            }
            // It may have been removed or replaced while we waited for the lock.
            let held = lease.0.metadata().context("lease", dir)?;
            let named = dir.metadata().context("lease", dir)?;
            if (held.dev(), held.ino()) == (named.dev(), named.ino()) {
                return Ok(lease);
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked has a copy.
        let _ = self.0.unlock();
    }
}

/// Allows a file or directory to be removed, and blocks new leases on it and its subdirectories.
pub(super) struct RemovalLock {
    path: PathBuf,
    /// Exclusive, unlike those of a real lease.
    _locks: Vec<Lease>,
}

impl RemovalLock {
    /// The caller holds the catalog's lock, so no other removal lock is mistaken for a lease.
    pub(super) fn unless_leased(path: &Path) -> Result<Option<RemovalLock>, Error> {
        let (mut locks, mut is_leased) = (Vec::new(), false);
        files::walk(path, &mut |inner, metadata| {
            if metadata.is_dir() || inner == path && metadata.is_file() {
                let lock = lock_exclusively(inner)?;
                is_leased |= lock.is_none();
                locks.extend(lock);
            }
            Ok(())
        })?;
        Ok((!is_leased).then(|| RemovalLock { path: path.into(), _locks: locks }))
    }

    /// Whether `path` itself is leased, whatever is in it.
    pub(super) fn is_leased(path: &Path) -> Result<bool, Error> {
        Ok(path.exists() && lock_exclusively(path)?.is_none())
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

fn lock_exclusively(path: &Path) -> Result<Option<Lease>, Error> {
    let file = File::open(path).context("open", path)?;
    // NFS always refuses this lock on a read-only file, so only `WouldBlock` counts as leased.
    let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    Ok((!is_held).then(|| Lease(file)))
}
