//! Inter-process locks. They use `flock`, so they are released when their holder dies.

use std::fs::{File, TryLockError};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;

use super::create_parent;
use crate::error::{Context, Error};
use crate::progress::Steps;

/// Held until dropped.
#[derive(Debug)]
pub(super) struct Lock(pub(super) File);

impl Lock {
    /// Takes a lock that is only ever held for a moment.
    pub(super) fn blocking(path: &Path) -> Result<Lock, Error> {
        Self::acquire(path, || {})
    }

    /// Takes the lock for building `what`, and reports progress if it has to wait.
    pub(super) fn for_building(path: &Path, what: &str, steps: &Steps) -> Result<Lock, Error> {
        Self::acquire(path, || steps.begin(&format!("Waiting for another build of {what}"), None))
    }

    /// Locks an open file or directory, unless somebody else has.
    pub(super) fn try_new(file: File) -> Result<Lock, TryLockError> {
        file.try_lock().map(|()| Lock(file))
    }

    /// Waits for a lock on an open file or directory.
    pub(super) fn wait(file: File, kind: FlockOperation) -> rustix::io::Result<Lock> {
        retry_on_intr(|| flock(&file, kind)).map(|()| Lock(file))
    }

    fn acquire(path: &Path, on_wait: impl FnOnce()) -> Result<Lock, Error> {
        create_parent(path)?;
        let file = File::options().create(true).append(true).open(path).context("open", path)?;
        match file.try_lock() {
            Ok(()) => return Ok(Lock(file)),
            Err(TryLockError::WouldBlock) => on_wait(),
            Err(TryLockError::Error(cause)) => return Err(cause).context("lock", path),
        }
        Lock::wait(file, FlockOperation::LockExclusive).context("lock", path)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked has a copy.
        let _ = self.0.unlock();
    }
}
