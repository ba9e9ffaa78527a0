//! Split virtqueues: their checks, and the one loop that drains them.

use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Error, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, Le16};

use crate::Fault;
use crate::chain::{Chain, DescriptorTable};

/// One queue's configuration and the device's position in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ring {
    pub(crate) ready: bool,
    pub(crate) size: u16,
    pub(crate) descriptors: u64,
    pub(crate) available: u64,
    pub(crate) used: u64,
    /// Chains complete in order, so one index serves both the available and the used ring.
    position: u16,
}

impl Ring {
    /// Validates a ring before it becomes ready.
    pub(crate) fn check(&self, memory: &GuestMemoryMmap, max_size: u16) -> Result<(), Fault> {
        if self.size > max_size || !self.size.is_power_of_two() {
            return Err(Fault::QueueSize);
        }
        // virtio-queue takes an available ring at address zero for one that was never set.
        if self.available == 0 || !self.open()?.is_valid(memory) {
            return Err(Fault::RingAddress);
        }
        Ok(())
    }

    fn open(&self) -> Result<Queue, Fault> {
        Queue::try_from(QueueState {
            max_size: self.size,
            size: self.size,
            ready: self.ready,
            desc_table: self.descriptors,
            avail_ring: self.available,
            used_ring: self.used,
            next_avail: self.position,
            next_used: self.position,
            event_idx_enabled: false,
        })
        .map_err(ring_fault)
    }

    fn driver_wants_interrupts(&self, memory: &GuestMemoryMmap) -> Result<bool, Fault> {
        // A driver clears the flag and then looks at the used index. Unless our store to that
        // index is ordered before this load, each side can miss the other.
        fence(Ordering::SeqCst);
        let flags: Le16 =
            memory.read_obj(GuestAddress(self.available)).map_err(|_| Fault::RingAddress)?;
        Ok(u32::from(flags.to_native()) & VRING_AVAIL_F_NO_INTERRUPT == 0)
    }
}

/// What a device did with a chain.
pub(crate) enum Outcome {
    /// The chain is complete, and this many bytes were written from its start.
    Used(usize),
    /// The device cannot use the chain yet. It stays at the head of the queue.
    NotYet,
}

/// A running device's queues, for the length of one call.
pub struct Queues<'a> {
    memory: &'a GuestMemoryMmap,
    rings: &'a mut [Ring],
    wants_interrupt: bool,
}

impl<'a> Queues<'a> {
    pub(crate) fn new(memory: &'a GuestMemoryMmap, rings: &'a mut [Ring]) -> Self {
        Self { memory, rings, wants_interrupt: false }
    }

    pub(crate) fn wants_interrupt(&self) -> bool {
        self.wants_interrupt
    }

    /// Hands `serve` the chains that are available in queue `index` at this moment.
    ///
    /// The available index is read once, so a vCPU that keeps refilling the ring cannot keep us
    /// here. No chain is missed: kicks are never suppressed, so later chains cause another call.
    pub(crate) fn drain(
        &mut self,
        index: usize,
        mut serve: impl FnMut(Chain<'a>) -> Result<Outcome, Fault>,
    ) -> Result<(), Fault> {
        let memory = self.memory;
        let Some(ring) = self.rings.get_mut(index).filter(|ring| ring.ready) else {
            return Ok(());
        };
        let mut queue = ring.open()?;
        let heads: Vec<u16> =
            queue.iter(memory).map_err(ring_fault)?.map(|chain| chain.head_index()).collect();

        let mut table = DescriptorTable::new(memory, GuestAddress(ring.descriptors), ring.size);
        let start = ring.position;
        for head in heads {
            let Outcome::Used(written) = serve(table.take_chain(head)?)? else { break };
            let written = written.try_into().map_err(|_| Fault::ChainLength)?;
            queue.add_used(memory, head, written).map_err(ring_fault)?;
            ring.position = queue.next_used();
        }
        if ring.position != start {
            self.wants_interrupt |= ring.driver_wants_interrupts(memory)?;
        }
        Ok(())
    }
}

fn ring_fault(error: Error) -> Fault {
    match error {
        Error::InvalidAvailRingIndex => Fault::AvailableIndex,
        _ => Fault::RingAddress,
    }
}
