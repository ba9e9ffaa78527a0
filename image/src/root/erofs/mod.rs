//! Packs a tree into an uncompressed EROFS file.

mod inodes;
mod unpack;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub(crate) use self::unpack::unpack;
use super::tree::{FILE_TIME, Tree};
use crate::error::{Context, Error};
use crate::host::process;

/// Fixed, so that equal trees give equal disks.
const UUID: &str = "6f6e6365-766d-4000-8000-000000000001";
const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xE0F5_E1E2;
const BLOCK_BITS: u8 = 12;

/// The tree must have been normalized.
pub(crate) fn pack(tree: &Tree, work: &Path, disk: &Path) -> Result<(), Error> {
    pack_at(Some(FILE_TIME), tree, work, disk)
}

/// Packs a tree that is still being built. Its files keep their times.
pub(crate) fn pack_with_times(tree: &Tree, work: &Path, disk: &Path) -> Result<(), Error> {
    pack_at(None, tree, work, disk)
}

fn pack_at(time: Option<i64>, tree: &Tree, work: &Path, disk: &Path) -> Result<(), Error> {
    let action = "pack the root disk";
    let mut mkfs = process::command("mkfs.erofs", work);
    // -x-1 leaves extended attributes out. Blocks are a page long by default.
    mkfs.args(["--all-root", "-x-1", "-U", UUID]).args(time.map(|it| format!("-T{it}")));
    let attributes = tree.hidden_attributes();
    // Only such an inode has a time of its own, or room for a large ID.
    if time.is_none() || attributes.values().flat_map(|it| it.owner).any(|id| id > u16::MAX.into())
    {
        mkfs.arg("-Eforce-inode-extended");
    }
    process::run(action, mkfs.arg(disk).arg(tree.path()))?;
    if is_complete(disk)? {
        return inodes::set_attributes(disk, &attributes).context("set the owners in", disk);
    }
    let detail = "mkfs.erofs did not write a complete file system with 4 KiB blocks".into();
    Err(Error::Build { action: action.into(), detail })
}

/// Whether the superblock is there, and the file as long as it says.
fn is_complete(disk: &Path) -> Result<bool, Error> {
    let file = File::open(disk).context("open", disk)?;
    let length = file.metadata().context("inspect", disk)?.len();
    let mut superblock = [0; 40];
    if length < 1 << BLOCK_BITS {
        return Ok(false);
    }
    file.read_exact_at(&mut superblock, SUPERBLOCK_OFFSET).context("read", disk)?;
    let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| superblock[at + i]));
    let (magic, block_bits, blocks) = (word(0), superblock[12], word(36));
    Ok(magic == MAGIC && block_bits == BLOCK_BITS && u64::from(blocks) << BLOCK_BITS == length)
}
