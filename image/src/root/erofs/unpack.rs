//! Unpacks a stored root disk. It may have been imported, so it is not trusted.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::inodes::{
    BLOCK, DIRECTORY, Disk, FILE_TYPE, FIRST_BLOCK, INLINE, INODES_BLOCK, MODE, PLAIN, ROOT_INODE,
    SIZE, SLOT, USER, XATTR_COUNT, entries,
};
use crate::Changed;
use crate::root::foreign::{Entry, Unpacker};
use crate::root::tree::FILE_TIME;

const REGULAR: u64 = 0o100_000;
const SYMLINK: u64 = 0o120_000;
const MAX_TARGET_BYTES: u64 = 4096;

pub(crate) fn unpack(path: &Path, unpacker: &mut Unpacker) -> io::Result<()> {
    let disk = Disk(File::open(path)?);
    // Inodes that share their blocks could otherwise make a small disk fill the host's.
    let mut room = disk.0.metadata()?.len();
    let inodes = disk.read(INODES_BLOCK, 4)? * BLOCK;
    let mut left = vec![(PathBuf::from("/"), disk.read(ROOT_INODE, 2)?)];
    let mut first_names = HashMap::<u64, PathBuf>::new();
    while let Some((name, number)) = left.pop() {
        if let Some(first) = first_names.get(&number) {
            unpacker.add(&name, [0, 0], Entry::HardLink(first))?;
            continue;
        }
        let inode =
            number.checked_mul(SLOT).filter(|it| *it < 1 << 48).ok_or_else(damaged)? + inodes;
        let (size_bytes, id_bytes) = if disk.is_extended(inode)? { (8, 4) } else { (4, 2) };
        let (mode, size) = (disk.read(inode + MODE, 2)?, disk.read(inode + SIZE, size_bytes)?);
        let id =
            |index| disk.read(inode + USER + index * id_bytes as u64, id_bytes).map(|it| it as u32);
        let (owner, permissions) = ([id(0)?, id(1)?], (mode & 0o7777) as u32);
        room = room.checked_sub(size).ok_or_else(damaged)?;
        let mut add = |change: Changed<'_>| unpacker.add(&name, owner, Entry::Plain(change));
        match mode & FILE_TYPE {
            DIRECTORY => {
                add(Changed::Directory(permissions))?;
                for block in disk.directory_blocks(inode)? {
                    let children = entries(&block).ok_or_else(damaged)?.into_iter();
                    let children = children.filter(|(child, _)| !matches!(*child, b"." | b".."));
                    left.extend(
                        children.map(|(child, it)| (name.join(OsStr::from_bytes(child)), it)),
                    );
                }
            }
            REGULAR => {
                add(Changed::File(permissions, &mut content(&disk, inode, size)?))?;
                unpacker.keep_source_time(&name, FILE_TIME as u64)?;
            }
            SYMLINK if size <= MAX_TARGET_BYTES => {
                let mut target = Vec::new();
                content(&disk, inode, size)?.read_to_end(&mut target)?;
                add(Changed::Symlink(OsStr::from_bytes(&target).as_ref()))?;
            }
            _ => return Err(damaged()),
        }
        first_names.insert(number, name);
    }
    Ok(())
}

fn content(disk: &Disk, inode: u64, size: u64) -> io::Result<impl Read> {
    let in_blocks = match (disk.read(inode, 2)? >> 1 & 7, disk.read(inode + XATTR_COUNT, 2)?) {
        (PLAIN, 0) => size,
        (INLINE, 0) => size.saturating_sub(1) / BLOCK * BLOCK,
        _ => return Err(damaged()),
    };
    let (mut file, mut tail) = (&disk.0, vec![0; (size - in_blocks) as usize]);
    file.seek(SeekFrom::Start(inode + if disk.is_extended(inode)? { 2 * SLOT } else { SLOT }))?;
    file.read_exact(&mut tail)?;
    if in_blocks > 0 {
        file.seek(SeekFrom::Start(disk.read(inode + FIRST_BLOCK, 4)? * BLOCK))?;
    }
    Ok(file.take(in_blocks).chain(io::Cursor::new(tail)))
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "its disk is not in the form that oncevm writes")
}
