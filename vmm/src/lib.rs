//! A small virtual machine monitor for x86-64 KVM.
//!
//! A guest has fixed memory, one or more vCPUs, virtio disks and one vsock connection.
//! [`Vm::boot`] starts Linux, [`Vm::save`] writes a snapshot, and a [`Template`] restores any
//! number of independent clones from it. `examples/boot_and_clone.rs` does all three.
//!
//! The crate never exits, forks or installs a signal handler.

mod boot;
mod bus;
/// For `oncevm doctor`. It may change in any release.
#[doc(hidden)]
pub mod cgroup_lock;
mod console;
mod control;
mod counters;
mod disk;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod host;
mod kick;
mod pages;
mod prefault;
mod saved;
mod scratch;
mod software_kvm;
/// For `oncevm surface`. It may change in any release.
#[doc(hidden)]
pub mod surface;
mod template;
mod threads;
mod timing;
mod vm;
mod x86;

pub use boot::BootConfig;
pub use control::Stop;
#[doc(hidden)]
pub use counters::Counters;
pub use error::Error;
pub use host::{Backend, Host};
pub use oncevm_devices::Fault;
#[doc(hidden)]
pub use prefault::PageHints;
pub use template::Template;
#[doc(hidden)]
pub use timing::{Laps, time_calls};
pub use vm::Vm;

/// The vsock port on the host (CID 2) that a guest connects to, once, to reach its channel.
pub const CHANNEL_PORT: u32 = oncevm_devices::HOST_PORT;
