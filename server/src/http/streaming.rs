//! A streaming response body that a blocking thread produces, with backpressure.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::Frame;
use oncevm_executor::Error;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::spawn_blocking;

use super::problem::Problem;

/// Beyond this, the producer waits for the client.
const MAX_BUFFERED_CHUNKS: usize = 4;

/// `guard` is dropped with the body. If `produce` fails after its first chunk, the connection is
/// aborted, so that the client cannot mistake a partial body for a complete one.
pub(crate) async fn stream(
    guard: impl Send + Unpin + 'static,
    produce: impl FnOnce(&Sink) -> Result<(), Error> + Send + 'static,
) -> Result<Body, Problem> {
    let (sender, mut rest) = mpsc::channel(MAX_BUFFERED_CHUNKS);
    spawn_blocking(move || {
        let sink = Sink(sender);
        let _ = sink.0.blocking_send(produce(&sink).map(|()| None));
    });
    // Headers wait for the first chunk, so that an early error still gets its own status.
    match rest.recv().await.ok_or_else(Problem::panicked)?? {
        None => Ok(Body::empty()),
        first => Ok(Body::new(StreamingBody { first, rest, _guard: guard })),
    }
}

/// `None` is the end.
type Chunk = Result<Option<Bytes>, Error>;

pub(crate) struct Sink(Sender<Chunk>);

impl Sink {
    /// Fails once the client has disconnected.
    pub(crate) fn send(&self, bytes: Bytes) -> io::Result<()> {
        self.0.blocking_send(Ok(Some(bytes))).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

struct StreamingBody<G> {
    first: Option<Bytes>,
    rest: Receiver<Chunk>,
    _guard: G,
}

impl<G: Unpin> HttpBody for StreamingBody<G> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let next = match self.first.take() {
            None => self.rest.poll_recv(context),
            first => Poll::Ready(Some(Ok(first))),
        };
        next.map(|chunk| match chunk {
            Some(Ok(bytes)) => bytes.map(Frame::data).map(Ok),
            _ => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }
}
