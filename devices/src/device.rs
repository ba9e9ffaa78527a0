//! What the transport needs from a device.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Fault;
use crate::queue::Queues;

/// A virtio device that [`Mmio`](crate::Mmio) can carry. Only this crate can implement it.
pub trait Device {
    /// What a snapshot keeps of the device: plain data, with no host resources.
    type State: Serialize + DeserializeOwned + Clone + Debug;

    /// The virtio device ID.
    const ID: u32;
    /// The feature bits offered, apart from the transport's own.
    const FEATURES: u64;
    /// The largest size of each queue.
    const QUEUE_SIZES: &'static [u16];

    /// Those of [`Self::FEATURES`] that this one offers. They never change.
    fn features(&self) -> u64 {
        Self::FEATURES
    }

    /// The configuration space, which is read-only and never changes.
    fn config(&self) -> Vec<u8>;

    /// Does all the work that the queues and the host side allow.
    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault>;

    /// Forgets the driver.
    fn reset(&mut self);

    /// Copies the state out.
    fn save(&self) -> Self::State;

    /// Checks saved state, and adopts it.
    fn restore(&mut self, state: Self::State) -> Result<(), Fault>;
}
