//! How a process says that it serves from a part of the store: with a shared `flock` on it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::error::{Context, Error};

/// Keeps a part of the store from being pruned, until it is dropped or its process ends.
#[derive(Debug)]
pub struct Lease(File);

impl Lease {
    /// Leases a snapshot's, a volume's or a kernel's folder, or a root disk. Any number of leases
    /// may be held on one. If it has gone, the error is an [`Error::Io`] of the kind `NotFound`.
    pub fn hold(folder: &Path) -> Result<Lease, Error> {
        loop {
            let lease = Lease(File::open(folder).context("lease", folder)?);
            match lease.0.lock_shared() {
                Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                locked => locked.context("lease", folder)?,
            }
            // It may have been removed or replaced while we waited for the lock.
            let held = lease.0.metadata().context("lease", folder)?;
            let named = folder.metadata().context("lease", folder)?;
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
