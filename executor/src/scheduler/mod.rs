//! How a call waits. Code that waits is written once, as an `async fn` that takes a [`Scheduler`].
//! The blocking API drives it with [`block_on`], and the async API awaits it on tokio.

use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::event::poll_readable;
use crate::guest::Pending;
use crate::{Cancel, Error};

#[cfg(feature = "tokio")]
pub(crate) mod on_tokio;

#[derive(Clone)]
pub(crate) enum Scheduler {
    /// Everything blocks the calling thread, so no future is ever pending.
    Thread,
    #[cfg(feature = "tokio")]
    Tokio(on_tokio::Runtime),
}

/// Runs a future that uses only [`Scheduler::Thread`].
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("Scheduler::Thread never yields"),
    }
}

impl Scheduler {
    /// Runs work that may block. If the future is dropped first, the work may never start.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        match self {
            Self::Thread => work(),
            #[cfg(feature = "tokio")]
            Self::Tokio(runtime) => runtime.blocking(work).await,
        }
    }

    /// Returns when `fd` is readable, when `cancel` fires, or after `timeout`. On tokio, no other
    /// task may be waiting on the same `fd` or `cancel`.
    pub(crate) async fn wait(
        &self,
        fd: BorrowedFd<'_>,
        timeout: Duration,
        cancel: Option<&Cancel>,
    ) -> Result<(), Error> {
        let cancel = cancel.map(|cancel| cancel.event().fd());
        match self {
            Self::Thread => poll_readable([fd].into_iter().chain(cancel), timeout),
            #[cfg(feature = "tokio")]
            Self::Tokio(_) => on_tokio::wait(fd, timeout, cancel).await?,
        }
        Ok(())
    }

    /// Waits up to `timeout` for a guest's answer, and returns whether it has come.
    pub(crate) async fn wait_for(
        &self,
        pending: &Pending,
        timeout: Duration,
    ) -> Result<bool, Error> {
        match self {
            // The session may have no thread of its own.
            Self::Thread => _ = pending.wait(timeout),
            #[cfg(feature = "tokio")]
            Self::Tokio(_) => on_tokio::wait(pending.event(), timeout, None).await?,
        }
        Ok(pending.is_ready())
    }
}
