//! Fatal violations of the virtio protocol.

/// A violation that cannot be reported as a virtio error. The VM must be stopped.
///
/// No variant carries data, so a fault is safe to log and to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// The driver cleared a status bit without a reset, set an unknown one, or skipped a step.
    #[error("the device status breaks the order of initialisation")]
    StatusOrder,
    /// The driver configured a queue that was ready, or one of a running device.
    #[error("a queue was changed after activation")]
    QueueChanged,
    /// A queue's size is zero, too large, or not a power of two.
    #[error("a queue has an invalid size")]
    QueueSize,
    /// A ring is misaligned or not wholly in guest memory.
    #[error("a ring is misaligned or outside guest memory")]
    RingAddress,
    /// The available index claims more chains than the queue holds.
    #[error("the available index is too far ahead")]
    AvailableIndex,
    /// A chain names a descriptor past the end of the table.
    #[error("a descriptor index is outside the table")]
    DescriptorIndex,
    /// A chain loops, or shares a descriptor with another that is still outstanding.
    #[error("a descriptor is in use twice")]
    DescriptorReused,
    /// A descriptor is indirect, which no device offers.
    #[error("an indirect descriptor was not negotiated")]
    IndirectDescriptor,
    /// A device-readable descriptor follows a device-writable one.
    #[error("a readable descriptor follows a writable one")]
    DescriptorOrder,
    /// A buffer is not wholly in guest memory.
    #[error("a buffer is outside guest memory")]
    BufferAddress,
    /// A chain's length does not fit the used ring's 32 bits.
    #[error("a descriptor chain is too long")]
    ChainLength,
    /// Saved state holds values that this device could never have reached.
    #[error("the saved device state is inconsistent")]
    SavedState,
}
