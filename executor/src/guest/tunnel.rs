//! Connections in the guest whose other end is the host.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncevm_grants::Connection;
use oncevm_protocol::{Channel, MAX_CHUNK, Request};

use super::session::{Pending, Session};
use super::streams::Answer;
use crate::event::Event;
use crate::{Error, lock};

/// Takes the guest's connections to the gateway.
///
/// It keeps two requests open. So the one that replaces a used one can wait for the next write, and
/// need not wake the guest by itself.
pub(crate) struct Acceptor(VecDeque<Pending>);

pub(crate) struct Tunnel {
    stream: Pending,
    receiving: Mutex<Receiving>,
    sending: Mutex<Sending>,
    /// Whether it is one short call of a host function, whose answer leaves together with the close.
    is_call: bool,
    aborted: Event,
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
    /// One chunk is under way while the next is fetched.
    last: Option<Pending>,
}

impl Acceptor {
    /// Its requests leave with the session's next flush.
    pub(crate) fn new(session: &Arc<Session>) -> Result<Self, Error> {
        (0..2).map(|_| session.queue_request(Request::Accept)).collect::<Result<_, _>>().map(Self)
    }

    /// Waits until a program has connected and sent something.
    pub(crate) fn accept(&mut self) -> Result<Tunnel, Error> {
        let stream = self.0.pop_front().expect("two requests are open");
        let (channel, bytes) = match stream.next()? {
            Answer::Data(channel @ (Channel::Bytes | Channel::Call), bytes) => (channel, bytes),
            _ => return Err(stream.session.out_of_turn()),
        };
        self.0.push_back(stream.session.queue_request(Request::Accept)?);
        if !self.0[0].is_sent() {
            stream.session.flush();
        }
        Tunnel::new(stream, Some(bytes), channel == Channel::Call)
    }
}

impl Tunnel {
    pub(crate) fn connect(session: &Arc<Session>, port: u16) -> Result<Self, Error> {
        let stream = session.request(Request::Connect(port))?;
        match stream.next()? {
            Answer::Connected => Self::new(stream, None, false),
            _ => Err(session.out_of_turn()),
        }
    }

    fn new(stream: Pending, first_bytes: Option<Vec<u8>>, is_call: bool) -> Result<Self, Error> {
        let receiving = Mutex::new(Receiving { first_bytes, has_ended: false });
        Ok(Self { stream, receiving, sending: Mutex::default(), is_call, aborted: Event::new()? })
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
        let Sending { unsent, last } = &mut *lock(&self.sending);
        if self.is_call && unsent.len() + bytes.len() <= MAX_CHUNK {
            unsent.extend(bytes);
            return Ok(());
        }
        for chunk in mem::take(unsent).chunks(MAX_CHUNK).chain(bytes.chunks(MAX_CHUNK)) {
            self.wait(last.as_ref())?;
            last.take().map(Pending::answer).transpose().map_err(io::Error::other)?;
            let request = Request::Send(self.stream.tag(), chunk);
            *last = Some(self.stream.session.request(request).map_err(io::Error::other)?);
        }
        Ok(())
    }

    fn end_sending(&self) {
        if self.is_call {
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
        let _ = self.stream.session.send(Request::Close(self.stream.tag()));
    }
}
