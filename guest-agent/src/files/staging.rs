//! An upload that takes effect whole or not at all.
//!
//! Each file is written under a temporary name beside its destination, and renamed at the commit.
//! Directories and links are made at once, since later paths may lead through them. Every step is
//! recorded, and undone unless the commit succeeds.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::node::{if_exists, require_regular};
use crate::error::Context;

/// As in the kernel.
const MAX_LINKS: usize = 40;
pub(super) const TEMPORARY: &str = ".oncevm-upload-";

#[derive(Default)]
pub(super) struct Staging {
    /// The temporary file for each destination.
    files: BTreeMap<PathBuf, PathBuf>,
    steps: Vec<Step>,
    next_name: u64,
}

enum Step {
    Created(PathBuf),
    CreatedDirectory(PathBuf),
    Renamed {
        temporary: PathBuf,
        destination: PathBuf,
    },
    /// The temporary name now has what was replaced.
    Exchanged {
        temporary: PathBuf,
        destination: PathBuf,
    },
}

impl Staging {
    /// Also returns the mode of the file that it will replace. A link at `path` is followed.
    pub(super) fn create_file(&mut self, path: &Path) -> io::Result<(File, Option<u32>)> {
        let (destination, old) = follow_links(path)?;
        if let Some(old) = &old {
            require_regular(old)?;
            // A rename would replace even a file that the user may not write to.
            if old.permissions().readonly() {
                File::options().append(true).open(&destination)?;
            }
        }
        let (temporary, file) = self.create_beside(&destination, |it| File::create_new(it))?;
        if let Some(old) = &old {
            // Only root can keep another user's file theirs.
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
        }
        if let Some(earlier) = self.files.insert(destination, temporary) {
            fs::remove_file(earlier)?;
        }
        Ok((file, old.map(|it| it.permissions().mode() & 0o777)))
    }

    pub(super) fn create_link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        if let Some(earlier) = self.files.remove(path) {
            fs::remove_file(earlier)?;
        }
        let (temporary, ()) = self.create_beside(path, |it| symlink(target, it))?;
        self.put_in_place(temporary, path.into())
    }

    pub(super) fn create_directories(&mut self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|it| !it.is_dir()).collect();
        for directory in missing.into_iter().rev() {
            if self.files.contains_key(directory) {
                return Err(io::Error::from_raw_os_error(libc::ENOTDIR));
            }
            match fs::create_dir(directory) {
                Ok(()) => self.steps.push(Step::CreatedDirectory(directory.into())),
                Err(_) if directory.is_dir() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn commit(mut self) -> io::Result<()> {
        for (destination, temporary) in std::mem::take(&mut self.files) {
            self.put_in_place(temporary, destination.clone())
                .context(format_args!("write {}", destination.display()))?;
        }
        for step in std::mem::take(&mut self.steps) {
            if let Step::Exchanged { temporary, .. } = step {
                let _ = fs::remove_file(temporary);
            }
        }
        Ok(())
    }

    fn create_beside<T>(
        &mut self,
        destination: &Path,
        create: impl Fn(&Path) -> io::Result<T>,
    ) -> io::Result<(PathBuf, T)> {
        // `with_file_name` would put it inside such a path.
        let name = destination.file_name().ok_or(io::Error::from_raw_os_error(libc::EISDIR))?;
        if name.as_encoded_bytes().starts_with(TEMPORARY.as_bytes()) {
            let problem = format!("names that start with {TEMPORARY} are reserved");
            return Err(io::Error::new(ErrorKind::InvalidInput, problem));
        }
        loop {
            self.next_name += 1;
            let path = destination.with_file_name(format!("{TEMPORARY}{}", self.next_name));
            match create(&path) {
                Ok(created) => {
                    self.steps.push(Step::Created(path.clone()));
                    return Ok((path, created));
                }
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn put_in_place(&mut self, temporary: PathBuf, destination: PathBuf) -> io::Result<()> {
        let step = match if_exists(destination.symlink_metadata())? {
            Some(old) if old.is_dir() => return Err(io::Error::from_raw_os_error(libc::EISDIR)),
            Some(_) => {
                renameat_with(CWD, &temporary, CWD, &destination, RenameFlags::EXCHANGE)?;
                Step::Exchanged { temporary, destination }
            }
            None => {
                fs::rename(&temporary, &destination)?;
                Step::Renamed { temporary, destination }
            }
        };
        self.steps.push(step);
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A step fails to be undone only if a process has changed its result, which then stays.
        for step in self.steps.iter().rev() {
            let _ = match step {
                Step::Created(path) => fs::remove_file(path),
                Step::CreatedDirectory(path) => fs::remove_dir(path),
                Step::Renamed { temporary, destination } => fs::rename(destination, temporary),
                Step::Exchanged { temporary, destination } => fs::rename(temporary, destination),
            };
        }
    }
}

/// Where writing to `path` would write, and what is there.
fn follow_links(path: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        match if_exists(path.symlink_metadata())? {
            Some(it) if it.is_symlink() => path = path.with_file_name(fs::read_link(&path)?),
            found => return Ok((path, found)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}
