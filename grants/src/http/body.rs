//! The bytes of a body, without their framing.

use std::io::{self, BufRead, Read};

use super::head::{Framing, malformed, read_head};

const MAX_CHUNK_LINE_BYTES: u64 = 1024;

/// Reads a body. A truncated body is an error.
pub(crate) struct Body<R> {
    source: R,
    framing: Framing,
    /// The bytes left in the body, or in the current chunk.
    left: u64,
    is_after_chunk: bool,
}

impl<R: BufRead> Body<R> {
    pub(crate) fn new(source: R, framing: Framing) -> Self {
        let left = match framing {
            Framing::Length(length) => length,
            Framing::UntilClose => u64::MAX,
            Framing::Empty | Framing::LengthOnly(_) | Framing::Chunked => 0,
        };
        Self { source, framing, left, is_after_chunk: false }
    }

    /// Reads the whole body, or returns `None` if it is longer than `limit`.
    pub(crate) fn read_all(self, limit: u64) -> io::Result<Option<Vec<u8>>> {
        if matches!(self.framing, Framing::Length(length) if length > limit) {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        let length = self.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
        Ok((length as u64 <= limit).then_some(bytes))
    }

    fn begin_chunk(&mut self) -> io::Result<()> {
        let broken = || malformed("a chunk of the body is malformed");
        if std::mem::replace(&mut self.is_after_chunk, true) && self.line()? != b"\r\n" {
            return Err(broken());
        }
        let line = self.line()?;
        match httparse::parse_chunk_size(&line) {
            Ok(httparse::Status::Complete((_, size)))
                if line.first().is_some_and(u8::is_ascii_hexdigit) =>
            {
                self.left = size;
            }
            _ => return Err(broken()),
        }
        if self.left == 0 {
            // Trailers are dropped.
            read_head(&mut self.source)?;
            self.framing = Framing::Empty;
        }
        Ok(())
    }

    fn line(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        (&mut self.source).take(MAX_CHUNK_LINE_BYTES).read_until(b'\n', &mut line)?;
        Ok(line)
    }
}

impl<R: BufRead> Read for Body<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 && self.framing == Framing::Chunked {
            self.begin_chunk()?;
        }
        let count = (&mut self.source).take(self.left).read(into)?;
        if count == 0 && self.left > 0 && !into.is_empty() && self.framing != Framing::UntilClose {
            return Err(malformed("the connection ended before the body did"));
        }
        self.left -= count as u64;
        Ok(count)
    }
}
