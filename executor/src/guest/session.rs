//! A connection to one guest's agent, and its I/O loop, which also enforces every time limit.
//!
//! The caller runs the loop while it waits, so a simple job needs no other thread. A session that
//! several threads use, or whose caller may block elsewhere, gets a thread for the loop.

use std::collections::HashMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oncevm_protocol::{
    Channel, Decoder, MAX_CHUNK, MAX_FRAME_TO_HOST, NO_REPLY, READY, Request, Tag,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::outbox::set_time;
use super::peer::Peer;
use super::streams::{Answer, OUT_OF_TURN, Streams, refused};
use super::watchdog::{Action, Meters, TOO_SLOW, Watchdog};
use crate::error::{Context, Error};
use crate::event::Event;
use crate::{Cancel, lock};

pub(crate) const DESTROYED: &str = "it was destroyed";
/// Senders wait for replies, so only a guest that reads nothing gets near this.
const MAX_UNSENT: usize = 64 << 20;
/// Likewise for a guest that never answers the requests that were closed.
const MAX_OPEN: usize = 8192;
const _: () = assert!(MAX_CHUNK + 1024 < Request::WINDOW as usize / 2);

pub(crate) struct Session {
    pub(super) peer: Arc<dyn Peer>,
    /// Held from a series' first `Put` to its commit.
    pub(super) writing: Mutex<()>,
    state: Mutex<State>,
    decoder: Mutex<Decoder>,
    /// For tags and deadlines.
    next_number: AtomicU32,
    /// If the loop has a thread, this tells it to look at the state again.
    wake: OnceLock<Event>,
    /// Why it is over.
    ending: OnceLock<String>,
    /// See [`Self::hold_until_end`].
    shares: Mutex<Vec<Box<dyn Send>>>,
}

#[derive(Default)]
struct State {
    streams: Streams,
    deadlines: HashMap<u32, (Instant, &'static str)>,
    /// It kills the VM.
    cancel: Option<Cancel>,
}

/// A request that has been made. Dropping it closes its stream.
pub(crate) struct Pending {
    pub(super) session: Arc<Session>,
    tag: Tag,
    event: Arc<Event>,
}

/// Ends the session at a time, unless it is dropped first.
pub(crate) struct Deadline(Arc<Session>, u32);

/// Ends the session when it is dropped, and waits for its thread.
pub(crate) struct Owner {
    session: Arc<Session>,
    thread: Option<JoinHandle<()>>,
}

impl Session {
    /// Its tags start at `first_number`, or just above the reserved ones.
    pub(crate) fn new(peer: Arc<dyn Peer>, first_number: u32) -> Arc<Self> {
        Arc::new(Self {
            peer,
            writing: Mutex::default(),
            state: Mutex::default(),
            decoder: Mutex::new(Decoder::new(MAX_FRAME_TO_HOST)),
            next_number: first_number.max(READY + 1).into(),
            wake: OnceLock::new(),
            ending: OnceLock::new(),
            shares: Mutex::default(),
        })
    }

    /// Gives the loop a thread. `held` is dropped when the session ends, for whatever reason.
    pub(crate) fn start_thread(
        self: &Arc<Self>,
        held: impl Send + 'static,
    ) -> Result<Owner, Error> {
        let (session, wake) = (self.clone(), Event::new()?);
        self.wake.get_or_init(|| wake);
        let thread = thread::Builder::new().name("oncevm-session".into()).spawn(move || {
            while session.ending().is_none() {
                session.step(Duration::MAX);
            }
            drop(held);
        });
        Ok(Owner { session: self.clone(), thread: Some(thread.context("start a thread")?) })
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
        lock(&self.state).streams.wake_all();
    }

    pub(crate) fn ending(&self) -> Option<&str> {
        self.ending.get().map(String::as_str)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.ending().map_or(Ok(()), |reason| Err(Error::SandboxEnded { reason: reason.into() }))
    }

    /// Ends the session of a guest that has broken the protocol.
    pub(crate) fn broken(&self, what: &str) -> Error {
        self.end(&format!("the guest sent {what}"));
        Error::SandboxEnded { reason: self.ending().unwrap_or_default().into() }
    }

    pub(crate) fn out_of_turn(&self) -> Error {
        self.broken(OUT_OF_TURN)
    }

    pub(crate) fn deadline(self: &Arc<Self>, time: Duration, reason: &'static str) -> Deadline {
        let number = self.number();
        if let Some(at) = Instant::now().checked_add(time) {
            lock(&self.state).deadlines.insert(number, (at, reason));
            self.wake_loop();
        }
        Deadline(self.clone(), number)
    }

    /// Kills the VM as soon as `cancel` fires.
    pub(crate) fn kill_on(&self, cancel: &Cancel) {
        lock(&self.state).cancel = Some(cancel.clone());
        self.wake_loop();
    }

    /// Queues a request that has no reply. It leaves with the next flush.
    pub(crate) fn queue(&self, request: Request) {
        if self.ending().is_none() {
            lock(&self.state).streams.outbox.push(NO_REPLY, request);
        }
    }

    /// Sends what is queued. It does not block: the loop writes what does not fit in the channel.
    pub(crate) fn flush(&self) {
        self.release(&mut lock(&self.state));
    }

    /// Sends a request that has no reply.
    pub(crate) fn send(&self, request: Request) -> Result<(), Error> {
        self.queue(request);
        self.flush();
        self.check()
    }

    pub(crate) fn request(self: &Arc<Self>, request: Request) -> Result<Pending, Error> {
        let pending = self.queue_request(request)?;
        self.flush();
        Ok(pending)
    }

    /// The request leaves with the next flush.
    pub(crate) fn queue_request(self: &Arc<Self>, request: Request) -> Result<Pending, Error> {
        self.open(&mut lock(&self.state), self.number(), Some(request), None)
    }

    /// The same for a program, whose limits then hold until it has ended.
    pub(super) fn queue_with_limits(
        self: &Arc<Self>,
        request: Request,
        watchdog: Watchdog,
    ) -> Result<Pending, Error> {
        let pending =
            self.open(&mut lock(&self.state), self.number(), Some(request), Some(watchdog));
        self.wake_loop();
        pending
    }

    /// For a tag that the agent answers unasked.
    pub(crate) fn expect(self: &Arc<Self>, tag: Tag) -> Result<Pending, Error> {
        self.open(&mut lock(&self.state), tag, None, None)
    }

    pub(crate) fn call(self: &Arc<Self>, request: Request) -> Result<Answer, Error> {
        self.request(request)?.answer()
    }

    /// Does `work` while no frame is under way in either direction, and no file is half written.
    /// Before that, `files` gets the guest's saved files, of at most so many bytes.
    pub(crate) fn frozen<T>(
        self: &Arc<Self>,
        files: Option<(&mut File, u64)>,
        work: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        let (_writing, mut state) = (lock(&self.writing), lock(&self.state));
        let request = if files.is_some() { Request::SaveFiles } else { Request::Freeze };
        let freeze = self.open(&mut state, self.number(), Some(request), None)?;
        state.streams.outbox.hold();
        self.release(&mut state);
        drop(state);
        let outcome = match files {
            Some((file, max_bytes)) => self.receive_saved_files(freeze, file, max_bytes),
            None => freeze.answer().map(drop),
        };
        let outcome = outcome.map(|()| work());
        lock(&self.state).streams.outbox.resume([set_time(), Request::Thaw { is_copy: false }]);
        self.flush();
        outcome
    }

    fn receive_saved_files(
        self: &Arc<Self>,
        stream: Pending,
        file: &mut File,
        max_bytes: u64,
    ) -> Result<(), Error> {
        let (mut length, mut replies) = (0, 0);
        loop {
            match stream.next()? {
                Answer::Data(Channel::Bytes, bytes) if !bytes.is_empty() => {
                    (length, replies) = (length + bytes.len() as u64, replies + 1);
                    if length > max_bytes {
                        let problem =
                            format!("its files take over {} MiB to save", max_bytes >> 20);
                        return Err(refused(ErrorKind::FileTooLarge, problem));
                    }
                    file.write_all(&bytes).context("write a sandbox's files")?;
                }
                // One chunk earns no credit. After more, some may still be on its way.
                Answer::Done if replies <= 1 && length <= MAX_CHUNK as u64 => return Ok(()),
                Answer::Done => return self.call(Request::Freeze).map(drop),
                _ => return Err(self.out_of_turn()),
            }
        }
    }

    /// Returns when one of `fds` is readable, after `timeout`, or sooner. Returns whether the last is.
    pub(super) fn wait(&self, fds: &[BorrowedFd], timeout: Duration) -> bool {
        if self.wake.get().is_none() {
            self.step(timeout);
            return false;
        }
        let mut files = Vec::from_iter(fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        let _ = poll(&mut files, Timespec::try_from(timeout).ok().as_ref());
        files.last().is_some_and(|file| !file.revents().is_empty())
    }

    fn open(
        self: &Arc<Self>,
        state: &mut State,
        tag: Tag,
        request: Option<Request>,
        watchdog: Option<Watchdog>,
    ) -> Result<Pending, Error> {
        // Under the lock, so that an ending either is seen here or finds the stream.
        self.check()?;
        let event = Arc::new(Event::new()?);
        state.streams.open(tag, request, event.clone(), watchdog);
        Ok(Pending { session: self.clone(), tag, event })
    }

    fn release(&self, state: &mut State) {
        state.streams.outbox.release();
        state.streams.outbox.write(self.peer.channel());
        if state.streams.outbox.is_blocked() {
            self.wake_loop();
        }
    }

    fn wake_loop(&self) {
        if let Some(wake) = self.wake.get() {
            wake.set();
        }
    }

    /// One turn of the I/O loop. It waits for `timeout` at most.
    fn step(&self, timeout: Duration) {
        let outcome = self.enforce_limits().and_then(|left| self.exchange(left.min(timeout)));
        if let Err(reason) = outcome {
            self.end(&reason);
        }
    }

    /// Returns the time until the next limit, or why the session must end.
    fn enforce_limits(&self) -> Result<Duration, String> {
        if let Some(wake) = self.wake.get() {
            wake.clear();
        }
        // Not under the lock, since a VM that is being saved may take long to answer.
        let state = lock(&self.state);
        let limits = (state.streams.has_cpu_limit(), state.streams.has_memory_limit());
        drop(state);
        let meters = Meters {
            cpu_time: if limits.0 { self.peer.cpu_time() } else { Duration::ZERO },
            written_bytes: limits.1.then(|| self.peer.written_bytes()).flatten().unwrap_or(0),
        };
        let mut state = lock(&self.state);
        let is_cancelled = state.cancel.take_if(|cancel| cancel.is_cancelled()).is_some();
        let (timeout, action) = state.streams.enforce(meters, self.peer.vcpus());
        let deadline = state.deadlines.values().min().copied();
        let is_behind = state.streams.outbox.len() > MAX_UNSENT || state.streams.len() > MAX_OPEN;
        drop(state);

        if is_cancelled || action == Some(Action::KillVm) {
            self.peer.kill();
        }
        match deadline.map(|(at, reason)| (at.saturating_duration_since(Instant::now()), reason)) {
            _ if action == Some(Action::GiveUp) => Err(TOO_SLOW.into()),
            _ if is_behind => Err("the guest does not read or answer its requests".into()),
            Some((Duration::ZERO, reason)) => Err(reason.into()),
            Some((left, _)) => Ok(left.min(timeout)),
            None => Ok(timeout),
        }
    }

    /// Writes, waits, and reads once. An error is why the session must end.
    fn exchange(&self, timeout: Duration) -> Result<(), String> {
        let mut state = lock(&self.state);
        state.streams.outbox.write(self.peer.channel());
        let mut wanted = PollFlags::IN;
        wanted.set(PollFlags::OUT, state.streams.outbox.is_blocked());
        let cancels = Vec::from_iter(state.streams.cancels().chain(&state.cancel).cloned());
        drop(state);

        let channel = self.peer.channel();
        let events = cancels.iter().map(Cancel::event).chain(self.wake.get());
        let mut files = vec![PollFd::from_borrowed_fd(channel.as_fd(), wanted)];
        files.extend(events.map(|event| PollFd::from_borrowed_fd(event.fd(), PollFlags::IN)));
        // After an interruption nothing is ready, and the next turn waits again.
        let _ = poll(&mut files, Timespec::try_from(timeout).ok().as_ref());
        if (files[0].revents() - PollFlags::OUT).is_empty() {
            return Ok(());
        }

        let mut decoder = lock(&self.decoder);
        match decoder.fill(channel).map_err(|error| error.kind()) {
            Ok(1..) | Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => {
                return Err(self.ending().map_or_else(|| self.peer.cause_of_death(), String::from));
            }
        }
        let (mut state, malformed) =
            (lock(&self.state), |error| format!("the guest broke the protocol: {error}"));
        while let Some(message) = decoder.message().map_err(malformed)? {
            state.streams.deliver(message)?;
        }
        Ok(())
    }
}

impl Pending {
    pub(crate) fn tag(&self) -> Tag {
        self.tag
    }

    /// Readable while [`Self::is_ready`], if the session has a thread.
    pub(crate) fn event(&self) -> BorrowedFd<'_> {
        self.event.fd()
    }

    /// Whether [`Self::next`] would return at once.
    pub(crate) fn is_ready(&self) -> bool {
        self.event.is_set()
    }

    /// Whether the guest can have read the request.
    pub(super) fn is_sent(&self) -> bool {
        lock(&self.session.state).streams.is_sent(self.tag)
    }

    /// Returns whether it has become ready.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        let started = Instant::now();
        while !self.is_ready()
            && let Some(left) = timeout.checked_sub(started.elapsed())
        {
            self.session.wait(&[self.event()], left);
        }
        self.is_ready()
    }

    /// Waits for the next answer. What had arrived before the session ended is still given.
    pub(crate) fn next(&self) -> Result<Answer, Error> {
        self.wait(Duration::MAX);
        let mut state = lock(&self.session.state);
        let Some((answer, has_credit)) = state.streams.take(self.tag) else {
            drop(state);
            return Err(self.session.broken("no reply"));
        };
        if !state.streams.has_answer(self.tag) && self.session.ending().is_none() {
            self.event.clear();
        }
        if has_credit {
            self.session.release(&mut state);
        }
        answer
    }

    /// For a request that has only a final reply.
    pub(crate) fn answer(self) -> Result<Answer, Error> {
        self.next()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let mut state = lock(&self.session.state);
        if state.streams.abandon(self.tag) {
            self.session.release(&mut state);
        }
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
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
