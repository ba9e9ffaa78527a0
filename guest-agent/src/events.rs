//! The agent's one event loop, on rust-vmm's `event-manager`.
//!
//! Each descriptor is an edge-triggered subscriber that records its readiness, and its owner reads
//! or writes when it has room. So a descriptor is registered once, and never polled in vain.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

pub(crate) use event_manager::EventSet;
use event_manager::{
    EventManager, EventOps, Events, MutEventSubscriber, SubscriberId, SubscriberOps,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const CLOSED: EventSet = EventSet::HANG_UP.union(EventSet::READ_HANG_UP).union(EventSet::ERROR);

thread_local! {
    static MANAGER: RefCell<EventManager<Readiness>> =
        RefCell::new(EventManager::new().expect("the kernel has epoll"));
    /// How long the next wait may last.
    static TIMEOUT: Cell<Duration> = const { Cell::new(Duration::MAX) };
}

/// Sleeps until a descriptor becomes ready, unless there is work left.
pub(crate) fn wait() -> io::Result<()> {
    let timeout = TIMEOUT.replace(Duration::MAX).as_millis().try_into().unwrap_or(-1);
    MANAGER.with_borrow_mut(|it| it.run_with_timeout(timeout)).map(drop).map_err(io::Error::other)
}

/// Makes the next [`wait`] return at once.
pub(crate) fn run_again() {
    TIMEOUT.set(Duration::ZERO);
}

/// Makes the next [`wait`] return after `time` at the latest.
pub(crate) fn run_within(time: Duration) {
    TIMEOUT.set(TIMEOUT.get().min(time));
}

struct Readiness(Rc<Cell<EventSet>>);

impl MutEventSubscriber for Readiness {
    fn init(&mut self, _: &mut EventOps) {}

    fn process(&mut self, events: Events, _: &mut EventOps) {
        let mut ready = self.0.get() | events.event_set();
        if ready.intersects(CLOSED) {
            ready |= EventSet::IN | EventSet::OUT;
        }
        self.0.set(ready);
    }
}

/// A non-blocking descriptor. It counts as ready until a call shows that it is not, and is only
/// registered then, since registering costs more than most reads.
pub(crate) struct Watched {
    pub(crate) file: File,
    /// A terminal may have more after a short read.
    pub(crate) is_terminal: bool,
    ready: Rc<Cell<EventSet>>,
    registration: Option<(SubscriberId, EventSet)>,
}

impl Watched {
    pub(crate) fn new(file: impl Into<OwnedFd>) -> Self {
        let ready = Rc::new(Cell::new(EventSet::IN | EventSet::OUT));
        Self { file: file.into().into(), is_terminal: false, ready, registration: None }
    }

    /// One that is registered now, and not read before it has input.
    pub(crate) fn input(file: impl Into<OwnedFd>) -> io::Result<Self> {
        let mut watched = Self::new(file);
        watched.wait_for(EventSet::IN).map(|()| watched)
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.ready.get().contains(EventSet::IN)
    }

    /// For input that may have come since the last [`wait`].
    pub(crate) fn assume_readable(&self) {
        self.ready.set(self.ready.get() | EventSet::IN);
    }

    /// It is not ready for `events` until the kernel says so.
    pub(crate) fn wait_for(&mut self, events: EventSet) -> io::Result<()> {
        self.ready.set(self.ready.get() - events);
        let before = self.registration.map_or(EventSet::empty(), |(_, interest)| interest);
        if before.contains(events) {
            return Ok(());
        }
        let interest = before | events | EventSet::READ_HANG_UP | EventSet::EDGE_TRIGGERED;
        let events = Events::new(&self.file, interest);
        let registered = MANAGER.with_borrow_mut(|manager| match self.registration {
            Some((id, _)) => manager.event_ops(id)?.modify(events).map(|()| id),
            None => {
                let id = manager.add_subscriber(Readiness(self.ready.clone()));
                manager.event_ops(id)?.add(events).map(|()| id)
            }
        });
        self.registration = Some((registered.map_err(io::Error::other)?, interest));
        Ok(())
    }

    /// Fails with `WouldBlock`, and makes no system call, unless it is readable.
    pub(crate) fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if !self.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let read = self.file.read(into);
        let may_have_more = self.is_terminal || self.ready.get().intersects(CLOSED);
        match read {
            Ok(1..) if may_have_more => run_again(),
            Ok(count) if count == into.len() => run_again(),
            _ => self.wait_for(EventSet::IN)?,
        }
        read
    }

    /// For a listener or a datagram socket: waits for input unless there is some now. This costs far
    /// less than a call that finds nothing.
    pub(crate) fn check_for_more(&mut self) {
        match poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&Timespec::default())) {
            Ok(0) => _ = self.wait_for(EventSet::IN),
            _ => run_again(),
        }
    }

    /// Reads once and drops the bytes. Returns whether more may come.
    pub(crate) fn discard_input(&mut self, scratch: &mut [u8]) -> bool {
        self.read(scratch).map_or_else(|it| it.kind() == ErrorKind::WouldBlock, |count| count > 0)
    }

    /// Removes from `bytes` what it could write.
    pub(crate) fn write(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        self.write_packets(bytes, usize::MAX)
    }

    /// The same, in writes of at most `size` bytes.
    pub(crate) fn write_packets(&mut self, bytes: &mut Vec<u8>, size: usize) -> io::Result<()> {
        while !bytes.is_empty() && self.ready.get().contains(EventSet::OUT) {
            let length = bytes.len().min(size);
            let count = match self.file.write(&bytes[..length]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                written => written?,
            };
            bytes.drain(..count);
            if count < length {
                self.wait_for(EventSet::OUT)?;
            }
        }
        Ok(())
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if let Some((id, _)) = self.registration {
            let _ = MANAGER.with_borrow_mut(|manager| manager.remove_subscriber(id));
        }
    }
}
