//! The initial contents of a scratch disk.

use std::env;
use std::fs::File;

use crate::Error;
use crate::error::Context;
use crate::host::process;

/// The disk never outlives its VM, so it needs no journal or metadata checksums.
const FEATURES: &str = "none,extent,huge_file,flex_bg,uninit_bg,dir_nlink,extra_isize,filetype,\
                        sparse_super,large_file,dir_index,ext_attr";

/// Creates an unlinked sparse file that holds an empty ext4 file system.
pub fn blank_disk(mib: u32) -> Result<File, Error> {
    let dir = env::temp_dir();
    let disk = tempfile::NamedTempFile::new().context("create a file in", &dir)?;
    disk.as_file().set_len(u64::from(mib) << 20).context("size", disk.path())?;
    let mut mke2fs = process::command("mke2fs", &dir);
    mke2fs.args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0"]);
    mke2fs.args(["-O", FEATURES, "-E", "lazy_itable_init=1,nodiscard"]).arg(disk.path());
    process::run("format the scratch disk with mke2fs, of e2fsprogs", &mut mke2fs)?;
    Ok(disk.into_file())
}
