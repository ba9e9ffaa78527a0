//! The guest-visible attack surface of this crate, the devices and KVM, built from their own
//! tables.

use oncevm_devices::MMIO_WINDOW;
use oncevm_devices::surface::{DEVICES, DeviceSurface, REGISTERS, Register, TRANSPORT_FEATURES};

use crate::x86::cpuid::HIDDEN;
use crate::x86::layout::{FIRST_IRQ, IOAPIC, LOCAL_APIC, MAX_DISKS, MAX_MEMORY_MIB, MMIO_START};
use crate::x86::msrs::{Access, MSRS};
use crate::{console, threads};

/// One category of the attack surface.
#[derive(Debug, serde::Serialize)]
pub struct Section {
    /// In lower case, with `_` between words.
    pub name: String,
    /// A description that applies to all entries.
    pub summary: String,
    /// The items in this category.
    pub entries: Vec<Entry>,
}

/// One register, request, call or the like.
#[derive(Debug, serde::Serialize)]
pub struct Entry {
    /// The name in its specification.
    pub name: String,
    /// Its number, its access or its limit.
    pub detail: String,
}

impl Section {
    /// `entries` are names and details.
    pub fn new(
        name: &str,
        summary: impl Into<String>,
        entries: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let entries =
            entries.into_iter().map(|it| Entry { name: it.0.into(), detail: it.1.into() });
        Self { name: name.into(), summary: summary.into(), entries: entries.collect() }
    }
}

/// All sections, from the CPU to the devices.
pub fn sections() -> Vec<Section> {
    let hidden = HIDDEN.iter().map(|(name, _)| (*name, ""));
    let msrs = MSRS.iter().map(|(index, name, access)| {
        let access = if *access == Access::Read { "read" } else { "read, write" };
        (*name, format!("{index:#x}, {access}"))
    });
    let mut sections = vec![
        Section::new("hidden_cpu_features", "Left out of the guest's CPUID.", hidden),
        Section::new("msrs", "KVM serves these and the local APIC's. Any other is a fault.", msrs),
        Section::new("kvm_exits", "Any other ends the VM.", threads::EXITS),
        addresses(),
        Section::new(
            "mmio_registers",
            "In each device's window. Any other reads as zero, and ignores a write.",
            REGISTERS.iter().map(|register| (register.name, describe(register))),
        ),
    ];
    sections.extend(DEVICES.iter().map(device));
    sections
}

fn addresses() -> Section {
    let (first, last) = (console::PORTS.start, console::PORTS.end - 1);
    let windows = format!(
        "{MMIO_START:#x}: {MMIO_WINDOW} bytes each, for vsock and up to {MAX_DISKS} disks, on interrupt lines from {FIRST_IRQ}"
    );
    Section::new(
        "addresses",
        "Any other address or port reads as all ones, and ignores a write.",
        [
            ("memory", format!("0x0: at most {MAX_MEMORY_MIB} MiB, with a gap from 3 to 4 GiB")),
            ("virtio-mmio", windows),
            (
                "IOAPIC",
                format!("{IOAPIC:#x}: a selector, and a window on 24 edge-triggered routes"),
            ),
            ("local APIC", format!("{LOCAL_APIC:#x}, in KVM")),
            ("UART", format!("ports {first:#x} to {last:#x}, only while an image boots")),
        ],
    )
}

fn describe(register: &Register) -> String {
    let access = [(register.readable, ", read"), (register.writable, ", write")];
    let access: String = access.iter().filter(|it| it.0).map(|it| it.1).collect();
    format!("{:#05x}{access}", register.offset)
}

fn device(device: &DeviceSurface) -> Section {
    let features = TRANSPORT_FEATURES.iter().chain(device.features).map(|it| (it, "feature bit"));
    let operations = device.operations.iter().map(|it| (it, "operation"));
    let limits = device.limits.iter().map(|it| (it, "at most"));
    let all = features.chain(operations).chain(limits);
    let DeviceSurface { name, id, queue_sizes, .. } = device;
    Section::new(
        &name.replace('-', "_"),
        format!("Device {id}, with queues of {queue_sizes:?}. Any other operation is refused."),
        all.map(|(named, kind)| (named.name, format!("{kind} {}", named.value))),
    )
}
