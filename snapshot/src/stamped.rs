//! Large files with a checksum. A finished one has a modification time that follows from its
//! checksum, so it is read in full only after something has touched it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, SeekFrom, linkat, seek};
use rustix::io::Errno;

use crate::memory::{Checksum, for_each_run_of};
use crate::{Error, create_read_only, failed, invalid};

/// Any later write replaces it. It carries 30 bits of the checksum, so another snapshot's file does
/// not pass as untouched. With more it could lie in the future.
pub(crate) fn stamp(checksum: u32) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1 + u64::from(checksum >> 2))
}

pub(crate) fn flush_and_stamp(file: &File, checksum: u32) -> io::Result<()> {
    // Sync first, because some file systems update the mtime on writeback.
    file.sync_all()?;
    file.set_modified(stamp(checksum))
}

/// It stays usable after it is removed or replaced.
#[derive(Debug)]
pub(crate) struct StampedFile {
    pub(crate) file: File,
    pub(crate) path: PathBuf,
    size: u64,
    checksum: u32,
    /// Its mtime when it was last found intact. In a copy of the file, this is not the stamp.
    modified: Option<SystemTime>,
}

impl StampedFile {
    pub(crate) fn open(path: PathBuf, size: u64, checksum: u32) -> Result<Self, Error> {
        let file = File::open(&path).map_err(failed("open", &path))?;
        let opened = Self { file, path, size, checksum, modified: Some(stamp(checksum)) };
        Ok(Self { modified: opened.check()?, ..opened })
    }

    /// Checks the length, and the checksum if the file was touched. Returns its mtime.
    pub(crate) fn check(&self) -> Result<Option<SystemTime>, Error> {
        let modified = self.checked_metadata()?.modified().ok();
        if modified != self.modified {
            self.verify()?;
        }
        Ok(modified)
    }

    pub(crate) fn verify(&self) -> Result<(), Error> {
        self.checked_metadata()?;
        let mut checksum = Checksum::default();
        let add = |bytes: &[u8], offset| {
            checksum.add(bytes, offset);
            Ok(())
        };
        self.for_each_run(add).map_err(failed("read", &self.path))?;
        match checksum.finish(self.size) == self.checksum {
            true => Ok(()),
            false => Err(invalid(&self.path, "its checksum does not match".into())),
        }
    }

    /// Gives the file another name. It is copied if it has lost its last one, or cannot have more.
    pub(crate) fn link(&self, target: &Path) -> io::Result<()> {
        let source = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        linkat(CWD, source, CWD, target, AtFlags::SYMLINK_FOLLOW).or_else(|_| {
            let copy = create_read_only(target)?;
            copy.set_len(self.size)?;
            self.for_each_run(|bytes, offset| copy.write_all_at(bytes, offset))?;
            copy.set_modified(stamp(self.checksum))
        })
    }

    /// Holes are not read, since that would fill the page cache with zeros.
    fn for_each_run(&self, mut visit: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<()> {
        let mut end = 0;
        loop {
            let start = match seek(&self.file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(()),
                start => start?,
            };
            end = seek(&self.file, SeekFrom::Hole(start))?;
            let read = |chunk: &mut [u8], offset| self.file.read_exact_at(chunk, offset);
            for_each_run_of(start..end, &mut Vec::new(), read, &mut visit)?;
        }
    }

    fn checked_metadata(&self) -> Result<fs::Metadata, Error> {
        let metadata = self.file.metadata().map_err(failed("inspect", &self.path))?;
        let (found, expected) = (metadata.len(), self.size);
        if found != expected {
            return Err(invalid(&self.path, format!("it has {found} bytes instead of {expected}")));
        }
        Ok(metadata)
    }
}
