//! Builds the guest [`Kernel`], and an [`Image`] with an EROFS root disk for each [`Recipe`], and
//! keeps them in a [`Store`]. The store also holds snapshots, but this crate boots no VM.
//!
//! This crate is a part of oncevm. What `oncevm-executor` or `oncevm-vmm` does not export may
//! change in any release.

mod blank_disk;
mod blob;
mod digest;
mod dockerfile;
mod error;
mod guests;
mod host;
mod image;
mod kernel;
mod layers;
mod manifest;
mod packages;
mod progress;
mod recipe;
mod root;
mod store;

/// Files of the repository as `(name, text)`, listed by the build script.
mod embedded {
    include!(concat!(env!("OUT_DIR"), "/embedded.rs"));
}

pub use blank_disk::blank_disk;
pub use dockerfile::BuildStep;
pub use error::Error;
pub use guests::{Changed, Guests, Task};
pub use host::files::link_or_copy;
pub use host::tools::install_command;
pub use image::Image;
pub use kernel::missing_tools;
pub use layers::{
    BaseImage, BuildDefinition, BuildHost, BuildSource, StepCommand, StepMount, unpack_context,
};
pub use packages::{Packages, Runtime, Unpacked};
pub use progress::{Progress, Silent};
pub use recipe::{
    Container, ContextRunner, DEFAULT_PATH, Grants, Language, Machine, Recipe, Reference, Root,
    Runner,
};
pub use store::Store;
pub use store::build_cache::CacheEntry;
pub use store::kernels::Kernel;
pub use store::lease::Lease;
pub use store::owners::OwnedVolume;
pub use store::prune::Pruned;
pub use store::saved::{SavedGuard, SavedKind, SavedSlot, TenantLock, shared_disk_usage};
pub use store::snapshots::{SlotGuard, SnapshotSlot};
pub use store::temp::TempDir;
pub use store::volumes::Volume;
