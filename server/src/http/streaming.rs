//! A streaming response body, with backpressure.

use std::io::{self, ErrorKind};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, future, stream};
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::problem::Problem;

/// Beyond this, the producer waits for the client.
const MAX_BUFFERED_CHUNKS: usize = 4;

/// Sending fails once the client has disconnected.
pub(crate) fn channel() -> (Sender<Bytes>, Receiver<Bytes>) {
    mpsc::channel(MAX_BUFFERED_CHUNKS)
}

/// `outcome` is the producer's, and is awaited after the last chunk. An error before the first
/// chunk is returned, so that it gets its own status. A later one aborts the connection, so that
/// the client cannot mistake a partial body for a complete one.
pub(crate) async fn body(
    mut chunks: Receiver<Bytes>,
    outcome: impl Future<Output = Result<(), Problem>> + Send + 'static,
) -> Result<Body, Problem> {
    let Some(first) = chunks.recv().await else { return outcome.await.map(|()| Body::empty()) };
    let rest = stream::poll_fn(move |context| chunks.poll_recv(context));
    let abort = |_| Err(io::Error::from(ErrorKind::UnexpectedEof));
    let failure = stream::once(outcome).filter_map(move |it| future::ready(it.err().map(abort)));
    Ok(Body::from_stream(stream::iter([first]).chain(rest).map(Ok).chain(failure)))
}
