//! A response's body that a blocking thread produces, as fast as the client takes it.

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

/// Past these, a client that reads slowly slows the producer down.
const PIECES_AHEAD: usize = 4;

/// `guard` is dropped with the body. If `produce` fails after its first piece, the connection is
/// broken off, so that the client cannot take a part for the whole.
pub(crate) async fn stream(
    guard: impl Send + Unpin + 'static,
    produce: impl FnOnce(&Sink) -> Result<(), Error> + Send + 'static,
) -> Result<Body, Problem> {
    let (sender, mut rest) = mpsc::channel(PIECES_AHEAD);
    spawn_blocking(move || {
        let sink = Sink(sender);
        let _ = sink.0.blocking_send(produce(&sink).map(|()| None));
    });
    // The head waits for the first piece, so that a refusal still has its own status.
    match rest.recv().await.ok_or_else(Problem::panicked)?? {
        None => Ok(Body::empty()),
        first => Ok(Body::new(Pieces { first, rest, _guard: guard })),
    }
}

/// `None` is the end.
type Piece = Result<Option<Bytes>, Error>;

pub(crate) struct Sink(Sender<Piece>);

impl Sink {
    /// It fails once the client has gone.
    pub(crate) fn send(&self, bytes: Bytes) -> io::Result<()> {
        self.0.blocking_send(Ok(Some(bytes))).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

struct Pieces<G> {
    first: Option<Bytes>,
    rest: Receiver<Piece>,
    _guard: G,
}

impl<G: Unpin> HttpBody for Pieces<G> {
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
        next.map(|piece| match piece {
            Some(Ok(bytes)) => bytes.map(Frame::data).map(Ok),
            _ => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }
}
