//! Frames on their way to the agent. They are queued, so that a sender never blocks, and so that a
//! job's requests leave in one write.

use std::io::{ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use oncevm_protocol::{NO_REPLY, Request, Tag};

#[derive(Default)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    /// How many of `bytes` may be written now.
    released: usize,
    /// While it is held, nothing more is released.
    is_held: bool,
    /// How many bytes have been written in all.
    written: u64,
}

impl Outbox {
    /// Returns the position at which the frame ends.
    pub(super) fn push(&mut self, tag: Tag, request: Request) -> u64 {
        encode(&(tag, request), &mut self.bytes);
        self.written + self.bytes.len() as u64
    }

    /// Like [`Self::push`], but the frame is released, ahead of any that are held back.
    pub(super) fn push_ahead(&mut self, tag: Tag, request: Request) -> u64 {
        let held = self.bytes.split_off(self.released);
        let position = self.push(tag, request);
        self.released = self.bytes.len();
        self.bytes.extend(held);
        position
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn has_written(&self, position: u64) -> bool {
        self.written >= position
    }

    /// Whether it waits for room in the channel.
    pub(super) fn is_blocked(&self) -> bool {
        self.released > 0
    }

    pub(super) fn release(&mut self) {
        if !self.is_held {
            self.released = self.bytes.len();
        }
    }

    /// Releases what it has, and holds back what comes later.
    pub(super) fn hold(&mut self) {
        self.release();
        self.is_held = true;
    }

    /// Ends the hold, with `first` ahead of what was held back.
    pub(super) fn resume(&mut self, first: impl IntoIterator<Item = Request<'static>>) {
        let held = self.bytes.split_off(self.released);
        for request in first {
            self.push(NO_REPLY, request);
        }
        self.bytes.extend(held);
        self.is_held = false;
    }

    /// Writes as much as the channel takes.
    pub(super) fn write(&mut self, mut channel: &UnixStream) {
        while self.released > 0 {
            let count = match channel.write(&self.bytes[..self.released]) {
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::Interrupted => 0,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // The guest is gone, which reading will show.
                Err(_) => self.released,
            };
            self.bytes.drain(..count);
            self.released -= count;
            self.written += count as u64;
        }
    }
}

/// Appends one frame.
pub(crate) fn encode(message: &impl serde::Serialize, out: &mut Vec<u8>) {
    oncevm_protocol::encode(message, out).expect("our own messages are bounded and well formed");
}

/// The request that sets the guest's clock to ours.
pub(crate) fn set_time() -> Request<'static> {
    Request::SetTime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64)
}
