//! The protocol between the host and the guest agent, over the VM's one vsock connection.
//!
//! A frame is a 32-bit little-endian length and then one message in postcard's encoding. Both ends
//! always come from the same build, so the format has no version: a new agent gets a new snapshot.
//!
//! The host sends [`Request`]s, which may overlap, and the agent sends nothing but [`Reply`]s to
//! them. Each request gets exactly one final reply. Before that, a request with a
//! [window](Request::window) gets a stream of replies, as far as the host has given credit. So the
//! host's buffers are bounded, and a slow reader of one stream delays no other.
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

pub mod build_step;
pub mod display;
mod files;
mod frames;
pub mod paths;
pub mod query;
mod reply;
mod request;
pub mod saved_files;
mod settings;

pub use files::{Change, Entry, Kind, PathEdit, Source};
pub use frames::{Decoder, Error, SendStart, encode, encode_bytes_header};
pub use reply::{Channel, Ending, Exit, Reply};
pub use request::{Batch, CaseStart, Request, ResultFile, Run, RunnerMode, Spawn};
pub use settings::{Program, Settings};

/// Pairs replies with their request. It also names the process, reader or connection that the
/// request made.
pub type Tag = u32;
/// The content of a frame from the host.
pub type ToGuest<'a> = (Tag, Request<'a>);
/// The content of a frame from the agent.
pub type ToHost<'a> = (Tag, Reply<'a>);

/// A request with this tag gets no reply. A [`Reply::Failed`] with it means that the agent has stopped.
pub const NO_REPLY: Tag = 0;
/// The agent answers this tag unasked when the kernel has booted.
pub const BOOTED: Tag = 1;
/// The agent answers this tag unasked when it is ready for the snapshot, as it would a
/// [`Request::StartRunner`].
pub const READY: Tag = 2;

/// A [`Reply::Failed`] starts with this if the request's user or group does not exist.
pub const BAD_USER: &str = "user: ";
/// The same if a program cannot start in its directory.
pub const BAD_DIRECTORY: &str = "cwd: ";

/// A user's name may start with this. Files are then accessed with root's rights, and new ones still
/// belong to that user. Alone, it stands for the VM's user.
pub const PRIVILEGED: char = '+';

/// The maximum number of data bytes in one message. Longer data goes in several.
pub const MAX_CHUNK: usize = 64 << 10;

/// The maximum number of bytes of each output in one [`Reply::Progress`].
pub const MAX_PROGRESS: usize = MAX_CHUNK / 2;

/// The maximum for [`Request::Send`], and for [`Channel::Bytes`], whose replies still overdraw their
/// credit by at most a chunk.
pub const MAX_BULK: usize = 256 << 10;

/// The longest frame that the host accepts from a guest.
pub const MAX_FRAME_TO_HOST: usize = MAX_BULK + 64;

/// The longest frame that the agent accepts. Only arguments and environment come near it.
pub const MAX_FRAME_TO_GUEST: usize = 16 << 20;

/// The maximum number of bytes of an error report that are sent.
pub const MAX_ERROR_BYTES: u64 = 256 << 10;

/// The longest [`Run::cell`] that a runner gets through its FIFO. A write of this size to a pipe is atomic.
pub const MAX_INLINE_CELL: usize = 4000;

/// The vsock port on the host that the agent connects to.
pub const PORT: u32 = 1;
