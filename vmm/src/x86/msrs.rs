//! The model-specific registers that a guest may use. KVM injects a fault for any other, without
//! emulating it. The local APIC's MSRs cannot be filtered.

use kvm_ioctls::{Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VmFd};

use self::Access::{Read, Saved, Write};
use crate::error::{Context, Error};

pub(crate) const MISC_ENABLE: u32 = 0x1a0;
pub(crate) const TSC: u32 = 0x10;
pub(crate) const TSC_DEADLINE: u32 = 0x6e0;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    /// Writable too, but it holds no state, or the special registers have it.
    Write,
    /// Writable, and part of a snapshot.
    Saved,
}

/// They are loaded in this order: the TSC must be right before its deadline is armed.
pub(crate) const MSRS: &[(u32, &str, Access)] = &[
    (0x1b, "APIC_BASE", Write),
    (0xc000_0080, "EFER", Write),
    (0xc000_0100, "FS_BASE", Write),
    (0xc000_0101, "GS_BASE", Write),
    (0xc000_0102, "KERNEL_GS_BASE", Saved),
    // System calls.
    (0x174, "SYSENTER_CS", Saved),
    (0x175, "SYSENTER_ESP", Saved),
    (0x176, "SYSENTER_EIP", Saved),
    (0xc000_0081, "STAR", Saved),
    (0xc000_0082, "LSTAR", Saved),
    (0xc000_0083, "CSTAR", Saved),
    (0xc000_0084, "SFMASK", Saved),
    // What the CPU is, and its settings.
    (0x17, "PLATFORM_ID", Read),
    (0x8b, "UCODE_REV", Write),
    (0xce, "PLATFORM_INFO", Read),
    (0x140, "MISC_FEATURES_ENABLES", Saved),
    (MISC_ENABLE, "MISC_ENABLE", Saved),
    (0x277, "PAT", Saved),
    (0xda0, "XSS", Saved),
    (0xc001_0010, "SYSCFG", Read),
    (0xc001_0015, "HWCR", Saved),
    (0xc001_0055, "INT_PENDING_MSG", Read),
    (0xc001_0140, "OSVW_ID_LENGTH", Read),
    (0xc001_0141, "OSVW_STATUS", Read),
    (0xc001_1029, "DE_CFG", Read),
    // Defences against speculation.
    (0x48, "SPEC_CTRL", Saved),
    (0x49, "PRED_CMD", Write),
    (0x10a, "ARCH_CAPABILITIES", Read),
    (0x10b, "FLUSH_CMD", Write),
    (0x122, "TSX_CTRL", Saved),
    (0xc001_011f, "VIRT_SPEC_CTRL", Saved),
    // Time.
    (0xc000_0103, "TSC_AUX", Saved),
    (TSC, "TSC", Saved),
    (0x3b, "TSC_ADJUST", Saved),
    (0x4b56_4d00, "KVM_WALL_CLOCK_NEW", Write),
    (0x4b56_4d01, "KVM_SYSTEM_TIME_NEW", Saved),
    (TSC_DEADLINE, "TSC_DEADLINE", Saved),
];

/// The base of each filter range that contains some of these MSRs.
const BLOCKS: [u32; 4] = [0, 0x4b56_4d00, 0xc000_0000, 0xc001_0000];
const BLOCK_SIZE: u32 = 0x1040;
type Bitmap = [u8; BLOCK_SIZE as usize / 8];

pub(crate) fn to_save(kvm: &Kvm) -> Result<Vec<u32>, Error> {
    let known = kvm.get_msr_index_list().context("list KVM's MSRs")?;
    let saved = MSRS.iter().filter(|(_, _, access)| *access == Saved).map(|msr| msr.0);
    Ok(saved.filter(|index| known.as_slice().contains(index)).collect())
}

pub(crate) fn install_filter(vm: &VmFd) -> Result<(), Error> {
    let bitmaps = BLOCKS.map(|base| {
        let (readable, writable) = (bitmap(base, |_| true), bitmap(base, |it| it != Read));
        [(base, MsrFilterRangeFlags::READ, readable), (base, MsrFilterRangeFlags::WRITE, writable)]
    });
    let ranges = bitmaps.as_flattened().iter().map(|(base, flags, bitmap)| MsrFilterRange {
        flags: *flags,
        base: *base,
        msr_count: BLOCK_SIZE,
        bitmap,
    });
    vm.set_msr_filter(MsrFilterDefaultAction::DENY, &ranges.collect::<Vec<_>>())
        .context("limit the guest's MSRs")
}

fn bitmap(base: u32, is_allowed: impl Fn(Access) -> bool) -> Bitmap {
    let mut bitmap = [0; size_of::<Bitmap>()];
    for (index, _, access) in MSRS {
        if let Some(bit @ ..BLOCK_SIZE) = index.checked_sub(base).filter(|_| is_allowed(*access)) {
            bitmap[bit as usize / 8] |= 1 << (bit % 8);
        }
    }
    bitmap
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_register_is_in_one_block() {
        let bits = BLOCKS.iter().flat_map(|base| bitmap(*base, |_| true)).map(u8::count_ones);
        assert_eq!(bits.sum::<u32>() as usize, MSRS.len());
    }
}
