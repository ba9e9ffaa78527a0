//! The guest's CPUID: the host's, without features that we do not save or want, and with one core
//! per package.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{
    CpuId, KVM_CAP_ENFORCE_PV_FEATURE_CPUID, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
    kvm_enable_cap,
};
use kvm_ioctls::{Kvm, VcpuFd};
use zerocopy::IntoBytes;

use self::Register::{Eax, Ebx, Ecx, Edx};
use crate::error::{Context, Error};

const FEATURES: u32 = 1;
const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const EXTENDED_FEATURES: u32 = 7;
const XSAVE: u32 = 0xd;
const KVM_FEATURES: u32 = 0x4000_0001;
const KVM_CLOCK: u32 = 1 << 3 | 1 << 24;
const AMD_FEATURES: u32 = 0x8000_0001;
const SVM: u32 = 1 << 2;
const AMD_CORE_COUNT: u32 = 0x8000_0008;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const CACHES: [u32; 2] = [4, 0x8000_001d];
/// On a CPU with two kinds of core, these describe the caches and TLBs of the core that asks.
const PER_CORE: [u32; 5] = [2, 4, 0x8000_0005, 0x8000_0006, 0x8000_001d];
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const BRAND: [u32; 3] = [0x8000_0002, 0x8000_0003, 0x8000_0004];

#[derive(Clone, Copy)]
pub(crate) enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// A leaf, its subleaf, a register, and bits of that.
type Bits = (u32, u32, Register, u32);

/// The features that a guest is not offered.
pub(crate) const HIDDEN: &[(&str, &[Bits])] = &[
    ("nested virtualization", &[(FEATURES, 0, Ecx, VMX), (AMD_FEATURES, 0, Ecx, SVM)]),
    ("paravirtual features but kvm-clock", &[(KVM_FEATURES, 0, Eax, !KVM_CLOCK)]),
    (
        "performance counters",
        &[
            (FEATURES, 0, Ecx, 1 << 15),
            (AMD_FEATURES, 0, Ecx, 1 << 23),
            (0xa, 0, Eax, !0),
            (0xa, 0, Ebx, !0),
            (0xa, 0, Ecx, !0),
            (0xa, 0, Edx, !0),
            (0x8000_0022, 0, Eax, !0),
            (0x8000_0022, 0, Ebx, !0),
        ],
    ),
    ("the debug store", &[(FEATURES, 0, Ecx, 1 << 2), (FEATURES, 0, Edx, 1 << 21)]),
    ("processor trace", &[(EXTENDED_FEATURES, 0, Ebx, 1 << 25)]),
    ("last branch records", &[(EXTENDED_FEATURES, 0, Edx, 1 << 19)]),
    ("bus lock detection", &[(EXTENDED_FEATURES, 0, Ecx, 1 << 24)]),
    (
        "machine checks",
        &[(FEATURES, 0, Edx, 1 << 7 | 1 << 14), (AMD_FEATURES, 0, Edx, 1 << 7 | 1 << 14)],
    ),
    ("memory type ranges", &[(FEATURES, 0, Edx, 1 << 12), (AMD_FEATURES, 0, Edx, 1 << 12)]),
    ("mwait and umwait", &[(FEATURES, 0, Ecx, 1 << 3), (EXTENDED_FEATURES, 0, Ecx, 1 << 5)]),
    ("SGX", &[(EXTENDED_FEATURES, 0, Ebx, 1 << 2), (EXTENDED_FEATURES, 0, Ecx, 1 << 30)]),
    ("memory encryption", &[(0x8000_001f, 0, Eax, !0)]),
    (
        "CET",
        &[
            (EXTENDED_FEATURES, 0, Ecx, 1 << 7),
            (EXTENDED_FEATURES, 0, Edx, 1 << 20),
            (XSAVE, 1, Ecx, 0b11 << 11),
        ],
    ),
    (
        "AMX",
        &[
            (EXTENDED_FEATURES, 0, Edx, 1 << 22 | 1 << 24 | 1 << 25),
            (XSAVE, 0, Eax, 0b11 << 17),
            (XSAVE, 1, Eax, 1 << 4),
        ],
    ),
    ("FRED", &[(EXTENDED_FEATURES, 1, Eax, 1 << 17)]),
    (
        "cores that share a package",
        &[
            (FEATURES, 0, Edx, 1 << 28),
            (AMD_FEATURES, 0, Ecx, 1 << 1 | 1 << 22),
            (AMD_CORE_COUNT, 0, Ecx, !0),
        ],
    ),
];

pub(crate) fn for_guests(kvm: &Kvm) -> Result<CpuId, Error> {
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("read KVM's CPUID")?;
    for leaf in cpuid.as_mut_slice() {
        hide_features(leaf);
        describe_machine(leaf);
    }
    Ok(cpuid)
}

/// Covers what a saved guest relies on, and is the same whichever of the host's cores asked.
pub(crate) fn checksum(cpuid: &CpuId) -> crc32fast::Hasher {
    let mut hasher = crc32fast::Hasher::new();
    for leaf in cpuid.as_slice().iter().filter(|leaf| !PER_CORE.contains(&leaf.function)) {
        hasher.update(leaf.as_bytes());
    }
    hasher
}

fn hide_features(leaf: &mut kvm_cpuid_entry2) {
    for (function, index, register, bits) in HIDDEN.iter().flat_map(|(_, all)| *all) {
        if (leaf.function, leaf.index) == (*function, *index) {
            *[&mut leaf.eax, &mut leaf.ebx, &mut leaf.ecx, &mut leaf.edx][*register as usize] &=
                !bits;
        }
    }
}

fn describe_machine(leaf: &mut kvm_cpuid_entry2) {
    match leaf.function {
        FEATURES => {
            leaf.ebx = leaf.ebx & 0xffff | 1 << 16;
            // Not every KVM lists these two, and without a PIT Linux needs both.
            leaf.ecx |= TSC_DEADLINE | HYPERVISOR;
        }
        // The high bits count the cores that share the cache.
        function if CACHES.contains(&function) => leaf.eax &= 0x3fff,
        function if function == AMD_TOPOLOGY || TOPOLOGY.contains(&function) => {
            (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0);
        }
        function if BRAND.contains(&function) => {
            let host = __cpuid(function);
            (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (host.eax, host.ebx, host.ecx, host.edx);
        }
        _ => {}
    }
}

/// Gives a vCPU the common CPUID with its own APIC id.
pub(crate) fn install(vcpu: &VcpuFd, common: &CpuId, id: u32) -> Result<(), Error> {
    let mut cpuid = common.clone();
    for leaf in cpuid.as_mut_slice() {
        if leaf.function == FEATURES {
            leaf.ebx |= id << 24;
        } else if TOPOLOGY.contains(&leaf.function) {
            leaf.edx = id;
        }
    }
    vcpu.set_cpuid2(&cpuid).context("set a vCPU's CPUID")?;
    // By default KVM serves its paravirtual features whether or not a guest was offered them.
    let (cap, args) = (KVM_CAP_ENFORCE_PV_FEATURE_CPUID, [1, 0, 0, 0]);
    vcpu.enable_cap(&kvm_enable_cap { cap, args, ..Default::default() })
        .context("enforce a guest's CPUID")
}

pub(crate) fn host_has_virtualization() -> bool {
    __cpuid(FEATURES).ecx & VMX != 0 || __cpuid(AMD_FEATURES).ecx & SVM != 0
}

pub(crate) fn host_brand() -> String {
    let words = BRAND.map(__cpuid).map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let bytes: Vec<u8> = words.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect();
    String::from_utf8_lossy(&bytes).trim_matches(['\0', ' ']).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checksum_of(leaves: &[(u32, u32, u32)]) -> u32 {
        let entry = |&(function, index, ebx)| kvm_cpuid_entry2 {
            function,
            index,
            ebx,
            ..Default::default()
        };
        let mut cpuid = CpuId::from_entries(&Vec::from_iter(leaves.iter().map(entry))).unwrap();
        cpuid.as_mut_slice().iter_mut().for_each(describe_machine);
        checksum(&cpuid).finalize()
    }

    #[test]
    fn the_cores_of_a_hybrid_cpu_agree_on_the_checksum_and_another_cpu_does_not() {
        let performance =
            [(1, 0, 0), (2, 0, 0xf0), (4, 0, 0x02c0_003f), (7, 0, 1), (0x8000_0006, 0, 5)];
        let mut efficiency = [
            (1, 0, 0x20 << 24),
            (2, 0, 0),
            (4, 0, 0x01c0_003f),
            (4, 1, 7),
            (7, 0, 1),
            (0x8000_0006, 0, 8),
        ];
        assert_eq!(checksum_of(&performance), checksum_of(&efficiency));
        efficiency[4].2 |= 1 << 16;
        assert_ne!(checksum_of(&performance), checksum_of(&efficiency));
    }
}
