//! `AsyncRead` and `AsyncWrite` for a sandbox's files and ports.

use std::convert::Infallible;
use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, future, mem};

use oncevm_grants::Connection;
use oncevm_protocol::MAX_CHUNK;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;

use crate::scheduler::Scheduler;
use crate::{Port, lock};

type IoFuture<T> = Pin<Box<dyn Future<Output = io::Result<T>> + Send>>;

fn blocking_io<T: Send + 'static>(
    scheduler: &Scheduler,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> IoFuture<T> {
    let scheduler = scheduler.clone();
    Box::pin(async move { scheduler.blocking(|| Ok(work())).await.map_err(io::Error::other)? })
}

/// Reads from a function that fetches one chunk at a time. An empty chunk is end-of-file.
pub(super) struct ChunkReader {
    chunk: Cursor<Vec<u8>>,
    fetching: Option<IoFuture<Vec<u8>>>,
    fetch: Box<dyn Fn() -> IoFuture<Vec<u8>> + Send>,
}

impl ChunkReader {
    fn new(fetch: impl Fn() -> IoFuture<Vec<u8>> + Send + 'static) -> Self {
        Self { chunk: Cursor::default(), fetching: None, fetch: Box::new(fetch) }
    }

    /// Fetches each chunk on a blocking thread.
    pub(super) fn blocking(scheduler: Scheduler, reader: impl Read + Send + 'static) -> Self {
        let reader = Arc::new(Mutex::new(reader));
        Self::new(move || {
            let reader = reader.clone();
            blocking_io(&scheduler, move || {
                let mut chunk = vec![0; MAX_CHUNK];
                let count = lock(&reader).read(&mut chunk)?;
                chunk.truncate(count);
                Ok(chunk)
            })
        })
    }
}

impl AsyncRead for ChunkReader {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { chunk, fetching, fetch } = self.get_mut();
        if chunk.position() == chunk.get_ref().len() as u64 && into.remaining() > 0 {
            let fetched = ready!(fetching.get_or_insert_with(fetch).as_mut().poll(context));
            *fetching = None;
            *chunk = Cursor::new(fetched?);
        }
        Pin::new(chunk).poll_read(context, into)
    }
}

/// Returns a blocking reader of `content`, and the future that feeds it. If that is dropped early,
/// the reader fails, so that a part of the content is never taken for all of it.
pub(super) fn blocking_reader(
    mut content: impl AsyncRead + Unpin,
) -> (ChannelReader, impl Future<Output = Infallible>) {
    let (sender, chunks) = mpsc::channel(1);
    let feed = async move {
        loop {
            let mut chunk = Vec::with_capacity(MAX_CHUNK);
            let read = content.read_buf(&mut chunk).await;
            let is_last = !matches!(read, Ok(1..));
            if sender.send(read.map(|_| chunk)).await.is_err() || is_last {
                return future::pending().await;
            }
        }
    };
    (ChannelReader { chunks, chunk: Cursor::default(), has_ended: false }, feed)
}

pub(super) struct ChannelReader {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    chunk: Cursor<Vec<u8>>,
    has_ended: bool,
}

impl Read for ChannelReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if !self.has_ended && self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let chunk = self.chunks.blocking_recv().ok_or(ErrorKind::UnexpectedEof)?;
            // No chunk follows an error, so the caller must not retry as it would an interruption.
            let chunk = chunk.map_err(|error| match error.kind() {
                ErrorKind::Interrupted => io::Error::other(error),
                _ => error,
            })?;
            (self.has_ended, self.chunk) = (chunk.is_empty(), Cursor::new(chunk));
        }
        Read::read(&mut self.chunk, into)
    }
}

/// A TCP connection to a server in a [`crate::Sandbox`], which is not idle while this exists.
///
/// A read that waits holds no thread. Shutting it down lets the server read an end-of-file. Dropping
/// it discards writes that were not flushed.
pub struct AsyncPort {
    scheduler: Scheduler,
    port: Arc<Port>,
    /// The last write, which goes on after `poll_write` has returned.
    writing: Option<IoFuture<()>>,
    is_shut_down: bool,
    reader: ChunkReader,
}

impl AsyncPort {
    pub(super) fn new(scheduler: Scheduler, port: Port) -> Self {
        let port = Arc::new(port);
        let (own_scheduler, own_port) = (scheduler.clone(), port.clone());
        let reader =
            ChunkReader::new(move || Box::pin(receive(own_scheduler.clone(), own_port.clone())));
        Self { scheduler, port, writing: None, is_shut_down: false, reader }
    }
}

async fn receive(scheduler: Scheduler, port: Arc<Port>) -> io::Result<Vec<u8>> {
    if let Some(stream) = port.tunnel.incoming() {
        scheduler.wait_for(stream, Duration::MAX).await.map_err(io::Error::other)?;
    }
    port.tunnel.receive()
}

impl AsyncRead for AsyncPort {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, into)
    }
}

impl AsyncWrite for AsyncPort {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(context))?;
        let count = bytes.len().min(MAX_CHUNK);
        let (port, chunk) = (self.port.clone(), bytes[..count].to_vec());
        self.writing = Some(blocking_io(&self.scheduler, move || (&*port).write_all(&chunk)));
        // One poll hands it to a blocking thread. The next write or flush reports its outcome.
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()))?;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(writing) = &mut self.writing else { return Poll::Ready(Ok(())) };
        let outcome = ready!(writing.as_mut().poll(context));
        self.writing = None;
        Poll::Ready(outcome)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        if !mem::replace(&mut self.is_shut_down, true) {
            self.port.end_writing();
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for AsyncPort {
    fn drop(&mut self) {
        // Frees the thread of a write that the server is not reading.
        self.port.abort();
    }
}

impl fmt::Debug for AsyncPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AsyncPort").finish_non_exhaustive()
    }
}
