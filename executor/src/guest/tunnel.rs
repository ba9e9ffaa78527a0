//! Connections in the guest whose other end is the host.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncevm_grants::Connection;
use oncevm_protocol::{Channel, MAX_BULK, MAX_CHUNK, Request};

use super::session::{Pending, Session};
use super::streams::Answer;
use crate::event::Event;
use crate::{Error, lock};

/// A reply costs the guest as much as kilobytes do, so a stream asks for one only after this many
/// bytes. It first waits for the reply before, which bounds what the host and the agent hold.
const CONFIRM_EVERY: usize = 128 << 10;

/// Takes the guest's connections and lookups.
///
/// It keeps two requests open. So the one that replaces a used one can wait for the next write, and
/// need not wake the guest by itself.
pub(crate) struct Acceptor(VecDeque<Pending>);

pub(crate) struct Tunnel {
    stream: Pending,
    receiving: Mutex<Receiving>,
    sending: Mutex<Sending>,
    kind: Kind,
    aborted: Event,
}

/// What a program in the guest wants.
pub(crate) enum Incoming {
    /// It has sent something to the gateway.
    Request(Tunnel),
    /// It waits to be connected to this `HOST:PORT`, and is refused unless the tunnel is admitted.
    Connection(Vec<u8>, Tunnel),
    /// It waits for this name's address.
    Lookup(Vec<u8>, Lookup),
}

/// Fails when it is dropped, unless it has been admitted.
pub(crate) struct Lookup(Pending);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    FromGuest,
    /// One short call of a host function, whose answer leaves together with the close.
    Call,
    ToGuest,
}

#[derive(Default)]
struct Receiving {
    /// What came with the connection itself.
    first_bytes: Option<Vec<u8>>,
    has_ended: bool,
}

#[derive(Default)]
struct Sending {
    unsent: Vec<u8>,
    /// The last chunk that the guest will confirm, and how much has been sent since.
    last: Option<Pending>,
    unconfirmed: usize,
}

impl Acceptor {
    /// Its requests leave with the session's next flush.
    pub(crate) fn new(session: &Arc<Session>) -> Result<Self, Error> {
        (0..2).map(|_| session.queue_request(Request::Accept)).collect::<Result<_, _>>().map(Self)
    }

    /// Waits until a program wants something.
    pub(crate) fn accept(&mut self) -> Result<Incoming, Error> {
        let stream = self.0.pop_front().expect("two requests are open");
        let Answer::Data(channel, bytes) = stream.next()? else {
            return Err(stream.session.out_of_turn());
        };
        self.0.push_back(stream.session.queue_request(Request::Accept)?);
        if !self.0[0].is_sent() {
            stream.session.flush();
        }
        Ok(match channel {
            Channel::Bytes => Incoming::Request(Tunnel::new(stream, Some(bytes), Kind::FromGuest)?),
            Channel::Call => Incoming::Request(Tunnel::new(stream, Some(bytes), Kind::Call)?),
            Channel::Destination => {
                Incoming::Connection(bytes, Tunnel::new(stream, None, Kind::FromGuest)?)
            }
            Channel::Lookup => Incoming::Lookup(bytes, Lookup(stream)),
            _ => return Err(stream.session.out_of_turn()),
        })
    }
}

impl Lookup {
    pub(crate) fn admit(self) {
        // It leaves with the close.
        self.0.session.queue(Request::Admit(self.0.tag()));
    }
}

impl Tunnel {
    pub(crate) fn connect(session: &Arc<Session>, port: u16) -> Result<Self, Error> {
        let stream = session.request(Request::Connect(port))?;
        match stream.next()? {
            Answer::Connected => Self::new(stream, None, Kind::ToGuest),
            _ => Err(session.out_of_turn()),
        }
    }

    fn new(stream: Pending, first_bytes: Option<Vec<u8>>, kind: Kind) -> Result<Self, Error> {
        let receiving = Mutex::new(Receiving { first_bytes, has_ended: false });
        Ok(Self { stream, receiving, sending: Mutex::default(), kind, aborted: Event::new()? })
    }

    /// Lets the program's `connect` succeed.
    pub(crate) fn admit(&self) {
        let _ = self.stream.session.send(Request::Admit(self.stream.tag()));
    }

    /// What `receive` would wait for.
    #[cfg(feature = "tokio")]
    pub(crate) fn incoming(&self) -> Option<&Pending> {
        (!lock(&self.receiving).has_ended).then_some(&self.stream)
    }

    /// Returns when `pending` is ready, and fails if the tunnel is aborted.
    fn wait(&self, pending: Option<&Pending>) -> io::Result<()> {
        while let Some(pending) = pending.filter(|it| !it.is_ready() && !self.aborted.is_set()) {
            self.stream.session.wait(&[pending.event(), self.aborted.fd()], Duration::MAX);
        }
        if self.aborted.is_set() { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    fn queue_unsent(&self) {
        let unsent = mem::take(&mut lock(&self.sending).unsent);
        if !unsent.is_empty() {
            self.stream.session.queue(Request::Send(self.stream.tag(), &unsent));
        }
    }
}

impl Connection for Tunnel {
    fn receive(&self) -> io::Result<Vec<u8>> {
        let mut receiving = lock(&self.receiving);
        if receiving.first_bytes.is_some() || receiving.has_ended {
            return Ok(receiving.first_bytes.take().unwrap_or_default());
        }
        self.wait(Some(&self.stream))?;
        let answer = self.stream.next();
        receiving.has_ended = matches!(answer, Ok(Answer::Done) | Err(Error::Guest { .. }));
        match answer.map_err(io::Error::other)? {
            Answer::Data(Channel::Bytes, bytes) if !bytes.is_empty() => Ok(bytes),
            Answer::Done => Ok(Vec::new()),
            _ => Err(io::Error::other(self.stream.session.out_of_turn())),
        }
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        let Sending { unsent, last, unconfirmed } = &mut *lock(&self.sending);
        if self.kind == Kind::Call && unsent.len() + bytes.len() <= MAX_CHUNK {
            unsent.extend(bytes);
            return Ok(());
        }
        for chunk in mem::take(unsent).chunks(MAX_CHUNK).chain(bytes.chunks(MAX_BULK)) {
            let (session, request) =
                (&self.stream.session, Request::Send(self.stream.tag(), chunk));
            // With what the frame adds, so that tiny chunks are bounded too.
            *unconfirmed += chunk.len() + 16;
            if *unconfirmed < CONFIRM_EVERY && last.as_ref().is_some_and(|it| !it.is_ready()) {
                self.wait(None)?;
                session.send(request).map_err(io::Error::other)?;
                continue;
            }
            self.wait(last.as_ref())?;
            last.take().map(Pending::answer).transpose().map_err(io::Error::other)?;
            (*last, *unconfirmed) = (Some(session.request(request).map_err(io::Error::other)?), 0);
        }
        Ok(())
    }

    fn end_sending(&self) {
        // A program must not take a connection that was cut for one that has ended.
        if self.aborted.is_set() {
            return;
        } else if self.kind == Kind::Call {
            self.queue_unsent();
        }
        let _ = self.stream.session.send(Request::EndSending(self.stream.tag()));
    }

    fn abort(&self) {
        self.aborted.set();
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.queue_unsent();
        let (tag, is_cut) =
            (self.stream.tag(), self.kind == Kind::FromGuest && self.aborted.is_set());
        let _ = self.stream.session.send(if is_cut {
            Request::Reset(tag)
        } else {
            Request::Close(tag)
        });
    }
}
