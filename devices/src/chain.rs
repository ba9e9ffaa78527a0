//! Descriptor chains. Each is walked and validated once, and then exposed as a reader and a writer.
//!
//! virtio-queue's own walker is not used, because it ends a bad chain silently and follows
//! indirect tables that were never negotiated.

use std::collections::VecDeque;
use std::mem;

use virtio_queue::desc::split::Descriptor;
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use zerocopy::{FromBytes, IntoBytes};

use crate::Fault;

const DESCRIPTOR_BYTES: u64 = 16;

/// A descriptor table, during one pass over the chains that were available together.
pub(crate) struct DescriptorTable<'a> {
    memory: &'a GuestMemoryMmap,
    address: GuestAddress,
    /// Each descriptor can be taken once. That catches loops, duplicate heads and shared tails,
    /// and bounds a whole pass by the size of the queue.
    taken: Vec<bool>,
}

impl<'a> DescriptorTable<'a> {
    pub(crate) fn new(memory: &'a GuestMemoryMmap, address: GuestAddress, size: u16) -> Self {
        Self { memory, address, taken: vec![false; size.into()] }
    }

    /// Copies a chain's layout out of guest memory, so that later changes to it have no effect.
    pub(crate) fn take_chain(&mut self, head: u16) -> Result<Chain<'a>, Fault> {
        let (mut readable, mut writable) = (Segments::new(self.memory), Segments::new(self.memory));
        let mut total_len = 0u32;
        let mut writing = false;
        let mut next = Some(head);
        while let Some(index) = next {
            let descriptor = self.take_descriptor(index)?;
            if descriptor.refers_to_indirect_table() {
                return Err(Fault::IndirectDescriptor);
            }
            if writing && !descriptor.is_write_only() {
                return Err(Fault::DescriptorOrder);
            }
            writing = descriptor.is_write_only();
            total_len = total_len.checked_add(descriptor.len()).ok_or(Fault::ChainLength)?;
            let segments = if writing { &mut writable } else { &mut readable };
            segments.push(&descriptor)?;
            next = descriptor.has_next().then(|| descriptor.next());
        }
        Ok(Chain { reader: Reader(readable), writer: Writer(writable) })
    }

    fn take_descriptor(&mut self, index: u16) -> Result<Descriptor, Fault> {
        let taken = self.taken.get_mut(usize::from(index)).ok_or(Fault::DescriptorIndex)?;
        if mem::replace(taken, true) {
            return Err(Fault::DescriptorReused);
        }
        let offset = u64::from(index).saturating_mul(DESCRIPTOR_BYTES);
        let address = self.address.checked_add(offset).ok_or(Fault::RingAddress)?;
        self.memory.read_obj(address).map_err(|_| Fault::RingAddress)
    }
}

/// One request, independent of how the driver split it over descriptors.
pub(crate) struct Chain<'a> {
    pub(crate) reader: Reader<'a>,
    pub(crate) writer: Writer<'a>,
}

/// The device-readable bytes of a chain. It only moves forward, so no byte is fetched twice.
pub(crate) struct Reader<'a>(Segments<'a>);

impl Reader<'_> {
    pub(crate) fn remaining(&self) -> usize {
        self.0.remaining()
    }

    pub(crate) fn max_segment_len(&self) -> usize {
        self.0.max_len()
    }

    /// Copies a header out, or gives `None` if the chain is too short for one.
    pub(crate) fn header<T: FromBytes + IntoBytes>(&mut self) -> Result<Option<T>, Fault> {
        if self.remaining() < size_of::<T>() {
            return Ok(None);
        }
        let mut header = T::new_zeroed();
        self.read(header.as_mut_bytes())?;
        Ok(Some(header))
    }

    pub(crate) fn read(&mut self, mut into: &mut [u8]) -> Result<(), Fault> {
        while !into.is_empty() {
            let (address, len) = self.0.advance(into.len())?;
            let part = into.split_off_mut(..len).ok_or(Fault::BufferAddress)?;
            self.0.memory.read_slice(part, address).map_err(|_| Fault::BufferAddress)?;
        }
        Ok(())
    }
}

/// The device-writable bytes of a chain.
pub(crate) struct Writer<'a>(Segments<'a>);

impl Writer<'_> {
    pub(crate) fn remaining(&self) -> usize {
        self.0.remaining()
    }

    pub(crate) fn max_segment_len(&self) -> usize {
        self.0.max_len()
    }

    pub(crate) fn write(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        while !bytes.is_empty() {
            let (address, len) = self.0.advance(bytes.len())?;
            let part = bytes.split_off(..len).ok_or(Fault::BufferAddress)?;
            self.0.memory.write_slice(part, address).map_err(|_| Fault::BufferAddress)?;
        }
        Ok(())
    }

    /// Makes the last byte, if there is one, a writer of its own.
    pub(crate) fn split_off_last_byte(&mut self) -> Option<Self> {
        let (address, len) = self.0.list.pop_back()?;
        let rest = len.checked_sub(1)?;
        self.0.keep(address, rest);
        let mut last = Segments::new(self.0.memory);
        last.keep(self.0.memory.checked_offset(address, rest)?, 1);
        Some(Self(last))
    }
}

/// Ranges that are known to be in guest memory. None is empty.
struct Segments<'a> {
    memory: &'a GuestMemoryMmap,
    list: VecDeque<(GuestAddress, usize)>,
}

impl<'a> Segments<'a> {
    fn new(memory: &'a GuestMemoryMmap) -> Self {
        Self { memory, list: VecDeque::new() }
    }

    fn push(&mut self, descriptor: &Descriptor) -> Result<(), Fault> {
        let len = usize::try_from(descriptor.len()).map_err(|_| Fault::ChainLength)?;
        if !self.memory.check_range(descriptor.addr(), len) {
            return Err(Fault::BufferAddress);
        }
        self.keep(descriptor.addr(), len);
        Ok(())
    }

    fn keep(&mut self, address: GuestAddress, len: usize) {
        if len > 0 {
            self.list.push_back((address, len));
        }
    }

    fn remaining(&self) -> usize {
        self.list.iter().map(|&(_, len)| len).sum()
    }

    fn max_len(&self) -> usize {
        self.list.iter().map(|&(_, len)| len).max().unwrap_or(0)
    }

    /// Removes the next contiguous range, of at most `limit` bytes.
    fn advance(&mut self, limit: usize) -> Result<(GuestAddress, usize), Fault> {
        let (address, len) = self.list.pop_front().ok_or(Fault::BufferAddress)?;
        if len > limit {
            let rest = self.memory.checked_offset(address, limit).ok_or(Fault::BufferAddress)?;
            self.list.push_front((rest, len.saturating_sub(limit)));
        }
        Ok((address, len.min(limit)))
    }
}
