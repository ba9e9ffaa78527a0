//! Resource limits, which hold without a cgroup.

use rustix::process::{self, DumpableBehavior, Resource, Rlimit};

use crate::Guest;
use crate::error::{Context, Error};

/// For the program, its stacks and its heap, and in a cgroup for KVM's page tables too.
const OVERHEAD_MIB: u64 = 64;
/// Those tables grow with the guest.
const OVERHEAD_MIB_PER_GIB: u64 = 8;

/// A worker's memory limit.
pub(super) fn memory_bytes(guest: Option<&Guest>) -> u64 {
    let mib = guest.map_or(0, |guest| u64::from(guest.memory_mib));
    (mib + OVERHEAD_MIB + mib / 1024 * OVERHEAD_MIB_PER_GIB) << 20
}

pub(super) fn limit(memory_bytes: u64, file_bytes: u64) -> Result<(), Error> {
    // A core dump would hold a tenant's data. To Linux a limit of 1 forbids even one to a pipe.
    if process::getrlimit(Resource::Core).maximum == Some(0) {
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .context("forbid core dumps")?;
    }
    // `RLIMIT_NPROC` is not set, because KVM starts a thread when the guest first runs.
    for (resource, max) in [
        (Resource::As, memory_bytes),
        (Resource::Core, 1),
        (Resource::Nofile, 0),
        (Resource::Fsize, file_bytes),
        (Resource::Memlock, 0),
        (Resource::Msgqueue, 0),
    ] {
        let max = Some(max.min(process::getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        process::setrlimit(resource, Rlimit { current: max, maximum: max })
            .context(format_args!("limit the resource {resource:?}"))?;
    }
    Ok(())
}
