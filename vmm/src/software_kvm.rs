//! Everything that the host does differently on a software KVM. See `docs/hosts.md`.

use std::path::Path;

use crate::x86;

/// KVM's instruction emulator, which runs the guest's kernel code here, has no `xrstor`,
/// `cmpxchg16b`, `popcnt` or `stac`, and takes one step for each byte of a `rep stosb`.
/// `software_kvm` turns on `kernel-config/patches/software-kvm.patch`.
pub(crate) const KERNEL_ARGUMENTS: &str =
    "software_kvm noxsave clearcpuid=popcnt,smap,cx16,erms,fsrm";

/// Whether `/dev/kvm` is served by the PVM module rather than by VT-x or AMD-V.
pub(crate) fn is_in_use() -> bool {
    let loaded = |module: &str| Path::new("/sys/module").join(module).exists();
    let hardware = loaded("kvm_intel") || loaded("kvm_amd");
    !x86::cpuid::host_has_virtualization() || (loaded("kvm_pvm") && !hardware)
}
