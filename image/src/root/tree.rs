//! The unpacked root, addressed by the paths that a guest would use.
//!
//! On the host, the builder owns all of it and can read it, and nothing is set-ID outside the
//! preparation steps. The owners and modes that a guest will see are kept in memory, until they are
//! written into the packed disk.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::Metadata;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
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

/// A user and a group.
pub(crate) type Owner = [u32; 2];
pub(crate) const ROOT_OWNER: Owner = [0, 0];

/// What a guest sees of a file, a directory or a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Attributes {
    pub(crate) owner: Owner,
    /// The permission, set-ID and sticky bits.
    pub(crate) mode: u32,
}

pub(crate) struct Tree {
    path: PathBuf,
    /// By the host's path, for all that is not root's or has another mode on the host. Some of these
    /// paths may be gone, so whatever creates one must set or remove its entry.
    attributes: RefCell<HashMap<PathBuf, Attributes>>,
}

impl Tree {
    pub(crate) fn new(path: PathBuf) -> Tree {
        Tree { path, attributes: RefCell::default() }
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
            self.attributes.borrow_mut().remove(path);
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
    /// inside the tree.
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
        match change {
            Changed::Owner(owner) => {
                let metadata = path.symlink_metadata()?;
                let attributes = Attributes { owner, ..self.attributes(&path, &metadata) };
                return self.set_attributes(&path, &metadata, attributes);
            }
            Changed::HardLink(first) => return self.hard_link(first, &path),
            _ => {}
        }
        let keeps_existing =
            matches!(change, Changed::Directory(_)) && path.is_dir() && !path.is_symlink();
        if !keeps_existing {
            files::remove(&path).map_err(io::Error::other)?;
        }
        let mode = match change {
            Changed::Directory(mode) if keeps_existing => mode,
            Changed::Directory(mode) => fs::create_dir(&path).map(|()| mode)?,
            Changed::File(mode, content) => {
                io::copy(content, &mut fs::File::create_new(&path)?).map(|_| mode)?
            }
            Changed::Symlink(target) => symlink(target, &path).map(|()| 0o777)?,
            Changed::Deleted | Changed::Owner(_) | Changed::HardLink(_) => return Ok(()),
        };
        let attributes = Attributes { owner: ROOT_OWNER, mode: mode & 0o7777 };
        self.set_attributes(&path, &path.symlink_metadata()?, attributes)
    }

    /// `path` is the host's.
    fn hard_link(&self, first: &Path, path: &Path) -> io::Result<()> {
        let parent = self.resolve(first.parent().unwrap_or(first)).map_err(io::Error::other)?;
        let original = parent.join(first.file_name().ok_or(io::ErrorKind::IsADirectory)?);
        let metadata = original.symlink_metadata()?;
        if original != path {
            files::remove(path).map_err(io::Error::other)?;
            // This does not follow `original`, should it be a symbolic link.
            fs::hard_link(&original, path)?;
        }
        self.set_attributes(path, &metadata, self.attributes(&original, &metadata))
    }

    /// What a guest will see at the host's `path`, whose `symlink_metadata` this is.
    pub(crate) fn attributes(&self, path: &Path, metadata: &Metadata) -> Attributes {
        let mode = metadata.mode() & 0o7777;
        match self.attributes.borrow().get(path) {
            Some(kept) if mode_on_host(kept.mode, metadata) == mode => *kept,
            // A program of the image has changed the mode since.
            Some(kept) => Attributes { mode, ..*kept },
            None => Attributes { owner: ROOT_OWNER, mode },
        }
    }

    /// Takes the same `path` and `metadata` as [`Self::attributes`].
    pub(crate) fn set_attributes(
        &self,
        path: &Path,
        metadata: &Metadata,
        attributes: Attributes,
    ) -> io::Result<()> {
        let mode = mode_on_host(attributes.mode, metadata);
        if mode != metadata.mode() & 0o7777 && !metadata.is_symlink() {
            fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
        }
        match attributes == (Attributes { owner: ROOT_OWNER, mode }) {
            true => self.attributes.borrow_mut().remove(path),
            false => self.attributes.borrow_mut().insert(path.into(), attributes),
        };
        Ok(())
    }

    /// Like `chown -R`: it follows no link below the path.
    pub(super) fn set_owner_below(&self, guest_path: &str, owner: Owner) -> Result<(), Error> {
        let top = self.resolve(guest_path)?;
        top.symlink_metadata().context("set the owner of the image's", guest_path.as_ref())?;
        files::walk(&top, &mut |path, metadata| {
            let attributes = Attributes { owner, ..self.attributes(path, metadata) };
            self.set_attributes(path, metadata, attributes).context("set the mode of", path)
        })
    }

    /// Moves the set-ID bits to the host's files, where a preparation step can see and clear them.
    /// [`Self::normalize`] takes them back.
    pub(super) fn expose_set_id_bits(&self) -> Result<(), Error> {
        files::walk(&self.path, &mut |path, metadata| {
            let Attributes { owner, mode } = self.attributes(path, metadata);
            if mode & SET_ID_BITS == 0 || metadata.is_symlink() {
                return Ok(());
            }
            let plain = Attributes { owner, mode: mode & !SET_ID_BITS };
            self.set_attributes(path, metadata, plain).context("set the mode of", path)?;
            files::set_mode(path, mode_on_host(mode, metadata) | mode & SET_ID_BITS)
        })
    }

    /// Makes root the owner of everything, with the modes that the host has.
    pub(crate) fn forget_attributes(&self) {
        self.attributes.take();
    }

    /// What the host's files do not show, by path below the root. Call [`Self::normalize`] first.
    pub(super) fn hidden_attributes(&self) -> HashMap<PathBuf, Attributes> {
        let relative = |(path, kept): (&PathBuf, &Attributes)| {
            Some((path.strip_prefix(&self.path).ok()?.into(), *kept))
        };
        self.attributes.borrow().iter().filter_map(relative).collect()
    }

    fn clear_path(&self, guest_path: &str) -> Result<PathBuf, Error> {
        let (parent, name) = split(guest_path);
        let path = self.create_dir(parent)?.join(name);
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).context("replace the image's", guest_path.as_ref())?;
        }
        self.attributes.borrow_mut().remove(&path);
        Ok(path)
    }

    /// Gives everything the same time, and takes in the modes that programs have set on the host.
    pub(crate) fn normalize(&self) -> Result<(), Error> {
        files::walk(&self.path, &mut |path, metadata| {
            let attributes = self.attributes(path, metadata);
            self.set_attributes(path, metadata, attributes).context("set the mode of", path)
        })?;
        bytecode::redate(&self.path, FILE_TIME as u32)?;
        let time = Timespec { tv_sec: FILE_TIME, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        files::walk(&self.path, &mut |path, _| {
            utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).context("set the time of", path)
        })
    }
}

/// With the access that packing, changing and removing the tree need.
fn mode_on_host(mode: u32, metadata: &Metadata) -> u32 {
    mode & !SET_ID_BITS | if metadata.is_dir() { 0o700 } else { 0o400 }
}

fn split(guest_path: &str) -> (&str, &str) {
    guest_path.rsplit_once('/').unwrap_or(("", guest_path))
}
