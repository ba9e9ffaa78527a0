//! Starts and controls single VMs, each in a confined worker or in this process.

pub(crate) mod confinement;
mod factory;
mod instance;

pub(crate) use factory::{VmFactory, open_disks, open_template};
pub use instance::prepare_for_pool;
pub(crate) use instance::{Instance, Machine, SETTLING_LIMIT, borrow_channel};
