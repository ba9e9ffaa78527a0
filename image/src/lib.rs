//! Turns data into files in a [`Store`]: the guest [`Kernel`], and an [`Image`] with an EROFS root
//! disk for each [`Recipe`]. The store also keeps snapshots, but this crate boots no VM.
//!
//! ```no_run
//! use oncevm_image::{Recipe, Silent, Store};
//!
//! let store = Store::open(Store::default_path()?)?;
//! let kernel = store.kernel(&Silent)?;
//! let image = store.build(&Recipe::builtin("python").unwrap(), &Silent)?;
//! println!("boot {} with {}", kernel.path().display(), image.root_disk().display());
//! # Ok::<(), oncevm_image::Error>(())
//! ```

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
pub use recipe::{Grants, Language, Machine, Recipe, Root, Runner};
pub use store::Store;
pub use store::image::Image;
pub use store::kernels::Kernel;
pub use store::lease::Lease;
pub use store::prune::Pruned;
pub use store::snapshots::{SlotGuard, SnapshotSlot};
pub use store::volumes::Volume;
pub use store::workplace::Workplace;
