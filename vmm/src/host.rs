use std::fs;
use std::sync::Arc;

use kvm_bindings::{CpuId, KVM_API_VERSION, KVM_CAP_PMU_CAPABILITY, KVM_CAP_PRE_FAULT_MEMORY};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use vm_memory::GuestMemoryMmap;
use zerocopy::IntoBytes;

use crate::error::{Context, Error};
use crate::x86::machine::Machine;
use crate::{software_kvm, x86};

const REQUIRED: [Cap; 10] = [
    Cap::UserMemory,
    Cap::SplitIrqchip,
    Cap::SignalMsi,
    Cap::GetTscKhz,
    Cap::AdjustClock,
    Cap::TscDeadlineTimer,
    Cap::MpState,
    Cap::VcpuEvents,
    Cap::Xsave,
    Cap::X86MsrFilter,
];

/// The implementation behind `/dev/kvm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// VT-x or AMD-V, as far as this host can tell.
    Hardware,
    /// PVM, which emulates the guest's kernel code. It is slow, and is not hardware isolation.
    Software,
}

/// This machine's KVM, opened and examined once. Clones share it.
#[derive(Clone, Debug)]
pub struct Host {
    kvm: Arc<Kvm>,
    pub(crate) info: Arc<HostInfo>,
}

/// The host's properties, kept apart from the descriptor so that a VM does not hold it open.
#[derive(Debug)]
pub(crate) struct HostInfo {
    backend: Backend,
    pub(crate) cpuid: CpuId,
    pub(crate) msrs: Vec<u32>,
    pub(crate) fingerprint: String,
    /// Differs between hosts, and after a reboot.
    pub(crate) boot_id: String,
    /// Whether KVM would emulate performance counters, and can be told not to.
    has_pmu: bool,
    can_prefault: bool,
    /// Whether KVM splits a huge page that a guest executes, as it does against iTLB multihit.
    pub(crate) splits_huge_pages: bool,
}

impl Host {
    /// Opens `/dev/kvm` and checks that it has what a guest needs.
    pub fn open() -> Result<Self, Error> {
        let kvm = Kvm::new().map_err(|error| Error::KvmUnavailable(advice(error)))?;
        if kvm.get_api_version() != KVM_API_VERSION as i32 {
            return Err(Error::KvmUnavailable(
                "/dev/kvm does not answer as KVM. In a container, pass the host's device in".into(),
            ));
        }
        if let Some(missing) = REQUIRED.iter().find(|cap| !kvm.check_extension(**cap)) {
            return Err(Error::KvmUnavailable(format!(
                "this host's KVM lacks the capability {missing:?}. Use a newer host kernel"
            )));
        }
        let backend = if software_kvm::is_in_use() { Backend::Software } else { Backend::Hardware };
        let cpuid = x86::cpuid::for_guests(&kvm)?;
        let msrs = x86::msrs::to_save(&kvm)?;

        let mut features = x86::cpuid::checksum(&cpuid);
        features.update(msrs.as_bytes());
        let [release, boot_id] = ["osrelease", "random/boot_id"]
            .map(|name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default());
        let fingerprint = format!(
            "{}, features {:08x}, {backend:?} KVM of Linux {}",
            x86::cpuid::host_brand(),
            features.finalize(),
            release.trim()
        );
        let has_pmu = kvm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0;
        let can_prefault = kvm.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0;
        let splits_huge_pages = fs::read_to_string("/sys/module/kvm/parameters/nx_huge_pages")
            .map_or(true, |setting| setting.trim() == "Y");
        let info = HostInfo {
            backend,
            cpuid,
            msrs,
            fingerprint,
            boot_id,
            has_pmu,
            can_prefault,
            splits_huge_pages,
        };
        Ok(Self { kvm: Arc::new(kvm), info: Arc::new(info) })
    }

    /// Whether KVM can fill its own page tables ahead: from Linux 6.11, with EPT or NPT.
    #[doc(hidden)]
    pub fn can_prefault(&self) -> bool {
        self.info.can_prefault
    }

    /// Whether the hardware or software runs guests here.
    pub fn backend(&self) -> Backend {
        self.info.backend
    }

    /// Describes the CPU and KVM. A snapshot restores only where this text is the same.
    pub fn fingerprint(&self) -> &str {
        &self.info.fingerprint
    }

    /// The kernel parameters that a Linux guest needs on this host, apart from its devices.
    #[doc(hidden)]
    pub fn kernel_arguments(&self) -> String {
        // A panic must end the VM. A restore sets kvm-clock back, but on some hosts not the TSC.
        let common = "reboot=t panic=-1 clocksource=kvm-clock tsc=nowatchdog";
        match self.backend() {
            Backend::Hardware => common.into(),
            Backend::Software => format!("{common} {}", software_kvm::KERNEL_ARGUMENTS),
        }
    }

    fn create_vm(&self) -> Result<VmFd, Error> {
        loop {
            match self.kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => return result.context("create a VM"),
            }
        }
    }

    /// The vCPUs must not run after the machine is dropped.
    pub(crate) fn create_machine(
        &self,
        memory: GuestMemoryMmap,
        vcpus: usize,
    ) -> Result<(Machine, Vec<VcpuFd>), Error> {
        let (machine, vcpus) = Machine::new(self.create_vm()?, memory, vcpus, self.info.has_pmu)?;
        for (id, vcpu) in (0..).zip(&vcpus) {
            x86::cpuid::install(vcpu, &self.info.cpuid, id)?;
        }
        Ok((machine, vcpus))
    }

    /// The TSC frequency of every guest here, or `None` if KVM can give a guest any.
    pub(crate) fn fixed_tsc_khz(&self) -> Result<Option<u32>, Error> {
        if self.kvm.check_extension(Cap::TscControl) {
            return Ok(None);
        }
        let vcpu = self.create_vm()?.create_vcpu(0).context("create a vCPU")?;
        vcpu.get_tsc_khz().map(Some).context("read the TSC frequency")
    }
}

fn advice(error: kvm_ioctls::Error) -> String {
    let fix = match error.errno() {
        libc::ENOENT | libc::ENODEV | libc::ENXIO => {
            "Turn virtualization on in the firmware and run `sudo modprobe kvm_intel` or \
             `sudo modprobe kvm_amd`; in a container, pass the device in (`--device /dev/kvm`)"
        }
        libc::EACCES | libc::EPERM => {
            "Join the group that owns it (`sudo usermod -aG kvm $USER`) and log in again; \
             the device needs group kvm and mode 0660"
        }
        _ => "Look for KVM's own message with `sudo dmesg`",
    };
    format!("cannot open /dev/kvm: {error}. {fix}")
}
