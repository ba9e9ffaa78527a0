//! Streams what a blocking thread reads from a sandbox to the client.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use oncevm_executor::{Error, Sandbox};
use tokio::sync::mpsc::Sender;
use tokio::task::spawn_blocking;

use crate::access::SandboxAccess;
use crate::budget::Budget;
use crate::http::{Problem, WriteTimeout, streaming};

pub(crate) const BYTES: &str = "application/octet-stream";
const CHUNK_BYTES: usize = 64 << 10;

pub(crate) fn copy_file(mut file: impl Read, out: &mut dyn Write) -> Result<(), Error> {
    let copied = io::copy(&mut file, out).and_then(|_| out.flush());
    // An error that is not the executor's means that the client has disconnected.
    copied.or_else(|error| error.downcast().map_or(Ok(()), Err))
}

pub(crate) async fn download(
    access: SandboxAccess,
    timeout: WriteTimeout,
    media_type: &'static str,
    produce: impl FnOnce(&Sandbox, &mut dyn Write) -> Result<(), Error> + Send + 'static,
) -> Result<Response, Problem> {
    let (sender, chunks) = streaming::channel();
    let producer = spawn_blocking(move || {
        let writer = DownloadWriter { sender, budget: &access.caller.budget, timeout };
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, writer);
        let outcome = produce(access.sandbox(), &mut out);
        // Do not flush after a failure: a first chunk would commit the response to status 200.
        drop(out.into_parts());
        outcome
    });
    let body = streaming::body(chunks, async { Ok(producer.await??) }).await?;
    Ok(([(header::CONTENT_TYPE, media_type)], body).into_response())
}

struct DownloadWriter<'a> {
    sender: Sender<Bytes>,
    budget: &'a Arc<Budget>,
    timeout: WriteTimeout,
}

impl Write for DownloadWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = self.budget.track(bytes.into());
        self.sender.blocking_send(chunk).map_err(|_| io::ErrorKind::BrokenPipe)?;
        // A download may take any time, as long as the client keeps reading.
        self.timeout.reset();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
