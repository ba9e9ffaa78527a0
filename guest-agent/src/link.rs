//! The connection to the host. Frames are queued, so that several leave in one write.

use std::fs::File;
use std::io::{self, Read, Write};

use oncevm_protocol::{MAX_CHUNK, PORT, ToHost};

use crate::sys::{self, Attempt};

/// Far less than the connection's window, so the host never waits for it.
const MOST_LEFT_UNREAD: usize = 8 << 10;
/// Copying this many bytes once more costs less than a system call.
const MOST_PEEKED_AGAIN: usize = 256;

pub(crate) struct Link {
    pub(crate) socket: File,
    queued: Vec<u8>,
    /// Bytes that were received but are still in the socket.
    peeked: usize,
}

impl Link {
    pub(crate) fn connect() -> io::Result<Self> {
        let socket = sys::connect_to_host(PORT).to("connect to the host")?;
        Ok(Self { socket, queued: Vec::with_capacity(2 * MAX_CHUNK + 1024), peeked: 0 })
    }

    pub(crate) fn queue(&mut self, message: &ToHost) -> io::Result<()> {
        oncevm_protocol::encode(message, &mut self.queued).map_err(io::Error::other)?;
        if self.queued.len() >= MAX_CHUNK { self.flush() } else { Ok(()) }
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all(&self.queued).to("write to the host")?;
        self.queued.clear();
        Ok(())
    }

    /// Takes out of the socket what has been peeked at.
    pub(crate) fn settle(&mut self) -> io::Result<()> {
        self.socket.read_exact(&mut [0; MOST_LEFT_UNREAD][..std::mem::take(&mut self.peeked)])
    }

    /// Whether the last read took all that had arrived, so that waiting for more is safe.
    pub(crate) fn is_caught_up(&self) -> bool {
        self.peeked > 0
    }
}

/// Emptying the socket makes Linux send a credit update, which costs as much as a tenth of a run.
/// So short messages are only peeked at, and are taken out when a later one comes.
impl Read for Link {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.peeked > MOST_PEEKED_AGAIN {
            self.settle()?;
        }
        let (old, count) = (self.peeked, sys::peek(&self.socket, into)?);
        if old > 0 && count == old {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.peeked = count;
        if count >= MOST_LEFT_UNREAD {
            self.socket.read_exact(&mut into[..std::mem::take(&mut self.peeked)])?;
        }
        into.copy_within(old..count, 0);
        Ok(count - old)
    }
}
