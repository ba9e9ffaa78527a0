//! The parts of a KVM VM that its vCPUs share: memory, the IOAPIC and the clock.

// Handing memory to KVM is unsafe: it must stay mapped for as long as the VM can run.
#![allow(unsafe_code)]

use std::sync::Mutex;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP, KVM_PMU_CAP_DISABLE, kvm_clock_data,
    kvm_enable_cap, kvm_userspace_memory_region, kvm_xsave,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::ioapic::Ioapic;
use super::{layout, msrs};
use crate::control::lock;
use crate::error::{Context, Error};

pub(crate) struct Machine {
    vm: VmFd,
    pub(crate) memory: GuestMemoryMmap,
    /// How many 32-bit words of XSAVE state follow the fixed 4 KiB. `None` before Linux 5.17,
    /// where there are never any and `KVM_GET_XSAVE2` does not exist.
    pub(crate) extra_xsave_words: Option<usize>,
    pub(crate) ioapic: Mutex<Ioapic>,
}

impl Machine {
    /// The vCPUs must not run after the machine is dropped.
    pub(crate) fn new(
        vm: VmFd,
        memory: GuestMemoryMmap,
        vcpus: usize,
        has_pmu: bool,
    ) -> Result<(Self, Vec<VcpuFd>), Error> {
        // Setting the MSR filter waits for a grace period in the host kernel, which takes
        // milliseconds if one has just ended. Adding memory ends one, so the filter comes first.
        msrs::install_filter(&vm)?;
        for (slot, region) in (0..).zip(memory.iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the mapping is this large, and `Self` keeps it until `vm` is closed.
            unsafe { vm.set_user_memory_region(region) }.context("give the guest its memory")?;
        }
        if has_pmu {
            let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
            let off = kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() };
            vm.enable_cap(&off).context("turn the performance counters off")?;
        }
        vm.set_tss_address(layout::KVM_TSS).context("place the real-mode task segment")?;
        // KVM then has the local APICs, and neither an IOAPIC nor PICs.
        let split = kvm_enable_cap { cap: KVM_CAP_SPLIT_IRQCHIP, ..Default::default() };
        vm.enable_cap(&split).context("create the local APICs")?;
        let vcpus = (0..vcpus as u64).map(|id| vm.create_vcpu(id)).collect::<Result<_, _>>();
        let vcpus = vcpus.context("create a vCPU")?;
        let extra_xsave_words = extra_xsave_words(&vm);
        Ok((Self { vm, memory, extra_xsave_words, ioapic: Mutex::default() }, vcpus))
    }

    /// Raises an edge-triggered interrupt.
    pub(crate) fn pulse(&self, irq: u32) -> Result<(), kvm_ioctls::Error> {
        let Some(message) = lock(&self.ioapic).message(irq) else { return Ok(()) };
        match self.vm.signal_msi(message) {
            // The guest has routed the line to no vCPU.
            Err(error) if error.errno() == libc::EPERM => Ok(()),
            sent => sent.map(drop),
        }
    }

    pub(crate) fn clock(&self) -> Result<u64, Error> {
        Ok(self.vm.get_clock().context("read the guest's clock")?.clock)
    }

    /// No flags: with them KVM would add the time that has passed on the host.
    pub(crate) fn set_clock(&self, clock: u64) -> Result<(), Error> {
        self.vm
            .set_clock(&kvm_clock_data { clock, ..Default::default() })
            .context("set the guest's clock")
    }
}

fn extra_xsave_words(vm: &VmFd) -> Option<usize> {
    let size = usize::try_from(vm.check_extension_int(Cap::Xsave2)).ok()?;
    Some(size.checked_sub(size_of::<kvm_xsave>())?.div_ceil(size_of::<u32>()))
}
