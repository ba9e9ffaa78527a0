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

    /// The subset of [`Self::FEATURES`] that this instance offers. It never changes.
    fn features(&self) -> u64 {
        Self::FEATURES
    }

    /// The configuration space, which is read-only and never changes.
    fn config(&self) -> Vec<u8>;

    /// Does all the work that the queues and the host side allow.
    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault>;

    /// Handles a device reset by the driver.
    fn reset(&mut self);

    /// Returns the state for a snapshot.
    fn save(&self) -> Self::State;

    /// Validates and loads saved state.
    fn restore(&mut self, state: Self::State) -> Result<(), Fault>;
}
