//! Flow control: how much each side may still send. The byte counters wrap by design.

use serde::{Deserialize, Serialize};

use super::packet::Header;
use crate::surface::BUFFER_BYTES;

/// Beyond this, a guest that is behind could not be told from one that claims to be ahead.
const MAX_UNREAD: u32 = u32::MAX / 2;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Credit {
    /// Bytes accepted from the guest.
    received: u32,
    /// How many of those the guest has been told are out of our buffer.
    advertised: u32,
    /// Bytes sent to the guest.
    sent: u32,
    /// How many of those the guest says that it has read.
    guest_read: u32,
    /// The size of the guest's buffer, as it last told us.
    guest_buffer: u32,
}

impl Credit {
    /// Records the guest's credit. Returns false if it claims to have read more than we sent.
    pub(super) fn observe(&mut self, header: &Header) -> bool {
        self.guest_buffer = header.buf_alloc.get();
        self.guest_read = header.fwd_cnt.get();
        self.unread() <= MAX_UNREAD
    }

    /// Counts `len` bytes from the guest. False if it had no credit for them.
    pub(super) fn admit(&mut self, len: u32) -> bool {
        let fits = len <= BUFFER_BYTES.saturating_sub(self.outstanding());
        if fits {
            self.received = self.received.wrapping_add(len);
        }
        fits
    }

    /// How many bytes the guest has room for.
    pub(super) fn sendable(&self) -> u32 {
        self.guest_buffer.min(MAX_UNREAD).saturating_sub(self.unread())
    }

    pub(super) fn spend(&mut self, len: u32) {
        self.sent = self.sent.wrapping_add(len);
    }

    /// Writes our credit into a packet for the guest, given the `backlog` that we still hold.
    pub(super) fn advertise(&mut self, header: &mut Header, backlog: u32) {
        self.advertised = self.received.wrapping_sub(backlog);
        header.buf_alloc = BUFFER_BYTES.into();
        header.fwd_cnt = self.advertised.into();
    }

    /// Whether enough space is free (half a window) to justify a credit update. Until then, either
    /// the guest still has credit or the host is still draining the backlog.
    pub(super) fn update_is_due(&self, backlog: u32) -> bool {
        // Linux sends no more than its own buffer's size ahead, even if ours is larger.
        let window = BUFFER_BYTES.min(self.guest_buffer);
        self.outstanding().saturating_sub(backlog) >= (window / 2).max(1)
    }

    /// Whether the checks above could have led to these counters.
    pub(super) fn is_consistent(&self, backlog: u32) -> bool {
        (backlog..=BUFFER_BYTES).contains(&self.outstanding())
    }

    /// Bytes that the guest must assume are still in our buffer.
    fn outstanding(&self) -> u32 {
        self.received.wrapping_sub(self.advertised)
    }

    /// Bytes that we must assume are still in the guest's buffer.
    fn unread(&self) -> u32 {
        self.sent.wrapping_sub(self.guest_read)
    }
}
