//! The MultiProcessor Specification 1.4 table, through which Linux finds the vCPUs and the IOAPIC.

use vm_memory::GuestMemoryMmap;

use super::{ioapic, layout, write_boot_data};
use crate::Error;

const REVISION: u8 = 4;
const POINTER_SIZE: u32 = 16;
const HEADER_SIZE: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IOAPIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;

const ENABLED: u8 = 1;
const BOOT_PROCESSOR: u8 = 2;
const LOCAL_APIC_VERSION: u8 = 0x14;

pub(crate) fn write(memory: &GuestMemoryMmap, vcpus: u8) -> Result<(), Error> {
    let table_address = layout::MP_TABLE as u32 + POINTER_SIZE;
    // Signature, table address, length in 16-byte units, revision, checksum, five feature bytes.
    let mut pointer = [b"_MP_", &table_address.to_le_bytes()[..], &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    write_boot_data(memory, layout::MP_TABLE, &[pointer, table(vcpus)].concat())
}

fn table(vcpus: u8) -> Vec<u8> {
    let entries = entries(vcpus);
    let body = entries.concat();
    let mut table = [
        b"PCMP".as_slice(),
        &((HEADER_SIZE + body.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"ONCEVM  ",
        b"MICROVM     ",
        &[0; 6], // No OEM table.
        &(entries.len() as u16).to_le_bytes(),
        &layout::LOCAL_APIC.to_le_bytes(),
        &[0; 4], // No extended table.
        &body,
    ]
    .concat();
    table[7] = checksum(&table);
    table
}

fn entries(vcpus: u8) -> Vec<Vec<u8>> {
    let ioapic_id = vcpus;
    let processor = |id| {
        let flags = if id == 0 { ENABLED | BOOT_PROCESSOR } else { ENABLED };
        [[PROCESSOR, id, LOCAL_APIC_VERSION, flags].as_slice(), &[0; 16]].concat()
    };
    let bus = [[BUS, 0].as_slice(), b"ISA   "].concat();
    let ioapic = [[IOAPIC, ioapic_id, ioapic::VERSION, ENABLED], layout::IOAPIC.to_le_bytes()];
    // Each ISA line goes to the pin of its number, edge-triggered as that bus's default.
    let interrupt = |irq| vec![IO_INTERRUPT, 0, 0, 0, 0, irq, ioapic_id, irq];
    (0..vcpus)
        .map(processor)
        .chain([bus, ioapic.concat()])
        .chain((0..layout::ISA_IRQS).map(interrupt))
        .collect()
}

/// The byte that makes the sum of all bytes zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0u8, |sum, byte| sum.wrapping_sub(*byte))
}
