//! Where the launcher's program comes from.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::error::{Context, Error};

const ADVICE: &str = "Where programs may not run from memory, install oncevm-worker and name it \
                      in ONCEVM_WORKER or with Builder::worker";

/// The `oncevm-worker` program.
#[derive(Debug)]
pub struct Program {
    pub(crate) path: PathBuf,
    memory: Option<File>,
}

impl Program {
    /// A program at `path`.
    pub fn at(path: PathBuf) -> Self {
        Self { path, memory: None }
    }

    /// The program's bytes, which are put in a sealed file in memory.
    pub fn in_memory(bytes: &[u8]) -> Result<Self, Error> {
        let make = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            // Linux before 6.3 does not know the last flag, and needs none.
            let fd = memfd_create("oncevm-worker", flags | MemfdFlags::EXEC)
                .or_else(|_| memfd_create("oncevm-worker", flags))?;
            let mut file = File::from(fd);
            file.write_all(bytes)?;
            fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
            Ok::<_, std::io::Error>(file)
        };
        let file = make()
            .map_err(|cause| format!("{cause}. {ADVICE}"))
            .context("store the worker in memory")?;
        Ok(Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), memory: Some(file) })
    }

    pub(crate) fn cannot_start(&self, cause: std::io::Error) -> Error {
        let message = match self.memory {
            Some(_) if cause.kind() == ErrorKind::WouldBlock => {
                format!("cannot start the built-in worker: {cause}. Raise the limit on processes")
            }
            Some(_) => format!("cannot start the built-in worker: {cause}. {ADVICE}"),
            None => format!("cannot start the worker {}: {cause}", self.path.display()),
        };
        Error::with_source(message, cause)
    }
}
