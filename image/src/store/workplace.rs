//! Room in the store for what is never published.

use std::fs::{self, File};
use std::path::Path;

use super::Store;
use super::scratch::Scratch;
use crate::Error;
use crate::error::Context;

const UNLINKED: &str = "scratch";

/// A private folder. It is removed on drop, or by a later build if this process is killed.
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
}

impl Workplace {
    /// The folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }
}
