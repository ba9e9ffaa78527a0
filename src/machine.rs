//! The flags that set the size of a VM.

use oncevm_executor::{Ceilings, Machine};
use oncevm_server::set;

use crate::parse::mebibytes;

#[derive(clap::Args)]
#[group(id = "machine")]
#[command(next_help_heading = "Machine")]
pub(crate) struct Flags {
    /// The VM's memory, such as 512M or 8G, up to 64G [default: the image's]
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    memory: Option<u32>,
    /// Its processors, up to 32 [default: the image's]
    #[arg(long, value_name = "COUNT")]
    vcpus: Option<u32>,
    /// A scratch disk for what it writes, up to 64G [default: the image's, if it has one]
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    disk: Option<u32>,
}

impl Flags {
    pub(crate) fn machine(&self) -> Machine {
        let machine = set(Machine::new(), self.memory, Machine::memory_mib);
        set(set(machine, self.vcpus, Machine::vcpus), self.disk, Machine::disk_mib)
    }
}

/// The user of the command is the operator, and may have any size.
pub(crate) fn allow_any_size(mut ceilings: Ceilings) -> Ceilings {
    (ceilings.memory_mib, ceilings.vcpus, ceilings.disk_mib) = (u64::MAX, u64::MAX, u64::MAX);
    ceilings
}
