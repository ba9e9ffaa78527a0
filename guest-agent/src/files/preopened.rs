//! The files for a job's source and inputs. They are created and opened before the snapshot, which
//! leaves a run only the write.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use oncevm_protocol::{Entry, Kind, paths};
use rustix::fs::{FallocateFlags, fallocate};

use super::node::DEFAULT_MODE;
use crate::error::Context;

pub(crate) struct Preopened {
    /// `main.EXT`, which a warm runner may have open, with its path and the reserved one.
    source: Option<(File, [PathBuf; 2])>,
    inputs: Option<File>,
    /// Only for the cases of a batch.
    stdin: Option<File>,
    /// Files that have been written. Closing them takes time, so a plain job leaves them open.
    written: Vec<Rc<File>>,
    /// The same for a source under the reserved name, which only a new process could execute.
    renamed: Option<Rc<File>>,
}

impl Preopened {
    pub(super) fn create(source_paths: Option<[PathBuf; 2]>) -> io::Result<Self> {
        let source = source_paths.map(|paths| create(&paths[0]).map(|file| (file, paths)));
        let inputs = Some(create(paths::INPUTS.as_ref())?);
        Ok(Self {
            source: source.transpose()?,
            inputs,
            stdin: None,
            written: Vec::new(),
            renamed: None,
        })
    }

    /// Leaves the kernel with memory for a new file, and knowing that the reserved name is free.
    pub(super) fn warm_up(&self) {
        if let Some((_, [_, reserved])) = &self.source {
            let _ = File::create_new(reserved).and_then(|_| fs::remove_file(reserved));
        }
    }

    /// Writing over a byte spares the kernel clearing the rest of its page. The second write marks the
    /// page as active, which a run would otherwise do.
    pub(super) fn fill_source(&self) -> io::Result<()> {
        let Some((file, _)) = &self.source else { return Ok(()) };
        file.write_all_at(b"\n", 0).and_then(|()| file.write_all_at(b"\n", 0))
    }

    /// A runner expects an empty file as it starts.
    pub(crate) fn empty_source(&self) -> io::Result<()> {
        self.source.as_ref().map_or(Ok(()), |(file, _)| file.set_len(0))
    }

    /// The open file for `path`, if there is one. A source must be the first thing that is put.
    pub(super) fn take(&mut self, path: &Path, entry: &Entry) -> io::Result<Option<Rc<File>>> {
        let is_at =
            |other: &Path| entry.kind == Kind::File && entry.mode.is_none() && path == other;
        let file = match self.source.take_if(|(_, paths)| paths.iter().any(|it| is_at(it))) {
            Some((file, [main, _])) => {
                if entry.size == 0 {
                    file.set_len(0)?;
                }
                if main != path {
                    // So a runner that has the file open finds the source in it, under either name.
                    fs::rename(main, path)?;
                    let file = Rc::new(file);
                    self.renamed = Some(file.clone());
                    return Ok(Some(file));
                }
                Some(file)
            }
            None if is_at(paths::STDIN.as_ref()) => self.stdin.take(),
            None => self.inputs.take_if(|_| is_at(paths::INPUTS.as_ref())),
        };
        let file = file.map(Rc::new);
        if file.is_none() {
            self.written.clear();
        }
        self.remove_unused_source()?;
        self.written.extend(file.clone());
        Ok(file)
    }

    /// Whether a source has been put as `main.EXT`.
    pub(super) fn has_written_main(&self) -> bool {
        self.renamed.is_none() && !self.written.is_empty()
    }

    /// A file that is open for writing cannot be executed.
    pub(crate) fn close_written(&mut self) {
        (self.written, self.renamed) = Default::default();
    }

    pub(crate) fn remove_unused_source(&mut self) -> io::Result<()> {
        self.source.take().map_or(Ok(()), |(_, [main, _])| fs::remove_file(main))
    }

    /// Call it with the user's rights.
    pub(crate) fn prepare_batch(&mut self) -> io::Result<()> {
        self.close_written();
        self.stdin = Some(create(paths::STDIN.as_ref())?);
        self.remove_unused_source()
    }

    /// In a sandbox, a program may replace either file.
    pub(crate) fn discard(&mut self) -> io::Result<()> {
        self.inputs = None;
        self.remove_unused_source()
    }
}

/// An empty file that has been through a first write, and has its first page.
fn create(path: &Path) -> io::Result<File> {
    let file =
        File::options().write(true).create(true).truncate(true).mode(DEFAULT_MODE).open(path);
    let file = file.context(format_args!("create {}", path.display()))?;
    file.write_all_at(&[0], 0)?;
    file.set_len(0)?;
    fallocate(&file, FallocateFlags::KEEP_SIZE, 0, 1)?;
    Ok(file)
}
