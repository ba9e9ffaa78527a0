//! Helpers that the tests and benchmarks of several crates share.

#![allow(missing_docs, reason = "only tests use this crate")]

pub mod client;
pub mod command;
pub mod containers;
pub mod mock;
pub mod processes;
pub mod registry;
pub mod samples;
pub mod server;
pub mod tiny;
mod util;

pub use util::{default_store, eventually, exclusive, succeed, wait_until};
