//! The connection to the host. Replies are queued, so that several leave in one write.

use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::os::fd::{AsFd, OwnedFd};

use oncevm_protocol::{MAX_BULK, MAX_CHUNK, NO_REPLY, PORT, Reply, Tag};
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use crate::error::{Context, errno_of};
use crate::events::{self, EventSet, Watched};
use crate::sys;

/// Far less than the connection's window, so the host never waits for it.
const MAX_PEEKED: usize = 8 << 10;
/// Copying this many bytes once more costs less than a system call.
const MAX_PEEKED_AGAIN: usize = 512;

pub(crate) struct Link {
    socket: Watched,
    queued: Vec<u8>,
    /// Bytes that were received but are still in the socket.
    peeked: usize,
    /// Whether the last read was long, so that the next probably is.
    is_bulk: bool,
    /// For [`Stream::splice`], made at its first use. It is empty between calls.
    pipe: Option<(OwnedFd, OwnedFd)>,
}

impl Link {
    pub(crate) fn connect() -> io::Result<Self> {
        let socket = Watched::input(sys::connect_to_host(PORT).context("connect to the host")?)?;
        let queued = Vec::with_capacity(2 * MAX_CHUNK + 1024);
        Ok(Self { socket, queued, peeked: 0, is_bulk: false, pipe: None })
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

    /// Sends up to `max` bytes of `source` as one reply, and returns how many.
    fn splice(&mut self, tag: Tag, source: impl AsFd, max: usize) -> io::Result<usize> {
        let pipe = self.pipe.take().map_or_else(large_pipe, Ok)?;
        let (_, writer) = self.pipe.insert(pipe);
        let count = splice(source, None, &*writer, None, max, SpliceFlags::NONBLOCK)?;
        if count > 0 {
            let header = oncevm_protocol::encode_bytes_header(tag, count as u32, &mut self.queued);
            header.expect("replies are bounded");
            self.flush();
        }
        let (mut left, flags) = (count, SpliceFlags::empty());
        // As in `flush`, this fails only if the host is gone.
        while let Some((reader, _)) = self.pipe.as_ref().filter(|_| left > 0)
            && let Ok(sent @ 1..) = splice(reader, None, &self.socket.file, None, left, flags)
        {
            left -= sent;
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

fn large_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    fcntl_setpipe_size(&writer, MAX_BULK)?;
    Ok((reader, writer))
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
        let count = self.receive(into, RecvFlags::empty())?;
        self.is_bulk = count >= MAX_PEEKED;
        if count == into.len() {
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
        // Whole chunks keep a file's pages whole, and any credit allows one.
        let chunks = (self.credit.max(1) as usize).div_ceil(MAX_CHUNK);
        let max = max.min((chunks * MAX_CHUNK).min(MAX_BULK) as u64);
        let count = link.splice(self.tag, source, max as usize)?;
        if count > 0 {
            self.credit -= count as i64 + i64::from(Reply::OVERHEAD);
        }
        Ok(count)
    }
}
