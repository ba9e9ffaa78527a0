//! How a call waits. Code that waits is written once, as an `async fn` that takes a [`Scheduler`].
//! The blocking API drives it with [`block_on`], and the async API awaits it on tokio.

use std::os::fd::{AsFd, BorrowedFd};
use std::pin::pin;
use std::task::{self, Poll, Waker};
use std::time::Duration;
use std::{io, panic, thread};

use crate::error::Context;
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
    match pin!(future).poll(&mut task::Context::from_waker(Waker::noop())) {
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

    /// Like [`Self::blocking`], but gives [`Error::Cancelled`] if `cancel` fires before the work
    /// ends. Work that has begun then goes on alone.
    pub(crate) async fn until_cancelled<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
        cancel: Option<&Cancel>,
    ) -> Result<T, Error> {
        match (self, cancel) {
            (_, None) => self.blocking(work).await,
            (Self::Thread, Some(cancel)) => on_own_thread(work, cancel),
            #[cfg(feature = "tokio")]
            (Self::Tokio(runtime), Some(cancel)) => tokio::select! {
                biased;
                outcome = runtime.blocking(work) => outcome,
                fired = on_tokio::readable(Some(cancel.event().fd())) => {
                    fired.context("wait for an event").and(Err(Error::Cancelled))
                }
            },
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

fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    cancel: &Cancel,
) -> Result<T, Error> {
    // The thread holds one end until its work has ended, even by a panic.
    let (ended, working) = io::pipe().context("make a pipe")?;
    let thread = thread::Builder::new().name("oncevm-prepare".into()).spawn(move || {
        let _working = working;
        work()
    });
    let thread = thread.context("start a thread")?;
    poll_readable([ended.as_fd(), cancel.event().fd()].into_iter(), Duration::MAX);
    if cancel.is_cancelled() {
        return Err(Error::Cancelled);
    }
    thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
}
