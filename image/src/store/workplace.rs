//! Room in the store for what is never published.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use super::scratch::Scratch;
use super::snapshots::{is_older, last_use};
use super::{Store, TMP};
use crate::Error;
use crate::error::Context;
use crate::host::files;

const UNLINKED: &str = "scratch";
/// A file there has its name for two system calls, unless its maker dies between them.
const NAMED_AT_MOST: Duration = Duration::from_secs(60);

/// A private folder. It is removed on drop, or by a later [`Store::sweep`] if this process is killed.
#[derive(Debug)]
pub struct Workplace(Scratch);

impl Store {
    /// A new, empty one.
    pub fn workplace(&self) -> Result<Workplace, Error> {
        Scratch::new(self).map(Workplace)
    }

    /// A sparse file of zeros on the store's file system. It has no name, so nothing outlasts it.
    pub fn unlinked_file(&self, mib: u32) -> Result<File, Error> {
        let folder = self.path.join(UNLINKED);
        fs::create_dir_all(&folder).context("create", &folder)?;
        let file = tempfile::NamedTempFile::new_in(&folder).context("create a file in", &folder)?;
        // While it has a name, which some file systems need for that.
        file.as_file().set_len(u64::from(mib) << 20).context("size", file.path())?;
        Ok(file.into_file())
    }

    /// Removes the work that dead processes left. If there is no work, it only lists two folders.
    pub fn sweep(&self) -> Result<(), Error> {
        if !files::children(&self.path.join(TMP))?.is_empty() && Scratch::sweep(self)? {
            // A build may have died between publishing its image and freeing the one before.
            let _lock = self.lock_catalog()?;
            self.remove_unused()?;
        }
        let mut named = files::children(&self.path.join(UNLINKED))?;
        named.retain(|path| last_use(path).is_some_and(|made| is_older(made, NAMED_AT_MOST)));
        named.iter().try_for_each(|path| files::remove(path))
    }
}

impl Workplace {
    /// The folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The space that its files take.
    pub fn size_bytes(&self) -> u64 {
        files::space_taken(self.path())
    }
}
