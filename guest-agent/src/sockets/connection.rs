//! One connection in the guest whose other end is the host.

use std::io::{self, ErrorKind};
use std::time::Duration;

use oncevm_protocol::{Channel, MAX_CHUNK, Reply, Tag};
use rustix::net::{Shutdown, SocketFlags, shutdown, sockopt};

use crate::events::{self, EventSet, Watched};
use crate::link::{Link, Stream};
use crate::pipe::Pipe;
use crate::sys;

pub(super) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const TCP_ANSWER_SYN: (i32, i32) = (libc::IPPROTO_TCP, 1001);
/// Fewer bytes cost less to copy.
pub(crate) const MIN_SPLICED: usize = 16 << 10;
const BROKEN: Reply = Reply::Failed(libc::ECONNRESET, "the guest's program has hung up");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// A program has connected to the gateway's port.
    Gateway,
    /// A program has connected to [`oncevm_protocol::paths::CALLS`].
    Call,
    /// A program has connected to another machine.
    Egress,
    /// The host has connected to a program.
    Host,
}

pub(super) struct Connection {
    pub(super) socket: Watched,
    pub(super) origin: Origin,
    /// `None` after its EOF.
    pub(super) stream: Option<Stream>,
    /// Whether the program's `connect` still waits for the host.
    is_held: bool,
    /// Whether the last read was long.
    is_bulk: bool,
    unwritten: Vec<u8>,
    sends: Vec<Tag>,
    has_answer: bool,
    pub(super) ends_sending: bool,
    /// It is read to its end first, or a reset could overtake what was sent.
    is_closed: bool,
    ends_with_reset: bool,
}

impl Connection {
    pub(super) fn new(socket: Watched, origin: Origin) -> Self {
        Self {
            socket,
            origin,
            stream: None,
            is_held: origin == Origin::Egress,
            is_bulk: false,
            unwritten: Vec::new(),
            sends: Vec::new(),
            has_answer: false,
            ends_sending: false,
            is_closed: false,
            ends_with_reset: false,
        }
    }

    pub(super) fn admit(&mut self) -> io::Result<()> {
        self.is_held = false;
        self.socket.wait_for(EventSet::IN)?;
        sys::set_socket_option(&self.socket.file, TCP_ANSWER_SYN, 1)
    }

    pub(super) fn send(&mut self, tag: Tag, bytes: &[u8]) {
        self.unwritten.extend_from_slice(bytes);
        self.sends.push(tag);
        self.has_answer = true;
    }

    /// Takes what the pipe holds, as a part of a [`Self::send`].
    pub(super) fn send_from(&mut self, pipe: &mut Pipe) -> io::Result<()> {
        if self.unwritten.is_empty() && self.origin != Origin::Call {
            pipe.pass_to(&self.socket.file);
        }
        pipe.empty_into(&mut self.unwritten)
    }

    pub(super) fn close(&mut self, with_reset: bool, link: &mut Link) {
        let stream = self.stream.take().map(|stream| stream.tag);
        for tag in stream.into_iter().chain(self.sends.drain(..)) {
            link.reply(tag, Reply::Done);
        }
        self.is_closed = true;
        self.ends_with_reset |= with_reset || self.is_held;
        if !self.is_reusable() && !self.ends_with_reset {
            self.ends_sending = true;
            self.socket.assume_readable();
        }
    }

    /// Closes it at once, so that the program cannot take a part of an answer for the whole.
    pub(super) fn abort(self) {
        let _ = sockopt::set_socket_linger(&self.socket.file, Some(Duration::ZERO));
    }

    pub(super) fn ends_with_reset(&self) -> bool {
        self.ends_with_reset
    }

    /// A caller that got no answer must see an EOF.
    pub(super) fn is_reusable(&self) -> bool {
        self.origin == Origin::Call && self.has_answer
    }

    /// Returns whether the host still has it, or it has more to do.
    pub(super) fn advance(&mut self, link: &mut Link, buffer: &mut [u8]) -> bool {
        if self.is_held {
            return !self.is_closed;
        }
        let size = if self.origin == Origin::Call { MAX_CHUNK } else { usize::MAX };
        let is_broken = self.socket.write_packets(&mut self.unwritten, size).is_err();
        if is_broken {
            self.unwritten.clear();
        }
        if self.unwritten.is_empty() {
            for tag in self.sends.drain(..) {
                link.reply(tag, if is_broken { BROKEN } else { Reply::Done });
            }
            if std::mem::take(&mut self.ends_sending) {
                let _ = shutdown(&self.socket.file, Shutdown::Write);
            }
            if self.is_closed {
                let is_over = self.is_reusable() || self.ends_with_reset;
                return !is_over && self.socket.discard_input(buffer);
            }
        } else if self.is_closed {
            // A program that is blocked in a write would never read the rest.
            self.socket.discard_input(buffer);
        }
        self.pass_to_host(link, buffer);
        true
    }

    fn pass_to_host(&mut self, link: &mut Link, buffer: &mut [u8]) {
        let is_ready = self.socket.is_readable();
        let may_send = if self.is_bulk { Stream::can_splice } else { Stream::has_credit };
        let Some(stream) = self.stream.as_mut().filter(|it| is_ready && may_send(it)) else {
            return;
        };
        let passed = if self.is_bulk {
            let spliced = stream.splice(link, &self.socket.file, u64::MAX);
            if spliced.is_ok() {
                events::run_again();
            } else {
                let _ = self.socket.wait_for(EventSet::IN);
            }
            spliced
        } else {
            let read = self.socket.read(buffer);
            if let Ok(count @ 1..) = read {
                stream.send(link, Reply::Data(Channel::Bytes, &buffer[..count]));
            }
            read
        };
        let last = match passed {
            Ok(0) => Reply::Done,
            Ok(count) => {
                self.is_bulk = count >= MIN_SPLICED;
                return;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(_) => BROKEN,
        };
        stream.send(link, last);
        self.stream = None;
    }
}
