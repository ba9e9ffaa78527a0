//! Listing and removing paused sandboxes and named snapshots.

use oncevm_image::SavedKind::{Sandbox, Snapshot};

use crate::saved::Key;
use crate::{Error, Executor, SavedSandbox};

/// Each tenant has its own. For sandboxes that name none, `tenant` is empty.
impl Executor {
    /// Lists the [paused](crate::Sandbox::pause) sandboxes in the store, sorted by id.
    pub fn paused_sandboxes(&self, tenant: &str) -> Result<Vec<SavedSandbox>, Error> {
        self.0.saved.list(tenant, Sandbox)
    }

    /// Describes one of them, or fails with [`Error::UnknownSandbox`]. For one that has been
    /// resumed, here or by another executor, the error is [`Error::Overloaded`].
    pub fn paused_sandbox(&self, tenant: &str, id: &str) -> Result<SavedSandbox, Error> {
        self.0.saved.find(Key { tenant, kind: Sandbox, name: id })
    }

    /// Removes one of them for good.
    pub fn remove_paused_sandbox(&self, tenant: &str, id: &str) -> Result<(), Error> {
        self.0.saved.remove(Key { tenant, kind: Sandbox, name: id })
    }

    /// Lists the [named snapshots](crate::Sandbox::save_snapshot) in the store, sorted by name.
    pub fn snapshots(&self, tenant: &str) -> Result<Vec<SavedSandbox>, Error> {
        self.0.saved.list(tenant, Snapshot)
    }

    /// Describes one of them, or fails with [`Error::UnknownSnapshot`].
    pub fn snapshot(&self, tenant: &str, name: &str) -> Result<SavedSandbox, Error> {
        self.0.saved.find(Key { tenant, kind: Snapshot, name })
    }

    /// Removes one of them for good. The sandboxes that were started from it go on.
    pub fn remove_snapshot(&self, tenant: &str, name: &str) -> Result<(), Error> {
        self.0.saved.remove(Key { tenant, kind: Snapshot, name })
    }

    /// Frees the space of every tenant's paused sandboxes and snapshots that have
    /// [expired](crate::Builder::keep_saved_for). A save does this too, at most once an hour.
    pub fn remove_expired(&self) -> Result<(), Error> {
        self.0.saved.remove_expired()
    }
}
