//! Reads the files of a `multipart/form-data` body, on a thread that may block.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::stream;
use multer::{Field, Multipart};
use tokio::runtime::Handle;
use tokio::task::yield_now;

use crate::http::BodyReader;

/// The parser keeps all that comes before the end of a part's headers, without a limit of its own.
const MAX_UNPARSED_BYTES: usize = 1 << 20;

pub(super) struct Parts {
    parser: Multipart<'static>,
    /// What the parser has been given since it last gave something back.
    unparsed: Arc<AtomicUsize>,
}

pub(super) struct Part {
    field: Field<'static>,
    chunk: Bytes,
    unparsed: Arc<AtomicUsize>,
}

impl Parts {
    pub(super) fn new(body: BodyReader, boundary: String) -> Self {
        let unparsed = Arc::new(AtomicUsize::new(0));
        let chunks = stream::try_unfold((body, unparsed.clone()), async |(mut body, unparsed)| {
            // The parser would otherwise read on for as long as more has arrived.
            yield_now().await;
            let Some(chunk) = body.next_chunk().await? else { return Ok(None) };
            if unparsed.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_UNPARSED_BYTES {
                return Err(io::Error::other("a part's headers are too long"));
            }
            Ok(Some((chunk, (body, unparsed))))
        });
        Self { parser: Multipart::new(chunks, boundary), unparsed }
    }

    pub(super) fn next(&mut self) -> io::Result<Option<Part>> {
        let field =
            Handle::current().block_on(self.parser.next_field()).map_err(io::Error::other)?;
        self.unparsed.store(0, Ordering::Relaxed);
        Ok(field.map(|field| Part { field, chunk: Bytes::new(), unparsed: self.unparsed.clone() }))
    }
}

impl Part {
    /// Clients escape these three characters as browsers do.
    pub(super) fn file_name(&self) -> Option<String> {
        let name = self.field.file_name()?.replace("\\\\", "\\");
        Some(name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r"))
    }
}

impl Read for Part {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let next = Handle::current().block_on(self.field.chunk()).map_err(io::Error::other)?;
            self.unparsed.store(0, Ordering::Relaxed);
            let Some(chunk) = next else { break };
            self.chunk = chunk;
        }
        (&*self.chunk.split_to(into.len().min(self.chunk.len()))).read(into)
    }
}
