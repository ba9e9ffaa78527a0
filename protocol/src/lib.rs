//! What the host and the guest agent say to each other over the VM's one vsock connection.
//!
//! A frame is a 32-bit little-endian length and then one message in postcard's encoding. Both ends
//! always come from the same build, so the format has no version: a new agent gets a new snapshot.
//!
//! This crate is a part of oncevm. What `oncevm-executor` or `oncevm-vmm` does not export may change
//! in any release.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::indexing_slicing,
        clippy::arithmetic_side_effects,
        clippy::as_conversions
    )
)]

pub mod display;
mod frames;
mod messages;
pub mod paths;
pub mod session;

pub use frames::{Decoder, Error, encode};
pub use messages::{Ending, Exit, JobFile, Program, Settings, Start, Stream, ToGuest, ToHost};

/// The most data that one message carries. Longer data goes in several.
pub const MAX_CHUNK: usize = 64 << 10;

/// The longest frame that the host accepts from a guest.
pub const MAX_FRAME_TO_HOST: usize = MAX_CHUNK + 64;

/// The longest frame that the agent accepts. Only arguments and environment come near it.
pub const MAX_FRAME_TO_GUEST: usize = 16 << 20;

/// The most of an error report that is sent.
pub const MAX_ERROR_BYTES: u64 = 256 << 10;

/// The vsock port on the host that the agent connects to.
pub const PORT: u32 = 1;
