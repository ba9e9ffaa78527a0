//! A connection on the guest's loopback, with the host at its other end.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use oncevm_grants::Connection;
use oncevm_protocol::MAX_CHUNK;
use oncevm_protocol::session::Request;

use super::{Answer, Pending, Session};
use crate::event::Event;
use crate::{Error, lock};

pub(crate) struct Tunnel {
    session: Arc<Session>,
    number: u32,
    /// What came with the connection itself.
    first_bytes: Mutex<Option<Vec<u8>>>,
    /// One chunk is under way while the next is fetched.
    last_send: Mutex<Option<Pending>>,
    aborted: Event,
}

impl Tunnel {
    /// Waits until a program says something to the port that the agent listens on.
    pub(crate) fn accept(session: &Arc<Session>) -> Result<Self, Error> {
        let tunnel = Self::new(session)?;
        *lock(&tunnel.first_bytes) =
            Some(tunnel.bytes_in(session.call(Request::Accept(tunnel.number))?)?);
        Ok(tunnel)
    }

    pub(crate) fn connect(session: &Arc<Session>, port: u16) -> Result<Self, Error> {
        let tunnel = Self::new(session)?;
        session.call(Request::Connect(tunnel.number, port)).map(|_| tunnel)
    }

    fn new(session: &Arc<Session>) -> Result<Self, Error> {
        let (first_bytes, last_send) = Default::default();
        let (session, number) = (session.clone(), session.number());
        Ok(Self { session, number, first_bytes, last_send, aborted: Event::new()? })
    }

    /// Asks for the next bytes without waiting, for callers that wait on [`Pending::event`].
    pub(crate) fn start_receive(&self) -> io::Result<Pending> {
        self.ask(Request::Receive(self.number))
    }

    /// Returns the bytes that [`Self::start_receive`] asked for. None means end-of-file.
    pub(crate) fn finish_receive(&self, pending: Pending) -> io::Result<Vec<u8>> {
        self.bytes_in(self.answer(pending)?).map_err(io::Error::other)
    }

    fn bytes_in(&self, answer: Answer) -> Result<Vec<u8>, Error> {
        match answer {
            Answer::Bytes(bytes, _) => Ok(bytes),
            _ => Err(self.session.broken("a reply out of turn")),
        }
    }

    fn ask(&self, request: Request) -> io::Result<Pending> {
        match self.aborted.is_set() {
            true => Err(ErrorKind::ConnectionAborted.into()),
            false => self.session.ask(request).map_err(io::Error::other),
        }
    }

    fn answer(&self, pending: Pending) -> io::Result<Answer> {
        Event::wait_for_any(&[&pending.slot.event, &self.aborted], Duration::MAX);
        match self.aborted.is_set() {
            true => Err(ErrorKind::ConnectionAborted.into()),
            false => pending.answer().map_err(io::Error::other),
        }
    }
}

impl Connection for Tunnel {
    fn receive(&self) -> io::Result<Vec<u8>> {
        if let Some(bytes) = lock(&self.first_bytes).take() {
            return Ok(bytes);
        }
        self.finish_receive(self.start_receive()?)
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        let mut last = lock(&self.last_send);
        bytes.chunks(MAX_CHUNK).try_for_each(|chunk| {
            last.take().map(|pending| self.answer(pending)).transpose()?;
            self.ask(Request::Send(self.number, chunk)).map(|pending| *last = Some(pending))
        })
    }

    fn end_sending(&self) {
        let _ = self.session.tell(Request::EndSending(self.number));
    }

    fn abort(&self) {
        self.aborted.set();
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let _ = self.session.tell(Request::HangUp(self.number));
    }
}
