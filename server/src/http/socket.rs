//! A client's socket, with a write timeout and a lingering close.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use crate::connections::Registration;
use crate::util::lock;

/// A closing socket discards input until the client is silent for this long, up to a maximum.
const LINGER_IDLE: Duration = Duration::from_millis(500);
const LINGER_MAX: Duration = Duration::from_secs(5);

/// The total time that the writes of one response may wait for the client.
#[derive(Clone)]
pub(crate) struct WriteTimeout {
    total: Duration,
    left: Arc<Mutex<Duration>>,
}

impl WriteTimeout {
    pub(crate) fn new(total: Duration) -> Self {
        Self { total, left: Arc::new(Mutex::new(total)) }
    }

    pub(crate) fn reset(&self) {
        *lock(&self.left) = self.total;
    }
}

/// Completes when the client closes its side, even if data is still unread.
pub(crate) fn closed_by_peer(stream: &TcpStream) -> io::Result<impl Future<Output = ()> + use<>> {
    let watched = TcpStream::from_std(stream.as_fd().try_clone_to_owned()?.into())?;
    Ok(async move {
        while watched.ready(Interest::READABLE).await.is_ok_and(|ready| !ready.is_read_closed()) {
            // Clears the readiness without consuming any data.
            let _ =
                watched.try_io(Interest::READABLE, || Err::<(), _>(ErrorKind::WouldBlock.into()));
        }
    })
}

pub(crate) struct Socket {
    stream: TcpStream,
    /// Kept here because, after an upgrade, the socket outlives the HTTP connection.
    registration: Registration,
    write_timeout: WriteTimeout,
    /// Set while a write is waiting for the client.
    stalled: Option<Pin<Box<Sleep>>>,
    /// Set after shutdown: the deadline for lingering, and the idle timer.
    lingering: Option<(Instant, Pin<Box<Sleep>>)>,
}

impl Socket {
    pub(crate) fn new(
        stream: TcpStream,
        registration: Registration,
        write_timeout: WriteTimeout,
    ) -> Self {
        let _ = stream.set_nodelay(true);
        Self { stream, registration, write_timeout, stalled: None, lingering: None }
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
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, write_timeout, stalled, .. } = self.get_mut();
        let written = Pin::new(stream).poll_write_vectored(context, buffers);
        if written.is_pending() {
            let timer = stalled.get_or_insert_with(|| Box::pin(sleep(*lock(&write_timeout.left))));
            return timer.as_mut().poll(context).map(|()| Err(ErrorKind::TimedOut.into()));
        }
        if let Some(timer) = stalled.take() {
            *lock(&write_timeout.left) = timer.deadline().saturating_duration_since(Instant::now());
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
    /// would never see why it was rejected.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, lingering, .. } = self.get_mut();
        if lingering.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(context))?;
        }
        let (deadline, timer) = lingering
            .get_or_insert_with(|| (Instant::now() + LINGER_MAX, Box::pin(sleep(LINGER_IDLE))));
        let mut discarded = [0; 16 << 10];
        while Instant::now() < *deadline {
            let mut into = ReadBuf::new(&mut discarded);
            match Pin::new(&mut *stream).poll_read(context, &mut into) {
                Poll::Pending => return timer.as_mut().poll(context).map(Ok),
                Poll::Ready(Ok(())) if !into.filled().is_empty() => {
                    timer.as_mut().reset(Instant::now() + LINGER_IDLE);
                }
                Poll::Ready(_) => break,
            }
        }
        Poll::Ready(Ok(()))
    }
}
