//! The host's side of a block device.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use oncevm_devices::Disk;

use crate::control::lock;
use crate::error::Error;
use crate::scratch::{Scratch, ScratchState, file_size};

#[derive(Clone, Debug)]
pub(crate) enum HostDisk {
    ReadOnly { file: Arc<File>, size: u64 },
    Scratch(Arc<Mutex<Scratch>>),
}

impl HostDisk {
    pub(crate) fn read_only(files: &[Arc<File>]) -> Result<Vec<Self>, Error> {
        let open =
            |file: &Arc<File>| Ok(Self::ReadOnly { size: file_size(file)?, file: file.clone() });
        files.iter().map(open).collect()
    }

    pub(crate) fn scratch(
        state: ScratchState,
        base: Arc<File>,
        top: Arc<File>,
    ) -> Result<Self, Error> {
        Ok(Self::Scratch(Arc::new(Mutex::new(Scratch::new(state, base, top)?))))
    }
}

impl Disk for HostDisk {
    fn size(&self) -> u64 {
        match self {
            Self::ReadOnly { size, .. } => *size,
            Self::Scratch(scratch) => lock(scratch).size(),
        }
    }

    fn read_at(&mut self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        match self {
            Self::ReadOnly { file, .. } => file.read_exact_at(into, offset),
            Self::Scratch(scratch) => lock(scratch).read(offset, into),
        }
    }

    fn is_writable(&self) -> bool {
        matches!(self, Self::Scratch(_))
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::ReadOnly { .. } => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
            Self::Scratch(scratch) => lock(scratch).write(offset, bytes),
        }
    }
}
