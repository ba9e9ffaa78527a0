//! The CPU that a guest sees: the host's, less what we do not save or want, one core per package.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::error::{Attempt, Error};

const FEATURES: u32 = 1;
const MONITOR: u32 = 1 << 3;
const VMX: u32 = 1 << 5;
const PERFORMANCE_CAPABILITIES: u32 = 1 << 15;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HYPER_THREADING: u32 = 1 << 28;

const INTEL_CACHES: u32 = 4;
const AMD_CACHES: u32 = 0x8000_001d;

const EXTENDED_FEATURES: u32 = 7;
const USER_WAIT: u32 = 1 << 5;
const SHADOW_STACK: u32 = 1 << 7;
const BRANCH_TRACKING: u32 = 1 << 20;
const AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const FRED: u32 = 1 << 17;

const PERFORMANCE_MONITORING: [u32; 2] = [0xa, 0x8000_0022];
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];

const XSAVE: u32 = 0xd;
const CET_STATE: u32 = 0b11 << 11;
const AMX_STATE: u32 = 0b11 << 17;

const KVM_FEATURES: u32 = 0x4000_0001;
const KVM_CLOCK: u32 = 1 << 3 | 1 << 24;

const AMD_FEATURES: u32 = 0x8000_0001;
const SHARED_CORE: u32 = 1 << 1;
const SVM: u32 = 1 << 2;
const TOPOLOGY_EXTENSIONS: u32 = 1 << 22;
const PERFORMANCE_COUNTERS: u32 = 1 << 23;
const AMD_CORE_COUNT: u32 = 0x8000_0008;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const BRAND: [u32; 3] = [0x8000_0002, 0x8000_0003, 0x8000_0004];

/// The result does not depend on which host CPU asked, so it can be part of a snapshot's key.
pub(crate) fn for_guests(kvm: &Kvm) -> Result<CpuId, Error> {
    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).to("read KVM's CPUID")?;
    cpuid.as_mut_slice().iter_mut().for_each(restrict);
    Ok(cpuid)
}

fn restrict(leaf: &mut kvm_cpuid_entry2) {
    match (leaf.function, leaf.index) {
        (FEATURES, _) => {
            leaf.ebx = leaf.ebx & 0xffff | 1 << 16;
            leaf.ecx &= !(MONITOR | VMX | PERFORMANCE_CAPABILITIES);
            // Not every KVM lists these two, and without a PIT Linux needs both.
            leaf.ecx |= TSC_DEADLINE | HYPERVISOR;
            leaf.edx &= !HYPER_THREADING;
        }
        // The high bits count the cores that share the cache.
        (INTEL_CACHES | AMD_CACHES, _) => leaf.eax &= 0x3fff,
        (EXTENDED_FEATURES, 0) => {
            leaf.ecx &= !(USER_WAIT | SHADOW_STACK);
            leaf.edx &= !(BRANCH_TRACKING | AMX);
        }
        (EXTENDED_FEATURES, 1) => leaf.eax &= !FRED,
        (XSAVE, 0) => leaf.eax &= !AMX_STATE,
        (XSAVE, 1) => leaf.ecx &= !CET_STATE,
        (KVM_FEATURES, _) => leaf.eax &= KVM_CLOCK,
        (AMD_FEATURES, _) => {
            leaf.ecx &= !(SHARED_CORE | SVM | TOPOLOGY_EXTENSIONS | PERFORMANCE_COUNTERS);
        }
        (AMD_CORE_COUNT, _) => leaf.ecx = 0,
        (function, _)
            if function == AMD_TOPOLOGY
                || TOPOLOGY.contains(&function)
                || PERFORMANCE_MONITORING.contains(&function) =>
        {
            (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0);
        }
        (function, _) if BRAND.contains(&function) => {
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
    vcpu.set_cpuid2(&cpuid).to("set a vCPU's CPUID")
}

pub(crate) fn host_has_virtualization() -> bool {
    __cpuid(FEATURES).ecx & VMX != 0 || __cpuid(AMD_FEATURES).ecx & SVM != 0
}

pub(crate) fn host_brand() -> String {
    let words = BRAND.map(__cpuid).map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let bytes: Vec<u8> = words.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect();
    String::from_utf8_lossy(&bytes).trim_matches(['\0', ' ']).to_owned()
}
