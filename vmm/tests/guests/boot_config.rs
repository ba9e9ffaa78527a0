//! What a `BootConfig` passes to the guest, and what it may not ask for.

use std::fs::File;

use oncevm_vmm::{BootConfig, Error};

use crate::code::{HALT, PRINT_COMMAND_LINE, SPIN};
use crate::harness::{Guest, assert_refused, host, lettered_disk};

fn boot(adjust: impl FnOnce(BootConfig) -> BootConfig) -> Result<Guest, Error> {
    Guest::boot(&HALT.elf(0), adjust)
}

fn with_disks(config: BootConfig, count: usize) -> BootConfig {
    (0..count).fold(config, |config, _| config.disk(lettered_disk(1)))
}

#[test]
fn the_command_line_names_the_devices_and_ends_with_the_arguments() {
    let adjust = |config| with_disks(config, 1).arguments("one two=2");
    let line = Guest::run_with(&PRINT_COMMAND_LINE, adjust).wait_for_halt();
    assert!(line.starts_with(&host().kernel_arguments()), "{line}");
    let end = "virtio_mmio.device=4096@0xd0000000:5 virtio_mmio.device=4096@0xd0001000:6 one two=2";
    assert!(line.ends_with(end), "{line}");
}

#[test]
fn the_largest_machine_runs() {
    let guest = Guest::run_with(&SPIN, |config| with_disks(config, 8).memory_mib(65_536).vcpus(32));
    guest.wait_for_console(|text| text == ".");
}

#[test]
fn a_size_out_of_range_is_refused_with_the_range() {
    for mib in [0, 1, 65_537, u32::MAX] {
        let words = format!("{mib} MiB of memory were asked for, and a VM has 2 to 65536");
        assert_refused(boot(|config| config.memory_mib(mib)), &words);
    }
    for count in [0, 33] {
        assert_refused(boot(|config| config.vcpus(count)), "a VM has 1 to 32");
    }
    assert_refused(boot(|config| with_disks(config, 9)), "9 disks");
}

#[test]
fn a_kernel_that_is_missing_malformed_or_too_large_is_refused() {
    assert_refused(boot(|_| BootConfig::new("/no/such/vmlinux")), "vmlinux: No such file");
    let elf = HALT.elf(0);
    for kernel in [&[][..], &[b'x'; 4096], &elf[..100], &elf[..elf.len() - 1]] {
        assert_refused(Guest::boot(kernel, |config| config), "it must be an ELF file");
    }
    // Only its zeroed data does not fit.
    assert_refused(Guest::boot(&HALT.elf(1 << 20), |config| config), "it needs 3 MiB of memory");
}

#[test]
fn an_unusable_initramfs_command_line_or_disk_is_refused() {
    for size in [1 << 20, 3 << 20] {
        assert_refused(boot(|config| config.initramfs(vec![1; size])), "do not fit in memory");
    }
    for arguments in ["x".repeat(2048), "one\0two".into()] {
        assert_refused(boot(|config| config.arguments(arguments)), "too long or holds a NUL");
    }
    let dir = File::open(env!("CARGO_MANIFEST_DIR")).unwrap();
    assert_refused(boot(|config| config.disk(dir)), "not a regular file");
}
