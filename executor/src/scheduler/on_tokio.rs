//! Blocking work and waits on a tokio runtime.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{future, io, panic};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use crate::error::{Context, Error};

/// Captures a task's context, and returns a function that enters it on another thread.
pub(crate) type ContextHook =
    Arc<dyn Fn() -> Box<dyn FnOnce() -> Box<dyn Any> + Send> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Runtime {
    handle: Handle,
    context: Option<ContextHook>,
}

struct AbortOnDrop(AbortHandle);

impl Runtime {
    /// Panics outside a tokio runtime.
    pub(crate) fn current(context: Option<ContextHook>) -> Self {
        Self { handle: Handle::current(), context }
    }

    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let enter = self.context.as_ref().map(|capture| capture());
        let task = self.handle.spawn_blocking(move || {
            let _entered = enter.map(|enter| enter());
            work()
        });
        let _abort = AbortOnDrop(task.abort_handle());
        match task.await {
            Ok(outcome) => outcome,
            Err(error) if error.is_panic() => panic::resume_unwind(error.into_panic()),
            Err(error) => Err(error).context("run a task on the tokio runtime"),
        }
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(super) async fn wait(
    fd: BorrowedFd<'_>,
    timeout: Duration,
    cancel: Option<BorrowedFd<'_>>,
) -> Result<(), Error> {
    let outcome = tokio::select! {
        outcome = readable(Some(fd)) => outcome,
        outcome = readable(cancel) => outcome,
        () = tokio::time::sleep(timeout) => Ok(()),
    };
    outcome.context("wait for an event")
}

#[allow(deprecated, reason = "the successor is unsafe; a BorrowedFd stays open, as both require")]
pub(super) async fn readable(fd: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let Some(fd) = fd else { return future::pending().await };
    AsyncFd::with_interest(fd, Interest::READABLE)?.readable().await.map(drop)
}
