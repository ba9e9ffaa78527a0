//! Unlinked files in the store, and the removal of what dead processes left.

use std::fs::{self, File};
use std::time::Duration;

use super::snapshots::{is_older, last_use};
use super::temp::TempDir;
use super::{Store, TMP};
use crate::Error;
use crate::error::Context;
use crate::host::files;

const UNLINKED: &str = "scratch";
/// A file there is unlinked at once, so one this old was left by a process that died.
const MAX_LINKED_AGE: Duration = Duration::from_secs(60);

impl Store {
    /// Creates an unlinked sparse file of zeros on the store's file system.
    pub fn unlinked_file(&self, mib: u32) -> Result<File, Error> {
        let dir = self.path.join(UNLINKED);
        fs::create_dir_all(&dir).context("create", &dir)?;
        let file = tempfile::NamedTempFile::new_in(&dir).context("create a file in", &dir)?;
        // Some file systems can resize a file only while it is linked.
        file.as_file().set_len(u64::from(mib) << 20).context("size", file.path())?;
        Ok(file.into_file())
    }

    /// Removes the temporary files of dead processes. If there are none, it only lists two
    /// directories.
    pub fn sweep(&self) -> Result<(), Error> {
        if !files::children(&self.path.join(TMP))?.is_empty() && TempDir::sweep(self)? {
            // A build may have died between publishing its image and freeing the one before.
            let _lock = self.lock_catalog()?;
            self.remove_unused()?;
        }
        let mut named = files::children(&self.path.join(UNLINKED))?;
        named.retain(|path| last_use(path).is_some_and(|made| is_older(made, MAX_LINKED_AGE)));
        named.iter().try_for_each(|path| files::remove(path))
    }
}
