//! The host's end of the connection: a stream, and the guest's bytes that it has yet to take.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem;

/// The host side of a [`Vsock`](crate::Vsock) device. No method may block.
///
/// Any error but `WouldBlock` and `Interrupted` resets the guest's connection.
pub trait Stream {
    /// Takes some of the guest's bytes, or fails with `WouldBlock` when full.
    fn send(&mut self, bytes: &[u8]) -> io::Result<usize>;

    /// Gives bytes for the guest, or fails with `WouldBlock` when empty. `Ok(0)` means that the
    /// host has closed its side.
    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize>;

    /// The connection is over. This is called once, and no other call follows it.
    fn close(&mut self);
}

pub(super) struct Host<S> {
    stream: S,
    /// Unallocated until the stream pushes back, and bounded by the guest's credit.
    pub(super) backlog: VecDeque<u8>,
    closed: bool,
}

impl<S: Stream> Host<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, backlog: VecDeque::new(), closed: false }
    }

    pub(super) fn backlog_len(&self) -> u32 {
        self.backlog.len().try_into().unwrap_or(u32::MAX)
    }

    /// Sends what the stream will take, and keeps the rest.
    pub(super) fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while self.backlog.is_empty() && !bytes.is_empty() {
            let Some(sent) = send_some(&mut self.stream, bytes)? else { break };
            bytes = bytes.get(sent..).unwrap_or_default();
        }
        self.backlog.extend(bytes);
        Ok(())
    }

    /// Sends the backlog until the stream pushes back. If the stream fails, the backlog is dropped.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            let (front, _) = self.backlog.as_slices();
            let result = send_some(&mut self.stream, front);
            let Some(sent) = result.inspect_err(|_| self.backlog.clear())? else { break };
            self.backlog.drain(..sent.min(self.backlog.len()));
        }
        Ok(())
    }

    /// Up to `limit` bytes: `None` if there are none yet, and empty at the end of the stream.
    pub(super) fn receive(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; limit];
        let Some(len) = nonblocking(|| self.stream.receive(&mut bytes))? else { return Ok(None) };
        bytes.truncate(len);
        Ok(Some(bytes))
    }

    /// Closes the stream once it has every byte that we accepted from the guest.
    pub(super) fn close_if_flushed(&mut self) {
        if self.backlog.is_empty() && !mem::replace(&mut self.closed, true) {
            self.stream.close();
        }
    }
}

fn send_some(stream: &mut impl Stream, bytes: &[u8]) -> io::Result<Option<usize>> {
    match nonblocking(|| stream.send(bytes))? {
        Some(0) => Err(ErrorKind::WriteZero.into()),
        sent => Ok(sent),
    }
}

/// `None` if the operation would block, which is what arms the caller's edge-triggered watch.
fn nonblocking(mut operation: impl FnMut() -> io::Result<usize>) -> io::Result<Option<usize>> {
    loop {
        match operation() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}
