//! Guests that do whatever their input says, and check the device against a model of it.
//!
//! The seeded tests feed them random bytes, and the targets in `fuzz/` feed them a fuzzer's.

pub mod block;
mod choices;
pub mod garbage;
pub mod registers;
pub mod rings;
pub mod saved;
pub mod vsock;

pub use choices::Choices;

/// A run ends after placing this many bytes, to stay quick and never reuse a live buffer.
const MAX_ALLOCATED: u64 = 2 << 20;
