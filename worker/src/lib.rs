//! Gives each VM a confined process of its own.
//!
//! The executor starts one *launcher* for each snapshot, and one for each boot. The launcher is
//! small, has one thread, and never talks to a guest. For each VM it forks a *worker*, which makes
//! the VM and drops everything that it no longer needs before the guest's first instruction.
//!
//! This crate is a part of `oncevm-executor`, and its items may change in any release.

mod client;
mod confine;
mod error;
mod launcher;
mod program;
mod source;
mod sys;
mod wire;
mod worker;

pub use client::{BootFiles, Launcher, Worker};
pub use confine::system_calls;
pub use error::Error;
pub use launcher::main;
pub use program::Program;
pub use wire::{Boot, Guest, Layer, LayerKind, MAX_PAGES, Setup};
