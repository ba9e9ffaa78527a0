//! Whether this host's kernel makes `KVM_CREATE_VM` wait for its cgroup lock.
//!
//! From Linux 6.0 to 6.11, each VM gets a kernel thread that joins its owner's cgroups, and taking
//! that lock takes an RCU grace period, which is milliseconds.

use std::fs;

/// What an administrator can do about it.
pub const FIX: &str = "mount the cgroup file system with favordynmods (sudo mount -o \
    remount,favordynmods /sys/fs/cgroup), or boot with kvm.nx_huge_pages=never if this CPU is not \
    affected by iTLB multihit";

/// Whether creating a VM waits for the lock here.
pub fn delays_vms() -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    is_affected(&read("/proc/sys/kernel/osrelease"))
        && !is_avoided(&read("/sys/module/kvm/parameters/nx_huge_pages"), &read("/proc/mounts"))
}

fn is_affected(release: &str) -> bool {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse::<u32>().ok());
    matches!([numbers.next().flatten(), numbers.next().flatten()], [Some(6), Some(0..=11)])
}

fn is_avoided(nx_huge_pages: &str, mounts: &str) -> bool {
    nx_huge_pages.trim() == "never" || mounts.split([' ', ',']).any(|it| it == "favordynmods")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_kernels_wait_and_either_setting_stops_it() {
        let releases =
            ["5.15.0-1-generic", "6.1.0-59-amd64", "6.8.0", "6.11-rc1", "6.12.9", "7.1", ""];
        assert_eq!(releases.map(is_affected), [false, true, true, true, false, false, false]);
        let mounts = |options| format!("cgroup2 /sys/fs/cgroup cgroup2 {options} 0 0\n");
        assert!(!is_avoided("N\n", &mounts("rw,nsdelegate")));
        assert!(is_avoided("never\n", "") && is_avoided("Y\n", &mounts("rw,favordynmods")));
    }
}
