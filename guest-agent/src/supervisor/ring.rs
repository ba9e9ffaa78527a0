//! The last bytes of one output of a process, by their offset from its first.

use std::collections::VecDeque;

use oncevm_protocol::MAX_PROGRESS;

/// Past this a process waits for its reader, or loses the oldest.
const CAPACITY: usize = 1 << 20;
/// The host asks again for the start of a UTF-8 character whose end it has not seen.
const MAX_PARTIAL_CHARACTER: u64 = 3;

#[derive(Default)]
pub(super) struct Ring {
    bytes: VecDeque<u8>,
    /// The offset of the first of `bytes`.
    start: u64,
    /// The host has received everything before this offset.
    acknowledged: u64,
}

impl Ring {
    pub(super) fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes.len() - self.acknowledged_len() >= CAPACITY
    }

    /// How many of the bytes that are kept the host has received.
    pub(super) fn acknowledged_len(&self) -> usize {
        self.acknowledged.saturating_sub(self.start) as usize
    }

    /// Makes room by dropping only what the host has received.
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.discard(self.surplus(bytes).min(self.acknowledged_len()));
        self.bytes.extend(bytes);
    }

    /// Makes room by dropping the oldest, received or not.
    pub(super) fn push_overwriting(&mut self, bytes: &[u8]) {
        self.discard(self.surplus(bytes));
        self.bytes.extend(bytes);
    }

    /// How many bytes from `offset` on are gone, and as many after those as one reply holds.
    /// `offset` is at most [`Self::end`].
    pub(super) fn read_at(&self, offset: u64) -> (u64, Vec<u8>) {
        let skipped = offset.saturating_sub(self.start) as usize;
        let count = (self.bytes.len() - skipped).min(MAX_PROGRESS);
        let bytes = self.bytes.range(skipped..skipped + count).copied().collect();
        (self.start.saturating_sub(offset), bytes)
    }

    pub(super) fn acknowledge(&mut self, offset: u64) {
        self.acknowledged = self.acknowledged.max(offset.saturating_sub(MAX_PARTIAL_CHARACTER));
    }

    pub(super) fn free_acknowledged(&mut self) {
        self.discard(self.acknowledged_len());
        self.bytes.shrink_to_fit();
    }

    fn surplus(&self, more: &[u8]) -> usize {
        (self.bytes.len() + more.len()).saturating_sub(CAPACITY)
    }

    fn discard(&mut self, count: usize) {
        self.bytes.drain(..count);
        self.start += count as u64;
    }
}
