//! A connection that a program in the guest has opened.

use std::io::{self, BufRead, Read, Write};

use crate::http::Request;

/// A byte stream to the guest. Two threads may use it at once, one in each direction.
pub trait Connection: Sync {
    /// Waits for more bytes. An empty result means end of file.
    fn receive(&self) -> io::Result<Vec<u8>>;

    /// Sends the bytes, waiting for buffer space if needed.
    fn send(&self, bytes: &[u8]) -> io::Result<()>;

    /// Shuts down the sending side, so the guest reads end of file.
    fn end_sending(&self);

    /// Makes all current and future calls fail.
    fn abort(&self);
}

/// A connection as a stream.
pub(crate) struct Client<'a> {
    pub(crate) connection: &'a dyn Connection,
    received: Vec<u8>,
    taken: usize,
    /// Once the response has started, an error response can no longer be sent.
    pub(crate) has_responded: bool,
}

impl<'a> Client<'a> {
    pub(crate) fn new(connection: &'a dyn Connection) -> Self {
        Self { connection, received: Vec::new(), taken: 0, has_responded: false }
    }

    /// Sends `100 Continue` if the request expects it.
    pub(crate) fn send_continue(&self, request: &Request) -> io::Result<()> {
        match request.expects_continue {
            true => self.connection.send(b"HTTP/1.1 100 Continue\r\n\r\n"),
            false => Ok(()),
        }
    }
}

impl BufRead for Client<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.taken >= self.received.len() {
            (self.received, self.taken) = (self.connection.receive()?, 0);
        }
        Ok(self.received.get(self.taken..).unwrap_or_default())
    }

    fn consume(&mut self, count: usize) {
        self.taken += count;
    }
}

impl Read for Client<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}

impl Write for Client<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.has_responded = true;
        self.connection.send(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
