//! A guest that takes many requests, from any thread, until it is ended. Nothing it says is trusted.
//!
//! One thread reads its replies and enforces its deadlines, so neither depends on a caller.

pub(crate) mod conversation;
mod diff;
pub(crate) mod frames;
mod link;
mod process;
mod reading;
mod running;
mod tunnel;
pub(crate) mod venue;
pub(crate) mod watchdog;
mod writing;

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oncevm_protocol::session::{NO_REPLY, Request, Tag};
use oncevm_protocol::{Exit, ToGuest};
use rustix::event::{EventfdFlags, eventfd};

pub(crate) use self::link::Peer;
pub(crate) use self::process::SessionVenue;
pub(crate) use self::reading::{Entries, Listed, Reader};
pub(crate) use self::running::{GRACE, Scope};
pub(crate) use self::tunnel::Tunnel;
pub(crate) use self::writing::{Upload, Writer};
use crate::error::{Context, Error};
use crate::event::Event;
use crate::lock;

pub(crate) const DESTROYED: &str = "it was destroyed";

/// A reply that is not a failure.
pub(crate) enum Answer {
    Done,
    /// With the last, whether nothing was left out.
    Bytes(Vec<u8>, Option<bool>),
    Progress {
        outputs: [Vec<u8>; 2],
        dropped: [u64; 2],
        exit: Option<Exit>,
    },
    Display,
}

pub(crate) struct Session {
    peer: Arc<dyn Peer>,
    /// Held for as long as a frame is half sent.
    sending: Mutex<()>,
    /// Held from a series' first `Put` to its `Commit`.
    writing: Mutex<()>,
    state: Mutex<State>,
    /// For tags, deadlines, processes and readers.
    next_number: AtomicU32,
    /// Tells the reading thread that a deadline has changed.
    alarm: OwnedFd,
    /// Why it is over.
    ending: OnceLock<String>,
    /// See [`Self::hold_until_end`].
    shares: Mutex<Vec<Box<dyn Send>>>,
}

#[derive(Default)]
struct State {
    /// A request whose caller has given up stays until its reply, which is then not out of turn.
    asked: HashMap<Tag, Option<Arc<Slot>>>,
    deadlines: HashMap<u32, (Instant, &'static str)>,
}

struct Slot {
    answer: Mutex<Option<Result<Answer, Error>>>,
    event: Event,
}

/// A request that has been sent.
pub(crate) struct Pending {
    session: Arc<Session>,
    tag: Tag,
    slot: Arc<Slot>,
}

/// Ends the session at a time, unless it is dropped first.
pub(crate) struct Deadline(Arc<Session>, u32);

/// Ends the session when it is dropped, and waits for its thread.
pub(crate) struct Owner {
    session: Arc<Session>,
    thread: Option<JoinHandle<()>>,
}

impl Session {
    /// `held` is dropped when the session ends, however that comes about.
    pub(crate) fn start(
        peer: Arc<dyn Peer>,
        first_number: u32,
        held: impl Send + 'static,
    ) -> Result<Owner, Error> {
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let session = Arc::new(Self {
            peer,
            sending: Mutex::default(),
            writing: Mutex::default(),
            state: Mutex::default(),
            next_number: first_number.max(NO_REPLY + 1).into(),
            alarm: alarm.context("make an event descriptor")?,
            ending: OnceLock::new(),
            shares: Mutex::default(),
        });
        let own = session.clone();
        let thread = thread::Builder::new().name("oncevm-session".into()).spawn(move || {
            own.end(&own.listen());
            drop(held);
        });
        Ok(Owner { session, thread: Some(thread.context("start a thread")?) })
    }

    pub(crate) fn number(&self) -> u32 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    /// Keeps a tenant's share of something. It is given back before anyone can see that the session
    /// has ended, so that a caller who ends one and starts another is never refused.
    pub(crate) fn hold_until_end(&self, share: impl Send + 'static) {
        let mut shares = lock(&self.shares);
        if self.ending().is_none() {
            shares.push(Box::new(share));
        }
    }

    /// Destroys the VM. The first reason is the one that counts.
    pub(crate) fn end(&self, reason: &str) {
        let mut shares = lock(&self.shares);
        shares.clear();
        self.ending.get_or_init(|| reason.into());
        drop(shares);
        self.peer.kill();
        let asked = std::mem::take(&mut lock(&self.state).asked);
        asked.into_values().flatten().for_each(|slot| slot.event.set());
    }

    pub(crate) fn ending(&self) -> Option<&str> {
        self.ending.get().map(String::as_str)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.ending().map_or(Ok(()), |reason| Err(Error::SandboxEnded { reason: reason.into() }))
    }

    /// For a guest that has broken the protocol.
    pub(crate) fn broken(&self, what: &str) -> Error {
        self.end(&format!("the guest sent {what}"));
        Error::SandboxEnded { reason: self.ending().unwrap_or_default().into() }
    }

    pub(crate) fn deadline(self: &Arc<Self>, time: Duration, reason: &'static str) -> Deadline {
        let number = self.number();
        if let Some(at) = Instant::now().checked_add(time) {
            lock(&self.state).deadlines.insert(number, (at, reason));
            let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
        }
        Deadline(self.clone(), number)
    }

    pub(crate) fn send_frames(&self, frames: &[u8]) -> Result<(), Error> {
        self.write(&lock(&self.sending), frames)
    }

    /// Sends a request that has no reply.
    pub(crate) fn tell(&self, request: Request) -> Result<(), Error> {
        self.send_frames(&frame(NO_REPLY, request))
    }

    pub(crate) fn ask(self: &Arc<Self>, request: Request) -> Result<Pending, Error> {
        self.ask_holding(&lock(&self.sending), request)
    }

    pub(crate) fn call(self: &Arc<Self>, request: Request) -> Result<Answer, Error> {
        self.ask(request)?.answer()
    }

    fn ask_holding(
        self: &Arc<Self>,
        sending: &MutexGuard<()>,
        request: Request,
    ) -> Result<Pending, Error> {
        let slot = Arc::new(Slot { answer: Mutex::default(), event: Event::new()? });
        let pending = Pending { session: self.clone(), tag: self.number(), slot: slot.clone() };
        // Before the check in `write`, so that an ending either finds it or is seen there.
        lock(&self.state).asked.insert(pending.tag, Some(slot));
        self.write(sending, &frame(pending.tag, request)).map(|()| pending)
    }

    /// Does `work` while no frame is under way in either direction, and no file is half written.
    pub(crate) fn frozen<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> Result<T, Error> {
        let (_writing, sending) = (lock(&self.writing), lock(&self.sending));
        self.ask_holding(&sending, Request::Freeze)?.answer()?;
        let outcome = work();
        self.write(
            &sending,
            &frame(NO_REPLY, Request::Thaw { now: frames::now(), is_copy: false }),
        )?;
        Ok(outcome)
    }
}

pub(crate) fn frame(tag: Tag, request: Request) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames::push(&mut bytes, &ToGuest::Request(tag, request));
    bytes
}

/// What the guest's system refused.
pub(crate) fn refused(kind: io::ErrorKind, problem: impl ToString) -> Error {
    Error::Guest { kind, problem: problem.to_string() }
}

impl Pending {
    /// Readable once [`Self::is_ready`].
    pub(crate) fn event(&self) -> BorrowedFd<'_> {
        self.slot.event.fd()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.slot.event.is_set()
    }

    pub(crate) fn tag(&self) -> Tag {
        self.tag
    }

    /// Returns whether it is ready.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        self.slot.event.wait(timeout);
        self.is_ready()
    }

    /// Waits for the reply, or for the session's end.
    pub(crate) fn answer(self) -> Result<Answer, Error> {
        self.wait(Duration::MAX);
        let answer = lock(&self.slot.answer).take();
        answer.unwrap_or_else(|| Err(self.session.broken("no reply")))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        lock(&self.session.state).asked.entry(self.tag).and_modify(|slot| *slot = None);
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        lock(&self.0.state).deadlines.remove(&self.1);
    }
}

impl std::ops::Deref for Owner {
    type Target = Arc<Session>;

    fn deref(&self) -> &Arc<Session> {
        &self.session
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.session.end(DESTROYED);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests;
