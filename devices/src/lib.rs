//! The devices that an oncevm guest sees: disks and one vsock connection, each behind
//! a virtio 1.x MMIO transport.
//!
//! Everything that the guest writes is hostile. A bad request gets a virtio error; a broken ring
//! is a [`Fault`], after which the caller ends the VM. The crate knows nothing of KVM, threads or
//! files, and reaches the host only through [`Disk`] and [`Stream`].
//!
//! Read [`surface`] first, and the rest in the order that guest input travels: `mmio` (registers),
//! `queue` (rings), `chain` (descriptors), then `block` and `vsock` (requests).
//!
//! This crate is a part of oncevm. What `oncevm-executor` or `oncevm-vmm` does not export may change
//! in any release.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::as_conversions,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]

mod block;
mod chain;
mod device;
mod fault;
mod mmio;
mod queue;
pub mod surface;
mod vsock;

pub use block::{Block, Disk};
pub use device::Device;
pub use fault::Fault;
pub use mmio::{MMIO_WINDOW, Mmio, MmioState};
pub use vsock::{HOST_PORT, Stream, Vsock, VsockState};
