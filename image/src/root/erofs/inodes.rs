//! Writes owners and modes into a packed disk. `mkfs.erofs` before 1.7 takes them only from the
//! host's files, where setting them would need root.
//!
//! The layout is that of Linux's `fs/erofs/erofs_fs.h`. All numbers are little-endian.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::root::tree::Attributes;

pub(super) const BLOCK: u64 = 4096;
/// Offsets of the superblock's fields.
const CHECKSUM: u64 = 1024 + 4;
const COMPATIBLE_FEATURES: u64 = 1024 + 8;
pub(super) const ROOT_INODE: u64 = 1024 + 14;
pub(super) const INODES_BLOCK: u64 = 1024 + 40;
const HAS_CHECKSUM: u64 = 1;

/// An inode's number counts slots of this size. An extended inode takes two.
pub(super) const SLOT: u64 = 32;
/// Offsets of an inode's fields. The group follows the user.
pub(super) const XATTR_COUNT: u64 = 2;
pub(super) const MODE: u64 = 4;
pub(super) const SIZE: u64 = 8;
pub(super) const FIRST_BLOCK: u64 = 16;
pub(super) const USER: u64 = 24;
pub(super) const FILE_TYPE: u64 = 0o170_000;
pub(super) const DIRECTORY: u64 = 0o040_000;
/// The two layouts of uncompressed data. In the second, the last block follows the inode.
pub(super) const PLAIN: u64 = 0;
pub(super) const INLINE: u64 = 2;

/// An inode's number in eight bytes, its name's offset in two, and its type.
const ENTRY_BYTES: usize = 12;

/// `attributes` are by path below the root. Paths that the disk lacks are passed over.
pub(super) fn set_attributes(
    disk: &Path,
    attributes: &HashMap<PathBuf, Attributes>,
) -> io::Result<()> {
    let disk = Disk(File::options().read(true).write(true).open(disk)?);
    // It covers the first block, which also holds inodes. The store has a digest of the whole disk.
    disk.write(COMPATIBLE_FEATURES, 4, disk.read(COMPATIBLE_FEATURES, 4)? & !HAS_CHECKSUM)?;
    disk.write(CHECKSUM, 4, 0)?;

    let wanted: HashSet<&Path> = attributes.keys().flat_map(|path| path.ancestors()).collect();
    let inodes = disk.read(INODES_BLOCK, 4)? * BLOCK;
    let mut left = vec![(PathBuf::new(), disk.read(ROOT_INODE, 2)?)];
    while let Some((path, number)) = left.pop() {
        let inode = inodes + number * SLOT;
        if let Some(attributes) = attributes.get(&path) {
            disk.set(inode, attributes)?;
        }
        for block in disk.directory_blocks(inode)? {
            for (name, number) in entries(&block).ok_or_else(|| unexpected("a directory"))? {
                let child = path.join(OsStr::from_bytes(name));
                if name != b"." && name != b".." && wanted.contains(&*child) {
                    left.push((child, number));
                }
            }
        }
    }
    Ok(())
}

pub(super) struct Disk(pub(super) File);

impl Disk {
    pub(super) fn read(&self, at: u64, length: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes[..length], at).map(|()| u64::from_le_bytes(bytes))
    }

    fn write(&self, at: u64, length: usize, value: u64) -> io::Result<()> {
        if value >> (8 * length) != 0 {
            return Err(unexpected("an inode"));
        }
        self.0.write_all_at(&value.to_le_bytes()[..length], at)
    }

    pub(super) fn is_extended(&self, inode: u64) -> io::Result<bool> {
        Ok(self.read(inode, 2)? & 1 == 1)
    }

    fn set(
        &self,
        inode: u64,
        Attributes { owner: [user, group], mode }: &Attributes,
    ) -> io::Result<()> {
        self.write(inode + MODE, 2, self.read(inode + MODE, 2)? & FILE_TYPE | u64::from(*mode))?;
        let length = if self.is_extended(inode)? { 4 } else { 2 };
        self.write(inode + USER, length, (*user).into())?;
        self.write(inode + USER + length as u64, length, (*group).into())
    }

    /// Anything but a directory has none.
    pub(super) fn directory_blocks(&self, inode: u64) -> io::Result<Vec<Vec<u8>>> {
        if self.read(inode + MODE, 2)? & FILE_TYPE != DIRECTORY {
            return Ok(Vec::new());
        }
        let layout = self.read(inode, 2)? >> 1 & 7;
        if !matches!(layout, PLAIN | INLINE) || self.read(inode + XATTR_COUNT, 2)? != 0 {
            return Err(unexpected("a directory's inode"));
        }
        let (size_bytes, slots) = if self.is_extended(inode)? { (8, 2) } else { (4, 1) };
        let size = self.read(inode + SIZE, size_bytes)?;
        let first = self.read(inode + FIRST_BLOCK, 4)? * BLOCK;
        let read_block = |offset: u64| {
            let is_inline = layout == INLINE && offset + BLOCK >= size;
            let at = if is_inline { inode + slots * SLOT } else { first + offset };
            let mut block = vec![0; BLOCK.min(size - offset) as usize];
            self.0.read_exact_at(&mut block, at).map(|()| block)
        };
        (0..size).step_by(BLOCK as usize).map(read_block).collect()
    }
}

/// Each name with its inode's number. The entries come first, and then the names without separators.
pub(super) fn entries(block: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let name_at = |index: usize| {
        let bytes = block.get(index * ENTRY_BYTES + 8..)?.first_chunk()?;
        Some(usize::from(u16::from_le_bytes(*bytes)))
    };
    let count = name_at(0)? / ENTRY_BYTES;
    let entry = |index: usize| {
        let end = if index + 1 < count { name_at(index + 1)? } else { block.len() };
        let name = block.get(name_at(index)?..end)?.split(|byte| *byte == 0).next()?;
        Some((name, u64::from_le_bytes(*block.get(index * ENTRY_BYTES..)?.first_chunk()?)))
    };
    (0..count).map(entry).collect()
}

fn unexpected(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("mkfs.erofs wrote {what} in an unexpected form"))
}
