//! Everything that is particular to x86-64.

pub(crate) mod cpuid;
pub(crate) mod ioapic;
pub(crate) mod layout;
pub(crate) mod linux;
pub(crate) mod long_mode;
pub(crate) mod machine;
pub(crate) mod mptable;
pub(crate) mod msrs;
pub(crate) mod tsc;
pub(crate) mod vcpu_state;

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::Error;

/// Puts boot data into guest memory.
fn write_boot_data(memory: &GuestMemoryMmap, address: u64, bytes: &[u8]) -> Result<(), Error> {
    memory
        .write_slice(bytes, GuestAddress(address))
        .map_err(|error| Error::Config(format!("boot data does not fit in memory: {error}")))
}
