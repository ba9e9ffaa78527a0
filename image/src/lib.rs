//! Turns data into files in a [`Store`]: the guest [`Kernel`], and an [`Image`] with an EROFS root
//! disk for each [`Recipe`]. The store also keeps snapshots, but this crate boots no VM.
//!
//! This crate is a part of oncevm. What `oncevm-executor` or `oncevm-vmm` does not export may change
//! in any release.

mod blank_disk;
mod digest;
mod error;
mod guests;
mod host;
mod kernel;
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
pub use error::Error;
pub use guests::{Changed, Guests, Task};
pub use host::tools::{MissingTool, missing_tools};
pub use packages::{Ecosystem, Packages};
pub use progress::{Progress, Silent};
pub use recipe::{Grants, Language, Machine, Recipe, Root, Runner, USUAL_PATH};
pub use store::Store;
pub use store::image::Image;
pub use store::kernels::Kernel;
pub use store::lease::Lease;
pub use store::owners::OwnedVolume;
pub use store::prune::Pruned;
pub use store::snapshots::{SlotGuard, SnapshotSlot};
pub use store::volumes::Volume;
pub use store::workplace::Workplace;
