//! The vCPU threads. The first one also serves the channel.

use std::net::Shutdown;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::{VcpuExit, VcpuFd};
use oncevm_devices::Fault;

use crate::bus::{Devices, Interrupt};
use crate::control::{Control, Stop, lock};
use crate::x86::ioapic::Ioapic;
use crate::x86::machine::Machine;
use crate::{PageHints, kick};

/// `KVM_RUN` asks to be called again when a secondary vCPU is started, but also for as long as a
/// process limit keeps KVM from starting its own thread. Together these wait about a second.
const IMMEDIATE_RETRIES: u32 = 4;
const MAX_RETRIES: u32 = 100;
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// The exits that [`Shared::run_until_kicked`] serves.
pub(crate) const EXITS: [(&str, &str); 3] = [
    ("KVM_EXIT_MMIO", "goes to the IOAPIC or the device at that address"),
    ("KVM_EXIT_IO", "goes to the UART, if there is one"),
    ("KVM_EXIT_SHUTDOWN", "ends the VM as a reset"),
];

pub(crate) struct Shared {
    pub(crate) control: Control,
    pub(crate) targets: kick::Targets,
    pub(crate) hints: Arc<PageHints>,
    // Fields drop in order, and the memory in `machine` must outlive the vCPUs.
    pub(crate) vcpus: Vec<Mutex<VcpuFd>>,
    pub(crate) devices: Devices,
    pub(crate) machine: Machine,
}

impl Shared {
    pub(crate) fn stop(&self, reason: Stop) {
        self.control.stop(reason);
        // The other vCPUs would otherwise run on until the owner noticed.
        self.targets.kick_others();
        // The other end then reads end of file.
        let _ = self.devices.channel().shutdown(Shutdown::Both);
    }

    pub(crate) fn run_vcpu(&self, index: usize) {
        kick::block_signals();
        let serves_channel = index == 0;
        if serves_channel && let Err(error) = kick::when_ready(self.devices.channel()) {
            self.stop(Stop::Os(error.raw_os_error().unwrap_or(libc::EIO)));
        }
        self.targets.with_registered(|| {
            self.control.mark_started();
            let mut hints = (index == 0).then_some(&self.hints);
            while let Some(_permit) = self.control.acquire_permit() {
                if let Some(hints) = hints.take() {
                    hints.prefault(&self.machine.memory, &lock(&self.vcpus[index]));
                }
                let polled = match serves_channel {
                    true => self.deliver(self.devices.poll(&self.machine.memory)),
                    false => Ok(()),
                };
                match polled.and_then(|()| self.run_until_kicked(&mut lock(&self.vcpus[index]))) {
                    Ok(()) => kick::collect(),
                    Err(reason) => self.stop(reason),
                }
            }
        });
    }

    /// KVM completes a pending MMIO or port access before it looks for signals, so the vCPU is
    /// between instructions, and fit to be saved, whenever this returns `Ok`.
    fn run_until_kicked(&self, vcpu: &mut VcpuFd) -> Result<(), Stop> {
        let mut retries = 0;
        loop {
            let exit = vcpu.run();
            retries = if exit.is_ok() { 0 } else { retries + 1 };
            match exit {
                Ok(VcpuExit::MmioRead(address, data)) if Ioapic::has(address) => {
                    lock(&self.machine.ioapic).read(address, data);
                }
                Ok(VcpuExit::MmioWrite(address, data)) if Ioapic::has(address) => {
                    lock(&self.machine.ioapic).write(address, data);
                }
                Ok(VcpuExit::MmioRead(address, data)) => self.devices.read_mmio(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => {
                    self.deliver(self.devices.write_mmio(&self.machine.memory, address, data))?;
                    if let Some(delay) = self.devices.throttle_after(address) {
                        self.control.sleep(delay);
                    }
                }
                Ok(VcpuExit::IoIn(port, data)) => self.devices.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => self.devices.write_port(port, data),
                Ok(VcpuExit::Shutdown) => return Err(Stop::Reset),
                Ok(VcpuExit::FailEntry(reason, _)) => return Err(Stop::EntryFailed(reason)),
                Ok(_) => return Err(Stop::Unrunnable),
                Err(error) if error.errno() == libc::EINTR => return Ok(()),
                Err(error) if error.errno() == libc::EAGAIN => {
                    if retries > MAX_RETRIES {
                        return Err(Stop::ProcessLimit);
                    }
                    // A pause or a stop ends the sleep early, and must not count as the limit.
                    if retries > IMMEDIATE_RETRIES && !self.control.sleep(RETRY_DELAY) {
                        return Ok(());
                    }
                }
                Err(error) => return Err(Stop::Os(error.errno())),
            }
        }
    }

    fn deliver(&self, outcome: Result<Interrupt, Fault>) -> Result<(), Stop> {
        match outcome.map_err(Stop::Device)? {
            Some(irq) => self.machine.pulse(irq).map_err(|error| Stop::Os(error.errno())),
            None => Ok(()),
        }
    }
}
