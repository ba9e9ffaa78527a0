//! Images and what is built from them: golden snapshots, package volumes and compiled programs.

mod allowlist;
mod build_steps;
pub(crate) mod builds;
pub(crate) mod catalog;
pub(crate) mod golden;
pub(crate) mod program_cache;
pub(crate) mod volumes;
