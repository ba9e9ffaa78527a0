//! The guest's physical address map and interrupt lines.

pub(crate) const GDT: u64 = 0x500;
pub(crate) const BOOT_PARAMS: u64 = 0x7000;
pub(crate) const BOOT_STACK_TOP: u64 = 0x9000;
/// Three pages: the top level, then one table of each level below it.
pub(crate) const PAGE_TABLES: u64 = 0x9000;
pub(crate) const COMMAND_LINE: u64 = 0x2_0000;
pub(crate) const COMMAND_LINE_SIZE: usize = 2048;
/// The last KiB of base memory, one of the places where Linux looks for the table.
pub(crate) const MP_TABLE: u64 = 0x9_fc00;
pub(crate) const HIGH_MEMORY: u64 = 0x10_0000;

/// What does not fit below the devices is above 4 GiB.
pub(crate) const MAX_MEMORY_MIB: usize = 65_536;
pub(crate) const MMIO_START: u64 = 0xd000_0000;
pub(crate) const IOAPIC: u32 = 0xfec0_0000;
pub(crate) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM may need on Intel to run real mode.
pub(crate) const KVM_TSS: usize = 0xfffb_d000;

pub(crate) const MAX_VCPUS: usize = 32;
pub(crate) const MAX_DISKS: usize = 8;
/// Devices use the ISA lines from here up, which Linux sets up without being asked.
pub(crate) const FIRST_IRQ: u32 = 5;
pub(crate) const ISA_IRQS: u8 = 16;
