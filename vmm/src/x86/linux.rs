//! Loads a kernel as the x86 boot protocol's 64-bit entry expects it.

use std::fs::File;
use std::path::Path;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{
    Address, ByteValued, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
};

use super::{layout, write_boot_data};
use crate::Error;

const BOOT_FLAG: u16 = 0xaa55;
const HEADER_MAGIC: u32 = u32::from_le_bytes(*b"HdrS");
const UNREGISTERED_LOADER: u8 = 0xff;
const USABLE_RAM: u32 = 1;
const PAGE: u64 = 4096;

/// Returns the kernel's entry point.
pub(crate) fn load(
    memory: &GuestMemoryMmap,
    (kernel, mut file): (&Path, File),
    initramfs: &[u8],
    command_line: &str,
) -> Result<u64, Error> {
    let unusable = |cause: String| Error::Config(format!("kernel {}: {cause}", kernel.display()));
    let loaded = Elf::load(memory, None, &mut file, Some(GuestAddress(layout::HIGH_MEMORY)))
        .map_err(|error| {
            unusable(format!("{error} (it must be an ELF file that fits in memory)"))
        })?;
    // The loader checks only the bytes that it copies, and not the zeroed data after them.
    let size = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    if loaded.kernel_end > size {
        let mib = loaded.kernel_end.div_ceil(1 << 20);
        return Err(unusable(format!("it needs {mib} MiB of memory")));
    }

    if command_line.len() >= layout::COMMAND_LINE_SIZE || command_line.contains('\0') {
        return Err(Error::Config("the kernel command line is too long or holds a NUL".into()));
    }
    write_boot_data(memory, layout::COMMAND_LINE, command_line.as_bytes())?;

    let mut params = boot_params::default();
    params.hdr.boot_flag = BOOT_FLAG;
    params.hdr.header = HEADER_MAGIC;
    params.hdr.type_of_loader = UNREGISTERED_LOADER;
    params.hdr.cmd_line_ptr = layout::COMMAND_LINE as u32;
    if !initramfs.is_empty() {
        let address = size.saturating_sub(initramfs.len() as u64) / PAGE * PAGE;
        if address < loaded.kernel_end {
            return Err(Error::Config("the kernel and the initramfs do not fit in memory".into()));
        }
        write_boot_data(memory, address, initramfs)?;
        params.hdr.ramdisk_image = address as u32;
        params.hdr.ramdisk_size = initramfs.len() as u32;
    }
    let ram = |addr, end: u64| boot_e820_entry { addr, size: end - addr, r#type: USABLE_RAM };
    params.e820_table[0] = ram(0, layout::MP_TABLE);
    params.e820_table[1] = ram(layout::HIGH_MEMORY, size);
    params.e820_entries = 2;
    if let Some(above) = memory.iter().nth(1) {
        params.e820_table[2] = ram(above.start_addr().0, above.last_addr().0 + 1);
        params.e820_entries = 3;
    }
    write_boot_data(memory, layout::BOOT_PARAMS, params.as_slice())?;
    Ok(loaded.kernel_load.raw_value())
}
