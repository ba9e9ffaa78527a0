//! Everything that the devices expose to a guest, as plain data.
//!
//! The code takes its numbers from here, and acts on no register, request or packet that is not
//! listed.

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_VSOCK};
use virtio_bindings::virtio_mmio::*;

/// A register in each device's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Register {
    /// From the start of the window.
    pub offset: u32,
    /// As in the virtio specification.
    pub name: &'static str,
    /// If not, it reads as zero.
    pub readable: bool,
    /// If not, a write is ignored.
    pub writable: bool,
}

/// One kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceSurface {
    /// Such as `virtio-block`.
    pub name: &'static str,
    /// The virtio device ID.
    pub id: u32,
    /// The feature bits that it may offer, beside [`TRANSPORT_FEATURES`].
    pub features: &'static [Named],
    /// The largest size of each queue.
    pub queue_sizes: &'static [u16],
    /// The request types or packet operations that it acts on. It refuses all others.
    pub operations: &'static [Named],
    /// The limits on the work and memory that a guest can demand.
    pub limits: &'static [Named],
}

/// A number, and what it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Named {
    /// The specification's name for it, or what a limit counts.
    pub name: &'static str,
    /// A feature's bit, an operation's code, or a limit.
    pub value: u32,
}

/// The registers, by offset. All are 32 bits wide but `Config`, the device's own fields.
pub const REGISTERS: &[Register] = &[
    read_only(VIRTIO_MMIO_MAGIC_VALUE, "MagicValue"),
    read_only(VIRTIO_MMIO_VERSION, "Version"),
    read_only(VIRTIO_MMIO_DEVICE_ID, "DeviceID"),
    read_only(VIRTIO_MMIO_VENDOR_ID, "VendorID"),
    read_only(VIRTIO_MMIO_DEVICE_FEATURES, "DeviceFeatures"),
    write_only(VIRTIO_MMIO_DEVICE_FEATURES_SEL, "DeviceFeaturesSel"),
    write_only(VIRTIO_MMIO_DRIVER_FEATURES, "DriverFeatures"),
    write_only(VIRTIO_MMIO_DRIVER_FEATURES_SEL, "DriverFeaturesSel"),
    write_only(VIRTIO_MMIO_QUEUE_SEL, "QueueSel"),
    read_only(VIRTIO_MMIO_QUEUE_NUM_MAX, "QueueNumMax"),
    write_only(VIRTIO_MMIO_QUEUE_NUM, "QueueNum"),
    read_write(VIRTIO_MMIO_QUEUE_READY, "QueueReady"),
    write_only(VIRTIO_MMIO_QUEUE_NOTIFY, "QueueNotify"),
    read_only(VIRTIO_MMIO_INTERRUPT_STATUS, "InterruptStatus"),
    write_only(VIRTIO_MMIO_INTERRUPT_ACK, "InterruptACK"),
    read_write(VIRTIO_MMIO_STATUS, "Status"),
    write_only(VIRTIO_MMIO_QUEUE_DESC_LOW, "QueueDescLow"),
    write_only(VIRTIO_MMIO_QUEUE_DESC_HIGH, "QueueDescHigh"),
    write_only(VIRTIO_MMIO_QUEUE_AVAIL_LOW, "QueueDriverLow"),
    write_only(VIRTIO_MMIO_QUEUE_AVAIL_HIGH, "QueueDriverHigh"),
    write_only(VIRTIO_MMIO_QUEUE_USED_LOW, "QueueDeviceLow"),
    write_only(VIRTIO_MMIO_QUEUE_USED_HIGH, "QueueDeviceHigh"),
    read_only(VIRTIO_MMIO_SHM_LEN_LOW, "SHMLenLow"),
    read_only(VIRTIO_MMIO_SHM_LEN_HIGH, "SHMLenHigh"),
    read_only(VIRTIO_MMIO_SHM_BASE_LOW, "SHMBaseLow"),
    read_only(VIRTIO_MMIO_SHM_BASE_HIGH, "SHMBaseHigh"),
    read_only(VIRTIO_MMIO_CONFIG_GENERATION, "ConfigGeneration"),
    read_only(VIRTIO_MMIO_CONFIG, "Config"),
];

/// The feature bits that every device offers, and that a driver must accept.
pub const TRANSPORT_FEATURES: &[Named] = &[named("VIRTIO_F_VERSION_1", VIRTIO_F_VERSION_1)];

/// Every kind of device.
pub const DEVICES: &[DeviceSurface] = &[BLOCK, VSOCK];

/// With the size of the queue, this bounds the copying that one kick can cause, to 64 MiB.
pub(crate) const MAX_SEGMENT_BYTES: u32 = 256 * 1024;
/// A request may fill the queue, less one descriptor each for its header and its status.
pub(crate) const MAX_SEGMENTS: u32 = 254;

pub(crate) const BLOCK: DeviceSurface = DeviceSurface {
    name: "virtio-block",
    id: VIRTIO_ID_BLOCK,
    features: &[
        named("VIRTIO_BLK_F_SIZE_MAX", VIRTIO_BLK_F_SIZE_MAX),
        named("VIRTIO_BLK_F_SEG_MAX", VIRTIO_BLK_F_SEG_MAX),
        named("VIRTIO_BLK_F_RO", VIRTIO_BLK_F_RO),
    ],
    queue_sizes: &[256],
    operations: &[
        named("VIRTIO_BLK_T_IN", VIRTIO_BLK_T_IN),
        named("VIRTIO_BLK_T_OUT", VIRTIO_BLK_T_OUT),
    ],
    limits: &[
        named("bytes in a segment", MAX_SEGMENT_BYTES),
        named("segments between a request's header and status", MAX_SEGMENTS),
    ],
};

/// The advertised buffer size, and so the limit on the guest data that the device holds.
pub(crate) const BUFFER_BYTES: u32 = 256 * 1024;
/// The largest payload that Linux accepts, and the maximum that we allocate.
pub(crate) const MAX_PAYLOAD_BYTES: u32 = 64 * 1024;
/// Refusals beyond this are dropped, so that a guest that posts no buffers can still send.
pub(crate) const MAX_PENDING_REFUSALS: u32 = 64;

pub(crate) const OP_REQUEST: u16 = 1;
pub(crate) const OP_RESPONSE: u16 = 2;
pub(crate) const OP_RESET: u16 = 3;
pub(crate) const OP_SHUTDOWN: u16 = 4;
pub(crate) const OP_DATA: u16 = 5;
pub(crate) const OP_CREDIT_UPDATE: u16 = 6;
pub(crate) const OP_CREDIT_REQUEST: u16 = 7;

pub(crate) const VSOCK: DeviceSurface = DeviceSurface {
    name: "virtio-vsock",
    id: VIRTIO_ID_VSOCK,
    features: &[],
    // Small, because Linux allocates a buffer for every receive slot while it boots. The third
    // queue is for events, which the driver insists on and we never send.
    queue_sizes: &[64, 64, 8],
    operations: &[
        packet("VIRTIO_VSOCK_OP_REQUEST", OP_REQUEST),
        packet("VIRTIO_VSOCK_OP_RST", OP_RESET),
        packet("VIRTIO_VSOCK_OP_SHUTDOWN", OP_SHUTDOWN),
        packet("VIRTIO_VSOCK_OP_RW", OP_DATA),
        packet("VIRTIO_VSOCK_OP_CREDIT_UPDATE", OP_CREDIT_UPDATE),
        packet("VIRTIO_VSOCK_OP_CREDIT_REQUEST", OP_CREDIT_REQUEST),
    ],
    limits: &[
        named("bytes held from the guest", BUFFER_BYTES),
        named("bytes in a packet to the guest", MAX_PAYLOAD_BYTES),
        named("pending refusals", MAX_PENDING_REFUSALS),
    ],
};

impl DeviceSurface {
    /// The guest's `code`, if it is one that the device acts on.
    pub(crate) fn operation<T: Copy + Into<u32>>(&self, code: T) -> Option<T> {
        self.operations.iter().any(|operation| operation.value == code.into()).then_some(code)
    }
}

pub(crate) fn register(offset: u32) -> Option<&'static Register> {
    REGISTERS.iter().find(|register| register.offset == offset)
}

/// Converts features to their bit mask.
pub(crate) const fn bits(features: &[Named]) -> u64 {
    match features {
        [] => 0,
        [first, rest @ ..] => 1 << first.value | bits(rest),
    }
}

const fn named(name: &'static str, value: u32) -> Named {
    Named { name, value }
}

#[expect(clippy::as_conversions, reason = "it widens, and `From` is not const")]
const fn packet(name: &'static str, op: u16) -> Named {
    named(name, op as u32)
}

const fn read_only(offset: u32, name: &'static str) -> Register {
    Register { offset, name, readable: true, writable: false }
}

const fn write_only(offset: u32, name: &'static str) -> Register {
    Register { offset, name, readable: false, writable: true }
}

const fn read_write(offset: u32, name: &'static str) -> Register {
    Register { offset, name, readable: true, writable: true }
}
