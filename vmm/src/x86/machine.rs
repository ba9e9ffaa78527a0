//! The parts of a KVM VM that its vCPUs share: memory, interrupt controllers and the clock.

// Handing memory to KVM is unsafe: it must stay mapped for as long as the VM can run.
#![allow(unsafe_code)]

use std::sync::Mutex;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    KVM_PMU_CAP_DISABLE, kvm_clock_data, kvm_enable_cap, kvm_irqchip, kvm_userspace_memory_region,
    kvm_xsave,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::{layout, msrs};
use crate::control::lock;
use crate::error::{Context, Error};

pub(crate) type InterruptChips = [kvm_irqchip; 3];

pub(crate) struct Machine {
    vm: VmFd,
    pub(crate) memory: GuestMemoryMmap,
    /// How many 32-bit words of XSAVE state follow the fixed 4 KiB. `None` before Linux 5.17,
    /// where there are never any and `KVM_GET_XSAVE2` does not exist.
    pub(crate) extra_xsave_words: Option<usize>,
    irq_lock: Mutex<()>,
}

impl Machine {
    /// The vCPUs must not run after the machine is dropped.
    pub(crate) fn new(
        vm: VmFd,
        memory: GuestMemoryMmap,
        vcpus: usize,
        has_pmu: bool,
    ) -> Result<(Self, Vec<VcpuFd>), Error> {
        // The order matters. Setting the MSR filter waits for a grace period in the host kernel,
        // which is fast only if none has just ended, and adding memory ends one. Adding memory
        // after the interrupt controllers exist also waits for a slow one. Either wait takes
        // milliseconds.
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
        vm.create_irq_chip().context("create the interrupt controllers")?;
        let vcpus = (0..vcpus as u64).map(|id| vm.create_vcpu(id)).collect::<Result<_, _>>();
        let extra_xsave_words = extra_xsave_words(&vm);
        Ok((
            Self { vm, memory, extra_xsave_words, irq_lock: Mutex::new(()) },
            vcpus.context("create a vCPU")?,
        ))
    }

    /// Raises an edge-triggered interrupt.
    pub(crate) fn pulse(&self, irq: u32) -> Result<(), kvm_ioctls::Error> {
        // Raising a line that another thread has yet to lower makes no edge, and so no interrupt.
        let _guard = lock(&self.irq_lock);
        self.vm.set_irq_line(irq, true)?;
        self.vm.set_irq_line(irq, false)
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

    pub(crate) fn interrupt_chips(&self) -> Result<InterruptChips, Error> {
        let mut chips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
            .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        for chip in &mut chips {
            self.vm.get_irqchip(chip).context("save an interrupt controller")?;
        }
        Ok(chips)
    }

    pub(crate) fn set_interrupt_chips(&self, chips: &InterruptChips) -> Result<(), Error> {
        chips
            .iter()
            .try_for_each(|chip| self.vm.set_irqchip(chip))
            .context("load an interrupt controller")
    }
}

fn extra_xsave_words(vm: &VmFd) -> Option<usize> {
    let size = usize::try_from(vm.check_extension_int(Cap::Xsave2)).ok()?;
    Some(size.checked_sub(size_of::<kvm_xsave>())?.div_ceil(size_of::<u32>()))
}
