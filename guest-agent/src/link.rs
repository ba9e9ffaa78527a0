//! The connection to the host. Replies are queued, so that several leave in one write.

use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::os::fd::AsFd;

use oncevm_protocol::{MAX_BULK, MAX_CHUNK, NO_REPLY, PORT, Reply, Request, Tag};
use rustix::net::{RecvFlags, recv};

use crate::error::{Context, errno_of};
use crate::events::{self, EventSet, Watched};
use crate::pipe::Pipe;
use crate::sys;

/// Far less than the connection's window, so the host never waits for it.
const MAX_PEEKED: usize = 8 << 10;
/// Copying this many bytes once more costs less than a system call.
const MAX_PEEKED_AGAIN: usize = 512;
/// Enough for the start of a frame, and for a short one before it.
const START_BYTES: usize = 48;

pub(crate) struct Link {
    socket: Watched,
    queued: Vec<u8>,
    /// Bytes that were received but are still in the socket.
    peeked: usize,
    /// Whether the last read was long, so that the next probably is.
    is_bulk: bool,
    /// Whether the last bytes were spliced, so that most of the next should stay for that too.
    has_spliced: bool,
    /// Made at its first use.
    pipe: Option<Pipe>,
}

impl Link {
    pub(crate) fn connect() -> io::Result<Self> {
        let socket = Watched::input(sys::connect_to_host(PORT).context("connect to the host")?)?;
        let queued = Vec::with_capacity(2 * MAX_CHUNK + 1024);
        Ok(Self { socket, queued, peeked: 0, is_bulk: false, has_spliced: false, pipe: None })
    }

    /// Replaces the connection. It fails on oncevm's own device, which allows only one.
    pub(crate) fn reconnect(&mut self) -> io::Result<()> {
        (self.socket, self.peeked) = (Watched::input(sys::connect_to_host(PORT)?)?, 0);
        Ok(())
    }

    /// Does nothing for [`NO_REPLY`].
    pub(crate) fn reply(&mut self, tag: Tag, reply: Reply) {
        if tag != NO_REPLY {
            self.queue(tag, reply);
        }
    }

    pub(crate) fn fail(&mut self, tag: Tag, error: &io::Error) {
        self.reply(tag, Reply::Failed(errno_of(error), &error.to_string()));
    }

    pub(crate) fn queue(&mut self, tag: Tag, reply: Reply) {
        oncevm_protocol::encode(&(tag, reply), &mut self.queued).expect("replies are bounded");
        if self.queued.len() >= MAX_CHUNK {
            self.flush();
        }
    }

    /// A write fails only if the host is gone, which the next read shows.
    pub(crate) fn flush(&mut self) {
        let _ = self.socket.file.write_all(&self.queued);
        self.queued.clear();
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.socket.is_readable()
    }

    /// Whether the host is sending so much that [`Self::receive_in_pipe`] may be used.
    pub(crate) fn is_bulk(&self) -> bool {
        self.is_bulk
    }

    /// Puts `start` in the pipe, and then up to `max` bytes from the host. Returns how many those are.
    pub(crate) fn receive_in_pipe(
        &mut self,
        start: &[u8],
        max: usize,
    ) -> io::Result<(usize, &mut Pipe)> {
        let pipe = open(&mut self.pipe)?;
        pipe.write(start)?;
        let count = match pipe.fill_from(&self.socket.file, max) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            filled => filled?,
        };
        self.has_spliced = true;
        if count == 0 {
            self.socket.wait_for(EventSet::IN)?;
        } else {
            self.socket.assume_readable();
            events::run_again();
        }
        Ok((count, pipe))
    }

    /// Sends up to `max` bytes of `source` as one reply, and returns how many.
    fn splice(&mut self, tag: Tag, source: impl AsFd, max: usize) -> io::Result<usize> {
        let count = open(&mut self.pipe)?.fill_from(source, max)?;
        if count > 0 {
            let header = oncevm_protocol::encode_bytes_header(tag, count as u32, &mut self.queued);
            header.expect("replies are bounded");
            self.flush();
            let pipe = open(&mut self.pipe)?;
            pipe.pass_to(&self.socket.file);
            // Something is left only if memory is short, or the host is gone.
            pipe.empty_into(&mut self.queued)?;
        }
        Ok(count)
    }

    fn receive(&self, into: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        Ok(recv(&self.socket.file, into, flags | RecvFlags::DONTWAIT)?.0)
    }

    fn discard_peeked(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        self.socket.file.read_exact(&mut scratch[..mem::take(&mut self.peeked)])
    }
}

fn open(pipe: &mut Option<Pipe>) -> io::Result<&mut Pipe> {
    let opened = pipe.take().map_or_else(Pipe::new, Ok)?;
    Ok(pipe.insert(opened))
}

/// Emptying the socket makes Linux send a credit update, which costs as much as a tenth of a run.
/// So short messages are only peeked at, and are removed when a later one has come.
impl Read for Link {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.socket.wait_for(EventSet::IN)?;
        if !self.is_bulk {
            if self.peeked > MAX_PEEKED_AGAIN {
                self.discard_peeked(into)?;
            }
            let (old, count) =
                (self.peeked, self.receive(&mut into[..MAX_PEEKED], RecvFlags::PEEK)?);
            if old > 0 && count == old {
                return Err(ErrorKind::WouldBlock.into());
            } else if count < MAX_PEEKED {
                self.peeked = count;
                into.copy_within(old..count, 0);
                return Ok(count - old);
            }
            self.discard_peeked(into)?;
        }
        let size = if self.has_spliced { START_BYTES } else { into.len() };
        let count = self.receive(&mut into[..size], RecvFlags::empty())?;
        self.is_bulk = count >= MAX_PEEKED.min(size);
        self.has_spliced = false;
        if count == size {
            self.socket.assume_readable();
            events::run_again();
        }
        Ok(count)
    }
}

/// The replies to one request, and the credit that the host has given for them.
pub(crate) struct Stream {
    pub(crate) tag: Tag,
    credit: i64,
}

impl Stream {
    pub(crate) fn new(tag: Tag, window: u32) -> Self {
        Self { tag, credit: window.into() }
    }

    pub(crate) fn has_credit(&self) -> bool {
        self.credit > 0
    }

    /// Splicing waits for half a window, which the host returns once it has taken what was sent.
    pub(crate) fn can_splice(&self) -> bool {
        self.credit >= i64::from(Request::WINDOW / 2)
    }

    pub(crate) fn add_credit(&mut self, credit: u32) {
        self.credit += i64::from(credit);
    }

    pub(crate) fn send(&mut self, link: &mut Link, reply: Reply) {
        self.credit -= i64::from(reply.cost().unwrap_or(0));
        link.reply(self.tag, reply);
    }

    /// Sends up to `max` bytes of a file or a socket without copying them, and returns how many. It
    /// takes more system calls than a read does, so it pays only for tens of kilobytes.
    pub(crate) fn splice(
        &mut self,
        link: &mut Link,
        source: impl AsFd,
        max: u64,
    ) -> io::Result<usize> {
        // With its header it fits the connection's window, and a file's pages stay whole.
        let room =
            (self.credit.max(0) as usize).next_multiple_of(sys::PAGE).min(MAX_BULK - sys::PAGE);
        let max = max.min(room as u64);
        let count = link.splice(self.tag, source, max as usize)?;
        if count > 0 {
            self.credit -= count as i64 + i64::from(Reply::OVERHEAD);
        }
        Ok(count)
    }
}
