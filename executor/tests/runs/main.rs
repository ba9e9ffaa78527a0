//! Real jobs in real guests, through the library.
//!
//! A test that is marked `ignore` gives the guest's kernel too much work for software KVM.
//! `make test` runs it in the rig.

#[cfg(feature = "tokio")]
mod asynchronous;
mod bash;
mod batches;
mod cases;
mod cells;
mod clones;
mod compiled;
mod contexts;
mod differential;
mod exits;
mod files;
mod forks;
mod functions;
mod generators;
mod go;
mod grants;
mod installing;
mod javascript;
mod judged;
mod late_output;
mod limits;
mod machine;
mod memory;
mod network;
mod notebook;
mod ordinary;
mod packages;
mod patches;
mod process_output;
mod python;
mod random_changes;
mod recipes;
mod root;
mod sandboxes;
mod saved;
mod separate_source;
mod snapshots;
mod sources;
mod streams;
mod support;
mod typescript;
mod uploads;
mod users;
mod values;
