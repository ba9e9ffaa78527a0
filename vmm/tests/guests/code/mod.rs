//! The guests: one block of position-independent code, with an entry point for each.

// Assembly, and reading its bytes back, cannot be written without it.
#![allow(unsafe_code)]

use std::arch::global_asm;

const LOAD_ADDRESS: u64 = 1 << 20;

global_asm!(
    ".pushsection .rodata.guests, \"a\"",
    ".globl guests_start, guests_end",
    "guests_start:",
    include_str!("machine.s"),
    include_str!("virtio.s"),
    include_str!("simple.s"),
    include_str!("counting.s"),
    include_str!("disk.s"),
    include_str!("tally.s"),
    "guests_end:",
    ".popsection",
    options(raw)
);

/// A place in the block at which a guest starts.
#[repr(transparent)]
pub(crate) struct Entry(u8);

unsafe extern "C" {
    safe static guests_start: Entry;
    safe static guests_end: Entry;

    pub(crate) safe static SPIN: Entry;
    pub(crate) safe static HALT: Entry;
    pub(crate) safe static TRIPLE_FAULT: Entry;
    pub(crate) safe static FAULT_BESIDE_A_BUSY_VCPU: Entry;
    pub(crate) safe static PRINT_COMMAND_LINE: Entry;
    pub(crate) safe static PRINT_INITRAMFS: Entry;
    pub(crate) safe static PROBE_NOTHING: Entry;
    pub(crate) safe static JUMP_TO_A_DEVICE: Entry;
    pub(crate) safe static READ_MSR: Entry;
    pub(crate) safe static PRINT_FEATURES: Entry;
    pub(crate) safe static TICK: Entry;
    pub(crate) safe static WAIT_FOR_AN_UNARMED_TIMER: Entry;
    pub(crate) safe static WRITE_PAGES: Entry;
    pub(crate) safe static COUNT: Entry;
    pub(crate) safe static COUNT_ON_SECOND_VCPU: Entry;
    pub(crate) safe static READ_DISK: Entry;
    pub(crate) safe static READ_DISK_IN_CLONE: Entry;
    pub(crate) safe static LOOP_A_CHAIN: Entry;
    pub(crate) safe static READ_PAST_MEMORY: Entry;
    pub(crate) safe static OVERRUN_THE_RING: Entry;
    pub(crate) safe static TALLY: Entry;
}

impl Entry {
    /// An ELF file with one segment, which has `bss` bytes of zeros after the code.
    pub(crate) fn elf(&self, bss: u64) -> Vec<u8> {
        const FILE_HEADER: u16 = 64;
        const SEGMENT_HEADER: u16 = 56;
        let size = guests_end.offset();
        let start =
            std::ptr::with_exposed_provenance((&raw const guests_start).expose_provenance());
        // SAFETY: the bytes between the two labels are in one read-only section.
        let code = unsafe { std::slice::from_raw_parts(start, size as usize) };
        let place = [u64::from(FILE_HEADER + SEGMENT_HEADER), LOAD_ADDRESS, LOAD_ADDRESS];
        [
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".as_slice(),
            b"\x02\0\x3e\0\x01\0\0\0", // An executable for x86-64.
            &(LOAD_ADDRESS + self.offset()).to_le_bytes(),
            &u64::from(FILE_HEADER).to_le_bytes(),
            &[0; 12], // No sections or flags.
            [FILE_HEADER, SEGMENT_HEADER, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
            b"\x01\0\0\0\x07\0\0\0", // Loadable, with every permission.
            place.map(u64::to_le_bytes).as_flattened(),
            [size, size + bss, 1].map(u64::to_le_bytes).as_flattened(),
            code,
        ]
        .concat()
    }

    fn offset(&self) -> u64 {
        (std::ptr::from_ref(self).addr() - (&raw const guests_start).addr()) as u64
    }
}
