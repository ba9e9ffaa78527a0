//! One-shot signals between threads, which can be polled together with other descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::error::{Context, Error};

/// A flag that is set once, backed by an eventfd.
#[derive(Debug)]
pub(crate) struct Event {
    is_set: AtomicBool,
    fd: OwnedFd,
}

impl Event {
    pub(crate) fn new() -> Result<Self, Error> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self { is_set: AtomicBool::new(false), fd: fd.context("make an event descriptor")? })
    }

    pub(crate) fn set(&self) {
        if !self.is_set.swap(true, Ordering::SeqCst) {
            // The first write to an eventfd cannot fail.
            let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
        }
    }

    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(Ordering::SeqCst)
    }

    /// Readable once the event is set.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Returns when one of `events` is set, or after `timeout`.
    pub(crate) fn wait_for_any(events: &[&Self], timeout: Duration) {
        let started = Instant::now();
        let mut fds: Vec<_> = events.iter().map(|it| PollFd::new(&it.fd, PollFlags::IN)).collect();
        while let Some(left) = timeout.checked_sub(started.elapsed())
            && !events.iter().any(|it| it.is_set())
        {
            let _ = poll(&mut fds, Timespec::try_from(left).ok().as_ref());
        }
    }

    /// Returns when this event is set, when `cancel` fires, or after `timeout`.
    pub(crate) fn wait(&self, timeout: Duration, cancel: Option<&Cancel>) {
        match cancel {
            Some(cancel) => Self::wait_for_any(&[self, cancel.event()], timeout),
            None => Self::wait_for_any(&[self], timeout),
        }
    }
}

/// Cancels the runs that it is attached to, from any thread. Clones share their state.
#[derive(Clone, Debug)]
pub struct Cancel(Arc<Event>);

impl Cancel {
    /// Fails only if the process is out of file descriptors.
    pub fn new() -> Result<Self, Error> {
        Ok(Self(Arc::new(Event::new()?)))
    }

    /// Cancels the runs in progress, and any that it is attached to later.
    pub fn cancel(&self) {
        self.0.set();
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_set()
    }

    pub(crate) fn event(&self) -> &Event {
        &self.0
    }
}
