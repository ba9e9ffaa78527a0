//! The files that a job arrives and leaves in.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use oncevm_protocol::{JobFile, ToHost, paths};

use crate::link::Link;
use crate::sys::{self, Attempt};

pub(crate) struct JobFiles {
    /// These two are made and opened before the snapshot, which leaves a run only the write.
    main: Option<(PathBuf, File)>,
    inputs: File,
    user: [u32; 2],
    program: Option<File>,
    /// Whether the source file holds a byte that is not the job's.
    has_placeholder: bool,
}

impl JobFiles {
    pub(crate) fn create(main_file: Option<&str>, user: [u32; 2]) -> io::Result<Self> {
        let main = main_file.map(|name| {
            let path = Path::new(paths::WORKSPACE).join(name);
            create_warm(&path, user).map(|file| (path, file))
        });
        let inputs = create_warm(paths::INPUTS.as_ref(), user)?;
        Ok(Self { main: main.transpose()?, inputs, user, program: None, has_placeholder: false })
    }

    /// Writing over a byte spares the kernel clearing the rest of its page.
    pub(crate) fn hold_place(&mut self) -> io::Result<()> {
        self.has_placeholder = true;
        self.main.iter().try_for_each(|(_, file)| file.write_all_at(b"\n", 0))
    }

    pub(crate) fn append(&mut self, which: JobFile, bytes: &[u8]) -> io::Result<()> {
        self.has_placeholder &= which != JobFile::Main || bytes.is_empty();
        let file = match (which, &mut self.main, &mut self.program) {
            (JobFile::Main, Some((_, file)), _) | (JobFile::Program, _, Some(file)) => file,
            (JobFile::Inputs, ..) => &mut self.inputs,
            (JobFile::Program, _, none) => {
                none.insert(create(paths::PROGRAM.as_ref(), 0o755, self.user)?)
            }
            _ => return Err(io::Error::other(format!("{which:?} cannot be written"))),
        };
        file.write_all(bytes).to(format_args!("store the job's {which:?} file"))
    }

    pub(crate) fn main_path(&self) -> Option<&Path> {
        self.main.as_ref().map(|(path, _)| &**path)
    }

    pub(crate) fn remove_main(&mut self) -> io::Result<()> {
        self.main.take().map_or(Ok(()), |(path, _)| fs::remove_file(path))
    }

    /// Call it before a program starts.
    pub(crate) fn finish(&mut self) -> io::Result<()> {
        // A file that is open for writing cannot be executed.
        self.program = None;
        match &self.main {
            Some((_, file)) if std::mem::take(&mut self.has_placeholder) => file.set_len(0),
            _ => Ok(()),
        }
    }
}

/// An empty file that has been through a first write, and has its first page.
fn create_warm(path: &Path, user: [u32; 2]) -> io::Result<File> {
    let file = create(path, 0o644, user)?;
    file.write_all_at(&[0], 0)?;
    file.set_len(0)?;
    sys::reserve_first_page(&file)?;
    Ok(file)
}

fn create(path: &Path, mode: u32, [user, group]: [u32; 2]) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(true).mode(mode).open(path);
    file.and_then(|file| fchown(&file, Some(user), Some(group)).map(|()| file))
        .to(format_args!("create {}", path.display()))
}

/// Sends at most `limit` bytes of a file that the program left, if it left one.
pub(crate) fn send(
    link: &mut Link,
    which: JobFile,
    limit: u64,
    buffer: &mut [u8],
) -> io::Result<()> {
    let path = match which {
        JobFile::Result => paths::RESULT,
        JobFile::Error => paths::ERROR,
        JobFile::Program => paths::PROGRAM,
        JobFile::Main | JobFile::Inputs => return Ok(()),
    };
    // The user owns the folder, so this may be a link to root's files, or a FIFO.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let Ok(file) = File::options().read(true).custom_flags(flags).open(path) else { return Ok(()) };
    let mut file = file.take(limit);
    while let Ok(count @ 1..) = file.read(buffer) {
        link.queue(&ToHost::File(which, &buffer[..count]))?;
        if count < buffer.len() {
            break;
        }
    }
    Ok(())
}
