//! Signals between threads, which can be polled together with other descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::error::{Context, Error};
use crate::lock;

/// A flag that is backed by an eventfd.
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
            // The counter is far from its limit, so this cannot fail.
            let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
        }
    }

    /// A `set` at the same time may be lost, so look at what it signals afterwards.
    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.fd, &mut [0; 8]);
        self.is_set.store(false, Ordering::SeqCst);
    }

    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(Ordering::SeqCst)
    }

    /// Readable while the event is set.
    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Returns when one of `fds` is readable, or after `timeout`.
pub(crate) fn poll_readable<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, timeout: Duration) {
    let started = Instant::now();
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    while let Some(left) = timeout.checked_sub(started.elapsed()) {
        if let Ok(1..) = poll(&mut fds, Timespec::try_from(left).ok().as_ref()) {
            return;
        }
    }
}

/// Cancels the runs that it is attached to, from any thread. Clones share their state.
#[derive(Clone, Debug)]
pub struct Cancel(Arc<CancelState>);

#[derive(Debug)]
struct CancelState {
    event: Event,
    children: Mutex<Vec<Weak<CancelState>>>,
}

impl Cancel {
    /// Fails only if the process is out of file descriptors.
    pub fn new() -> Result<Self, Error> {
        Ok(Self(Arc::new(CancelState { event: Event::new()?, children: Mutex::default() })))
    }

    /// Cancels the runs in progress, and any that it is attached to later.
    pub fn cancel(&self) {
        self.0.event.set();
        for child in lock(&self.0.children).drain(..).filter_map(|child| child.upgrade()) {
            Self(child).cancel();
        }
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.event.is_set()
    }

    /// A `Cancel` that fires with this one, and that can also be fired alone.
    pub(crate) fn child(&self) -> Result<Self, Error> {
        let child = Self::new()?;
        let mut children = lock(&self.0.children);
        children.retain(|child| child.strong_count() > 0);
        children.push(Arc::downgrade(&child.0));
        if self.is_cancelled() {
            child.cancel();
        }
        Ok(child)
    }

    pub(crate) fn event(&self) -> &Event {
        &self.0.event
    }
}
