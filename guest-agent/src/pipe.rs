//! The pipe through which bulk data is spliced, so that its bytes are not copied.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use oncevm_protocol::MAX_BULK;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

/// Whoever fills it also empties it.
pub(crate) struct Pipe {
    reader: File,
    writer: File,
    /// How many bytes it holds.
    len: usize,
}

impl Pipe {
    pub(crate) fn new() -> io::Result<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setpipe_size(&writer, MAX_BULK)?;
        Ok(Self { reader: reader.into(), writer: writer.into(), len: 0 })
    }

    /// For a few bytes.
    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).map(|()| self.len += bytes.len())
    }

    /// Takes up to `max` bytes, and returns how many. It waits for no socket.
    pub(crate) fn fill_from(&mut self, source: impl AsFd, max: usize) -> io::Result<usize> {
        let count = splice(source, None, &self.writer, None, max, SpliceFlags::NONBLOCK)?;
        self.len += count;
        Ok(count)
    }

    /// Gives `socket` as much as it takes.
    pub(crate) fn pass_to(&mut self, socket: impl AsFd) {
        while self.len > 0
            && let Ok(count @ 1..) =
                splice(&self.reader, None, &socket, None, self.len, SpliceFlags::empty())
        {
            self.len -= count;
        }
    }

    /// Appends all that it holds to `out`.
    pub(crate) fn empty_into(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        let start = out.len();
        out.resize(start + std::mem::take(&mut self.len), 0);
        self.reader.read_exact(&mut out[start..])
    }
}
