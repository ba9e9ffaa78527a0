//! Real jobs in real guests, through the library.
//!
//! A test that is marked `ignore` gives the guest's kernel too much work for software KVM.
//! `make test` runs it in the rig.

mod clones;
mod endings;
mod machine;
mod python;
mod snapshots;
mod streams;
mod support;
