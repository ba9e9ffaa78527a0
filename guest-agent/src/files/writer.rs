//! Makes the files that the host sends.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use oncevm_protocol::{Entry, Kind};

use super::node::{DEFAULT_MODE, require_regular};
use super::preopened::Preopened;
use super::staging::Staging;
use crate::error::Context;

const UMASK: u32 = 0o022;

#[derive(Default)]
pub(crate) struct Writer {
    current: Option<(PathBuf, Rc<File>)>,
    /// Set last, since a mode may forbid filling its directory.
    directory_modes: Vec<(PathBuf, u32)>,
    /// The first. Nothing is made after it.
    failure: Option<io::Error>,
    /// Without it, files are written in place.
    staging: Option<Staging>,
}

/// What a put has done.
pub(super) enum Made {
    /// A regular file, where there was nothing.
    NewFile,
    /// A file that no diff shows.
    Ignored,
    Other,
}

impl Writer {
    pub(super) fn staged() -> Self {
        Self { staging: Some(Staging::default()), ..Self::default() }
    }

    /// Makes the whole series fail.
    pub(super) fn fail(&mut self, error: io::Error) {
        self.failure = Some(error);
    }

    pub(super) fn put(&mut self, entry: &Entry, preopened: &mut Preopened) -> Made {
        let path = Path::new(OsStr::from_bytes(entry.path));
        self.current = None;
        if self.failure.is_some() {
            return Made::Other;
        }
        let made = self.make(path, entry, preopened).or_else(|error| match path.parent() {
            Some(parent) if error.kind() == ErrorKind::NotFound => {
                self.create_directories(parent)?;
                self.make(path, entry, preopened).map(|_| Made::Other)
            }
            _ => Err(error),
        });
        made.context(format_args!("write {}", path.display())).unwrap_or_else(|error| {
            self.failure = Some(error);
            Made::Other
        })
    }

    fn make(&mut self, path: &Path, entry: &Entry, preopened: &mut Preopened) -> io::Result<Made> {
        if let Some(file) = preopened.take(path, entry)? {
            self.current = Some((path.into(), file));
            return Ok(if preopened.has_written_main() { Made::Other } else { Made::Ignored });
        } else if (entry.kind, self.staging.is_some()) == (Kind::File, false)
            && entry.mode.is_none_or(|mode| mode & UMASK == 0)
        {
            let mode = entry.mode.unwrap_or(DEFAULT_MODE);
            if let Ok(file) = File::options().write(true).create_new(true).mode(mode).open(path) {
                self.current = Some((path.into(), file.into()));
                return Ok(Made::NewFile);
            }
        }
        let target = Path::new(OsStr::from_bytes(entry.target));
        match (entry.kind, &mut self.staging) {
            (Kind::Directory, _) => {
                self.create_directories(path)?;
                if self.staging.is_some() && entry.mode.is_some() {
                    // If the mode cannot be set, that must show before anything is replaced.
                    fs::set_permissions(path, path.metadata()?.permissions())?;
                }
                self.directory_modes.extend(entry.mode.map(|mode| (path.into(), mode)));
            }
            (Kind::Symlink, Some(staging)) => staging.create_link(path, target)?,
            (Kind::Symlink, None) => {
                let _ = fs::remove_file(path);
                symlink(target, path)?;
            }
            (Kind::File | Kind::Other, staging) => {
                let (file, old_mode) = match staging {
                    Some(staging) => staging.create_file(path)?,
                    None => (open_in_place(path)?, None),
                };
                let metadata = file.metadata()?;
                require_regular(&metadata)?;
                let mode = entry.mode.or(old_mode);
                if let Some(mode) = mode.filter(|it| *it != metadata.permissions().mode() & 0o7777)
                {
                    file.set_permissions(Permissions::from_mode(mode))?;
                }
                self.current = Some((path.into(), file.into()));
            }
        }
        Ok(Made::Other)
    }

    fn create_directories(&mut self, path: &Path) -> io::Result<()> {
        match &mut self.staging {
            Some(staging) => staging.create_directories(path),
            None => fs::create_dir_all(path),
        }
    }

    /// Returns the path that they were written to.
    pub(super) fn append(&mut self, bytes: &[u8]) -> Option<&Path> {
        if let Some((path, file)) = &self.current
            && let Err(error) =
                file.as_ref().write_all(bytes).context(format_args!("write {}", path.display()))
        {
            (self.current, self.failure) = (None, Some(error));
        }
        self.current.as_ref().map(|(path, _)| &**path)
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |it| Err(io::Error::new(it.kind(), it.to_string())))
    }

    pub(super) fn commit(self) -> io::Result<()> {
        self.check()?;
        // A file that is open for writing cannot be executed.
        drop(self.current);
        self.staging.map_or(Ok(()), Staging::commit)?;
        self.directory_modes.iter().rev().try_for_each(|(path, mode)| {
            fs::set_permissions(path, Permissions::from_mode(*mode))
                .context(format_args!("set the mode of {}", path.display()))
        })
    }
}

fn open_in_place(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
    options.open(path).or_else(|error| {
        // Opening a FIFO or a socket fails with a message that does not say so.
        path.metadata().map_or(Ok(()), |it| require_regular(&it)).and(Err(error))
    })
}
