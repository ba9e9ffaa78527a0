//! A client's socket, which gives up on a slow reader and closes without losing the last answer.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use crate::connections::Registration;

/// How long a closing socket listens to a client that is quiet, and to one that is not.
const LINGER_QUIET: Duration = Duration::from_millis(500);
const LINGER_MOST: Duration = Duration::from_secs(5);

/// How long one response may wait, in all, for the client to read it.
#[derive(Clone)]
pub(crate) struct Patience {
    whole: Duration,
    left: Arc<Mutex<Duration>>,
}

impl Patience {
    pub(crate) fn new(whole: Duration) -> Self {
        Self { whole, left: Arc::new(Mutex::new(whole)) }
    }

    pub(crate) fn renew(&self) {
        *self.left() = self.whole;
    }

    fn left(&self) -> MutexGuard<'_, Duration> {
        self.left.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Ends when the client has closed its side, whatever is still unread.
pub(crate) fn hang_up(stream: &TcpStream) -> io::Result<impl Future<Output = ()> + use<>> {
    let watched = TcpStream::from_std(stream.as_fd().try_clone_to_owned()?.into())?;
    Ok(async move {
        while watched.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
            // This forgets the event, and leaves the bytes to the server.
            let _ =
                watched.try_io(Interest::READABLE, || Err::<(), _>(ErrorKind::WouldBlock.into()));
        }
    })
}

pub(crate) struct Socket {
    stream: TcpStream,
    /// Here, since after an upgrade the socket outlives its server.
    registration: Registration,
    patience: Patience,
    /// Set while a write is waiting for the client.
    stalled: Option<Pin<Box<Sleep>>>,
    /// Set once we have stopped writing: when to stop listening at the latest, and for now.
    lingering: Option<(Instant, Pin<Box<Sleep>>)>,
}

impl Socket {
    pub(crate) fn new(stream: TcpStream, registration: Registration, patience: Patience) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream, registration, patience, stalled: None, lingering: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, patience, stalled, .. } = self.get_mut();
        let written = Pin::new(stream).poll_write_vectored(context, pieces);
        if written.is_pending() {
            let timer = stalled.get_or_insert_with(|| Box::pin(sleep(*patience.left())));
            return timer.as_mut().poll(context).map(|()| Err(ErrorKind::TimedOut.into()));
        }
        if let Some(timer) = stalled.take() {
            *patience.left() = timer.deadline().saturating_duration_since(Instant::now());
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.registration.0.flushed();
        Poll::Ready(Ok(()))
    }

    /// Closing with bytes unread resets the connection, and a client that is still sending a body
    /// would never see why it was refused.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, lingering, .. } = self.get_mut();
        if lingering.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let (latest, timer) = lingering
            .get_or_insert_with(|| (Instant::now() + LINGER_MOST, Box::pin(sleep(LINGER_QUIET))));
        let mut discarded = [0; 16 << 10];
        while Instant::now() < *latest {
            let mut into = ReadBuf::new(&mut discarded);
            match Pin::new(&mut *stream).poll_read(context, &mut into) {
                Poll::Pending => return timer.as_mut().poll(context).map(Ok),
                Poll::Ready(Ok(())) if !into.filled().is_empty() => {
                    timer.as_mut().reset(Instant::now() + LINGER_QUIET);
                }
                Poll::Ready(_) => break,
            }
        }
        Poll::Ready(Ok(()))
    }
}
