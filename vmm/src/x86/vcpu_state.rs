//! Saves and loads one vCPU. The order of the calls matters in both directions.

// The XSAVE ioctls are unsafe: the kernel decides how much of the buffer it touches.
#![allow(unsafe_code)]

use std::io;

use kvm_bindings::{
    Msrs, Xsave, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::msrs::{TSC, TSC_DEADLINE};
use super::tsc;
use crate::error::{Context, Error};

#[derive(Serialize, Deserialize)]
pub(crate) struct VcpuState {
    mp_state: kvm_mp_state,
    registers: kvm_regs,
    special: kvm_sregs,
    xsave: Xsave,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    local_apic: kvm_lapic_state,
    msrs: Msrs,
    events: kvm_vcpu_events,
}

impl VcpuState {
    pub(crate) fn save(vcpu: &VcpuFd, machine: &Machine, msrs: &[u32]) -> Result<Self, Error> {
        Ok(Self {
            // First, since reading it accepts pending INIT and start-up interrupts.
            mp_state: vcpu.get_mp_state().context("save a vCPU's run state")?,
            registers: vcpu.get_regs().context("save a vCPU's registers")?,
            special: vcpu.get_sregs().context("save a vCPU's special registers")?,
            xsave: save_xsave(vcpu, machine).context("save a vCPU's XSAVE area")?,
            xcrs: vcpu.get_xcrs().context("save a vCPU's XCRs")?,
            debug: vcpu.get_debug_regs().context("save a vCPU's debug registers")?,
            local_apic: vcpu.get_lapic().context("save a local APIC")?,
            msrs: save_msrs(vcpu, msrs).context("save a vCPU's MSRs")?,
            // Last, since the other calls can change what is pending.
            events: vcpu.get_vcpu_events().context("save a vCPU's pending events")?,
        })
    }

    /// The vCPU must have its CPUID, against which KVM checks the rest.
    pub(crate) fn load(&self, vcpu: &VcpuFd, machine: &Machine) -> Result<(), Error> {
        vcpu.set_mp_state(self.mp_state).context("load a vCPU's run state")?;
        vcpu.set_regs(&self.registers).context("load a vCPU's registers")?;
        vcpu.set_sregs(&self.special).context("load a vCPU's special registers")?;
        load_xsave(vcpu, machine, &self.xsave).context("load a vCPU's XSAVE area")?;
        vcpu.set_xcrs(&self.xcrs).context("load a vCPU's XCRs")?;
        vcpu.set_debug_regs(&self.debug).context("load a vCPU's debug registers")?;
        // After the APIC base in the special registers, and before the deadline MSR, which KVM
        // ignores unless the timer is in deadline mode.
        vcpu.set_lapic(&self.local_apic).context("load a local APIC")?;
        all_msrs(vcpu.set_msrs(&self.msrs), &self.msrs).context("load a vCPU's MSRs")?;
        self.rearm_timer(vcpu).context("arm a vCPU's timer")?;
        vcpu.set_vcpu_events(&self.events).context("load a vCPU's pending events")
    }

    /// Not every KVM can set the TSC back, so the deadline follows what it reads now.
    fn rearm_timer(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let value = |msrs: &Msrs, index| {
            msrs.as_slice().iter().find(|msr| msr.index == index).map_or(0, |msr| msr.data)
        };
        let now = value(&save_msrs(vcpu, &[TSC])?, TSC);
        let [deadline, then] = [TSC_DEADLINE, TSC].map(|index| value(&self.msrs, index));
        let data = tsc::deadline_after_restore(deadline, then, now);
        let entry = kvm_msr_entry { index: TSC_DEADLINE, data, ..Default::default() };
        let msrs = Msrs::from_entries(&[entry]).map_err(io::Error::other)?;
        all_msrs(vcpu.set_msrs(&msrs), &msrs)
    }
}

fn save_xsave(vcpu: &VcpuFd, machine: &Machine) -> io::Result<Xsave> {
    let Some(extra) = machine.extra_xsave_words else {
        return Xsave::from_header(vcpu.get_xsave()?.into()).map_err(io::Error::other);
    };
    let mut xsave = Xsave::new(extra).map_err(io::Error::other)?;
    // SAFETY: the buffer has the size that KVM_CAP_XSAVE2 reports for this VM.
    unsafe { vcpu.get_xsave2(&mut xsave) }?;
    Ok(xsave)
}

fn load_xsave(vcpu: &VcpuFd, machine: &Machine, xsave: &Xsave) -> io::Result<()> {
    if xsave.as_slice().len() < machine.extra_xsave_words.unwrap_or(0) {
        return Err(io::Error::other("it is smaller than this host's"));
    }
    // SAFETY: the buffer has at least the size that KVM_CAP_XSAVE2 reports for this VM.
    Ok(unsafe { vcpu.set_xsave2(xsave) }?)
}

fn save_msrs(vcpu: &VcpuFd, indices: &[u32]) -> io::Result<Msrs> {
    let entries: Vec<_> =
        indices.iter().map(|&index| kvm_msr_entry { index, ..Default::default() }).collect();
    let mut msrs = Msrs::from_entries(&entries).map_err(io::Error::other)?;
    all_msrs(vcpu.get_msrs(&mut msrs), &msrs)?;
    Ok(msrs)
}

/// KVM stops at the first MSR that it refuses, and reports success with a smaller count.
fn all_msrs(done: Result<usize, kvm_ioctls::Error>, msrs: &Msrs) -> io::Result<()> {
    match msrs.as_slice().get(done?) {
        Some(refused) => Err(io::Error::other(format!("KVM refused MSR {:#x}", refused.index))),
        None => Ok(()),
    }
}
