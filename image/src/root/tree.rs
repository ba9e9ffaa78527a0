//! The unpacked root, addressed by the paths that a guest would use.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

use super::bytecode;
use crate::Changed;
use crate::error::{Context, Error};
use crate::host::files;

/// The modification time of every file: 2024-01-01. Not zero, which zip files cannot express.
pub(super) const FILE_TIME: i64 = 1_704_067_200;

/// As in Linux.
const MAX_LINKS: u32 = 40;
const SET_ID_BITS: u32 = 0o6000;

pub(crate) struct Tree {
    path: PathBuf,
}

impl Tree {
    pub(crate) fn new(path: PathBuf) -> Tree {
        Tree { path }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Maps a guest path to a host path. Symlinks are resolved inside the tree: the host's own
    /// resolution would follow an absolute link out of it.
    pub(crate) fn resolve(&self, guest_path: impl AsRef<Path>) -> Result<PathBuf, Error> {
        let mut resolved = self.path.clone();
        self.follow(&mut resolved, guest_path.as_ref(), &mut 0)?;
        Ok(resolved)
    }

    fn follow(&self, resolved: &mut PathBuf, path: &Path, links: &mut u32) -> Result<(), Error> {
        for component in path.components() {
            match component {
                Component::RootDir => resolved.clone_from(&self.path),
                Component::ParentDir if *resolved != self.path => _ = resolved.pop(),
                Component::Normal(name) => {
                    resolved.push(name);
                    if let Ok(target) = fs::read_link(&resolved) {
                        *links += 1;
                        if *links > MAX_LINKS {
                            return Err(rustix::io::Errno::LOOP).context("follow", path);
                        }
                        resolved.pop();
                        self.follow(resolved, &target, links)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Creates a directory and its parents, and returns its path on the host.
    pub(crate) fn create_dir(&self, guest_path: impl AsRef<Path>) -> Result<PathBuf, Error> {
        let dir = self.resolve(&guest_path)?;
        let missing: Vec<_> = dir.ancestors().take_while(|path| !path.is_dir()).collect();
        for path in missing.into_iter().rev() {
            fs::create_dir(path).context("create the image's", guest_path.as_ref())?;
            files::set_mode(path, 0o755)?;
        }
        Ok(dir)
    }

    /// Writes a file in place of any file or link there. A script is made executable.
    pub(crate) fn write(&self, guest_path: &str, text: &str) -> Result<(), Error> {
        let path = self.clear_path(guest_path)?;
        fs::write(&path, text).context("write the image's", guest_path.as_ref())?;
        files::set_mode(&path, if text.starts_with("#!") { 0o755 } else { 0o644 })
    }

    /// Makes a link in place of any file or link there.
    pub(crate) fn symlink(&self, guest_path: &str, target: &str) -> Result<(), Error> {
        symlink(target, self.clear_path(guest_path)?)
            .context("link the image's", guest_path.as_ref())
    }

    /// Removes a file, directory or link, if it exists.
    pub(crate) fn remove(&self, guest_path: &str) -> Result<(), Error> {
        let (parent, name) = split(guest_path);
        files::remove(&self.resolve(parent)?.join(name))
    }

    /// Makes a change that a guest reported. Whatever its path and the tree's links say, it stays
    /// inside the tree. The owner keeps the access that packing and removing need.
    pub(crate) fn apply(&self, guest_path: &Path, change: Changed<'_>) -> io::Result<()> {
        let (Some(parent), Some(name)) = (guest_path.parent(), guest_path.file_name()) else {
            return Ok(());
        };
        if let Changed::Deleted = change {
            // Its parent may have become a link, to a place that still has a file of this name.
            let literal = self.path.join(parent.strip_prefix("/").unwrap_or(parent));
            return match self.resolve(parent) {
                Ok(dir) if dir == literal && dir.is_dir() => {
                    files::remove(&dir.join(name)).map_err(io::Error::other)
                }
                _ => Ok(()),
            };
        }
        let path = self.create_dir(parent).map_err(io::Error::other)?.join(name);
        let keeps_existing =
            matches!(change, Changed::Directory(_)) && path.is_dir() && !path.is_symlink();
        if !keeps_existing {
            files::remove(&path).map_err(io::Error::other)?;
        }
        let mode = match change {
            Changed::Directory(mode) if keeps_existing => mode | 0o700,
            Changed::Directory(mode) => fs::create_dir(&path).map(|()| mode | 0o700)?,
            Changed::File(mode, content) => {
                io::copy(content, &mut fs::File::create_new(&path)?).map(|_| mode | 0o400)?
            }
            Changed::Symlink(target) => return symlink(target, &path),
            Changed::Deleted => return Ok(()),
        };
        fs::set_permissions(&path, fs::Permissions::from_mode(mode & 0o7777 & !SET_ID_BITS))
    }

    fn clear_path(&self, guest_path: &str) -> Result<PathBuf, Error> {
        let (parent, name) = split(guest_path);
        let path = self.create_dir(parent)?.join(name);
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).context("replace the image's", guest_path.as_ref())?;
        }
        Ok(path)
    }

    /// Gives everything the same time, clears set-ID bits, and lets the owner read everything.
    pub(crate) fn normalize(&self) -> Result<(), Error> {
        bytecode::redate(&self.path, FILE_TIME as u32)?;
        let time = Timespec { tv_sec: FILE_TIME, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        files::walk(&self.path, &mut |path, metadata| {
            let mode = metadata.permissions().mode() & 0o7777;
            let wanted = mode & !SET_ID_BITS | if metadata.is_dir() { 0o500 } else { 0o400 };
            if mode != wanted && !metadata.is_symlink() {
                files::set_mode(path, wanted)?;
            }
            utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).context("set the time of", path)
        })
    }
}

fn split(guest_path: &str) -> (&str, &str) {
    guest_path.rsplit_once('/').unwrap_or(("", guest_path))
}
