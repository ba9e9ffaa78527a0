//! Images and what is built from them: golden snapshots, build steps and compiled programs.

pub(crate) mod allowlist;
pub(crate) mod build_steps;
pub(crate) mod builds;
pub(crate) mod catalog;
pub(crate) mod golden;
pub(crate) mod owned;
pub(crate) mod program_cache;
pub(crate) mod setup;
