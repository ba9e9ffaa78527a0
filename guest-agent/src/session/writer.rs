//! Makes the files that the host sends.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use oncevm_protocol::session::{Entry, Kind};

use super::reader::require_regular;
use crate::sys::Attempt;

#[derive(Default)]
pub(super) struct Writer {
    current: Option<(PathBuf, File)>,
    /// Set last, since a mode may forbid filling its folder.
    folder_modes: Vec<(PathBuf, u32)>,
    /// The first. Nothing is made after it.
    failure: Option<io::Error>,
}

impl Writer {
    pub(super) fn put(&mut self, entry: &Entry) {
        let path = Path::new(OsStr::from_bytes(entry.path));
        self.current = None;
        if self.failure.is_none() {
            let made = self.make(path, entry).or_else(|error| match path.parent() {
                Some(parent) if error.kind() == ErrorKind::NotFound => {
                    fs::create_dir_all(parent).and_then(|()| self.make(path, entry))
                }
                _ => Err(error),
            });
            self.failure = made.to(format_args!("write {}", path.display())).err();
        }
    }

    fn make(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        match entry.kind {
            Kind::Directory => {
                fs::create_dir_all(path)?;
                self.folder_modes.extend(entry.mode.map(|mode| (path.into(), mode)));
            }
            Kind::Symlink => {
                let _ = fs::remove_file(path);
                symlink(OsStr::from_bytes(entry.target), path)?;
            }
            Kind::File | Kind::Other => {
                let mut options = File::options();
                options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
                let file = options.open(path).or_else(|error| {
                    // Opening a FIFO or a socket fails with words that do not say so.
                    path.metadata().map_or(Ok(()), |it| require_regular(&it)).and(Err(error))
                })?;
                let metadata = file.metadata()?;
                require_regular(&metadata)?;
                if let Some(mode) =
                    entry.mode.filter(|it| *it != metadata.permissions().mode() & 0o7777)
                {
                    file.set_permissions(Permissions::from_mode(mode))?;
                }
                self.current = Some((path.into(), file));
            }
        }
        Ok(())
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        if let Some((path, file)) = &mut self.current
            && let Err(error) = file.write_all(bytes).to(format_args!("write {}", path.display()))
        {
            (self.current, self.failure) = (None, Some(error));
        }
    }

    pub(super) fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |it| Err(io::Error::new(it.kind(), it.to_string())))
    }

    pub(super) fn commit(self) -> io::Result<()> {
        self.check()?;
        self.folder_modes.iter().rev().try_for_each(|(path, mode)| {
            fs::set_permissions(path, Permissions::from_mode(*mode))
                .to(format_args!("set the mode of {}", path.display()))
        })
    }
}

pub(super) fn remove(path: &[u8]) -> io::Result<()> {
    let path = Path::new(OsStr::from_bytes(path));
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(path),
        removed => removed,
    };
    removed.to(format_args!("remove {}", path.display()))
}
