//! Puts the first vCPU into 64-bit mode at the kernel's entry point.

use kvm_bindings::{Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use vm_memory::GuestMemoryMmap;
use zerocopy::IntoBytes;

use super::msrs::MISC_ENABLE;
use super::{layout, write_boot_data};
use crate::error::{Context, Error};

const CR0_PROTECTED_PAGED: u64 = 1 | 1 << 4 | 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const PRESENT_WRITABLE: u64 = 0b11;
const LARGE_PAGE: u64 = 1 << 7;
const FAST_STRINGS: u64 = 1;

/// Flat code and data segments at selectors 0x10 and 0x18, where the boot protocol wants them.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

pub(crate) fn enter(vcpu: &VcpuFd, memory: &GuestMemoryMmap, entry: u64) -> Result<(), Error> {
    write_boot_data(memory, layout::GDT, GDT.as_bytes())?;
    map_first_gib(memory)?;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut special = vcpu.get_sregs().context("read a vCPU's special registers")?;
    special.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    (special.ds, special.es, special.fs, special.gs, special.ss) = (data, data, data, data, data);
    special.gdt.base = layout::GDT;
    special.gdt.limit = size_of_val(&GDT) as u16 - 1;
    special.idt.limit = 0;
    special.cr0 = CR0_PROTECTED_PAGED;
    special.cr3 = layout::PAGE_TABLES;
    special.cr4 = CR4_PAE;
    special.efer = EFER_LONG_MODE;
    vcpu.set_sregs(&special).context("set a vCPU's special registers")?;

    // Firmware would set this. Without it Linux avoids `rep movs` on Intel.
    let fast = kvm_msr_entry { index: MISC_ENABLE, data: FAST_STRINGS, ..Default::default() };
    let msrs = Msrs::from_entries(&[fast]).map_err(std::io::Error::other).context("list MSRs")?;
    vcpu.set_msrs(&msrs).context("set a vCPU's MSRs")?;

    let registers = kvm_regs {
        rip: entry,
        rsp: layout::BOOT_STACK_TOP,
        rsi: layout::BOOT_PARAMS,
        rflags: 2,
        ..Default::default()
    };
    vcpu.set_regs(&registers).context("set a vCPU's registers")
}

fn map_first_gib(memory: &GuestMemoryMmap) -> Result<(), Error> {
    let [top, middle, bottom] = [0, 1, 2].map(|level| layout::PAGE_TABLES + level * 4096);
    let pages: Vec<u64> = (0..512).map(|n| n << 21 | LARGE_PAGE | PRESENT_WRITABLE).collect();
    write_boot_data(memory, top, (middle | PRESENT_WRITABLE).as_bytes())?;
    write_boot_data(memory, middle, (bottom | PRESENT_WRITABLE).as_bytes())?;
    write_boot_data(memory, bottom, pages.as_bytes())
}
