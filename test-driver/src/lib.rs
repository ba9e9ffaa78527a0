//! A mock virtio driver, mock host backends, and models of the devices.
//!
//! The tests in `devices/tests/` and the targets in `fuzz/` share them.

#![allow(missing_docs, clippy::new_without_default, reason = "only tests use this crate")]

pub mod disk;
pub mod driver;
pub mod hosts;
pub mod model;
pub mod socket;
