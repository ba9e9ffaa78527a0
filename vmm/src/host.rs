use std::fs;
use std::sync::Arc;

use kvm_bindings::{CpuId, KVM_API_VERSION, KVM_CAP_PMU_CAPABILITY};
use kvm_ioctls::{Cap, Kvm, VmFd};
use zerocopy::IntoBytes;

use crate::error::{Attempt, Error};
use crate::{software_kvm, x86};

const REQUIRED: [Cap; 8] = [
    Cap::UserMemory,
    Cap::Irqchip,
    Cap::AdjustClock,
    Cap::TscDeadlineTimer,
    Cap::MpState,
    Cap::VcpuEvents,
    Cap::Xsave,
    Cap::X86MsrFilter,
];

/// What stands behind `/dev/kvm`.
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
    facts: Arc<Facts>,
}

/// Apart from the descriptor, so that a VM does not keep `/dev/kvm` open.
#[derive(Debug)]
pub(crate) struct Facts {
    backend: Backend,
    cpuid: CpuId,
    pub(crate) msrs: Vec<u32>,
    pub(crate) fingerprint: String,
    /// Whether KVM would emulate performance counters, and can be told not to.
    pub(crate) offers_counters: bool,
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

        let mut features = crc32fast::Hasher::new();
        features.update(cpuid.as_slice().as_bytes());
        features.update(msrs.as_bytes());
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let fingerprint = format!(
            "{}, features {:08x}, {backend:?} KVM of Linux {}",
            x86::cpuid::host_brand(),
            features.finalize(),
            release.trim()
        );
        let offers_counters = kvm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0;
        Ok(Self {
            kvm: Arc::new(kvm),
            facts: Arc::new(Facts { backend, cpuid, msrs, fingerprint, offers_counters }),
        })
    }

    /// Whether the hardware or software runs guests here.
    pub fn backend(&self) -> Backend {
        self.facts.backend
    }

    /// Describes the CPU and KVM. A snapshot restores only where this text is the same.
    pub fn fingerprint(&self) -> &str {
        &self.facts.fingerprint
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

    pub(crate) fn cpuid(&self) -> &CpuId {
        &self.facts.cpuid
    }

    pub(crate) fn facts(&self) -> &Arc<Facts> {
        &self.facts
    }

    pub(crate) fn create_vm(&self) -> Result<VmFd, Error> {
        loop {
            match self.kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => return result.to("create a VM"),
            }
        }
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
