//! Room in the store for what is never published.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::Store;
use super::scratch::Scratch;
use crate::Error;
use crate::error::Context;
use crate::host::process;

/// A private folder. It is removed on drop, or by a later build if this process is killed.
#[derive(Debug)]
pub struct Workplace(Scratch);

impl Store {
    /// A new, empty one.
    pub fn workplace(&self) -> Result<Workplace, Error> {
        Scratch::new(self).map(Workplace)
    }
}

impl Workplace {
    /// The folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Makes a sparse file in it that holds an empty ext4 file system.
    pub fn scratch_disk(&self, mib: u32) -> Result<PathBuf, Error> {
        let disk = self.path().join("scratch.ext4");
        let sized = File::create(&disk).and_then(|file| file.set_len(u64::from(mib) << 20));
        sized.context("create", &disk)?;
        let mut mke2fs = process::command("mke2fs", self.path());
        // It never outlives its VM, so it needs neither a journal nor checksums.
        let features = "none,extent,huge_file,flex_bg,uninit_bg,dir_nlink,extra_isize,filetype,\
                        sparse_super,large_file,dir_index,ext_attr";
        mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"]);
        mke2fs.args(["-O", features, "-E", "lazy_itable_init=1,nodiscard"]).arg(&disk);
        process::run("format the scratch disk with mke2fs, of e2fsprogs", &mut mke2fs)?;
        Ok(disk)
    }
}
