//! A saved machine with any edits: it is refused, or else its devices come back as they were saved.

use std::sync::Arc;

use oncevm_devices::Block;
use oncevm_test_driver::driver::Driver;
use oncevm_test_driver::hosts::PatternDisk;
use oncevm_test_driver::model::Choices;
use oncevm_test_driver::model::saved::{edit, vsock_in_any_phase};
use oncevm_vmm::fuzzing::reload;

const DISK_BYTES: u64 = 128 << 10;

pub(crate) fn check(choices: &mut Choices<'_>) {
    let vsock = vsock_in_any_phase(choices);
    let disk = Driver::started(Block::new(PatternDisk { size: DISK_BYTES, ..Default::default() }));
    let scratch = choices.one_in(2).then_some((DISK_BYTES, 100u32, vec![1u64]));
    let disks = 1 + usize::from(scratch.is_some());
    let devices =
        (vsock.mmio.save(), vec![disk.mmio.save(); disks], vec![DISK_BYTES; disks], scratch);
    let mut bytes = postcard::to_stdvec(&devices).unwrap();
    edit(&mut bytes, choices);
    // The vCPUs, IOAPIC and clocks. KVM's structures may be short, so zeros can end them.
    bytes.extend(choices.bytes(usize::MAX));
    bytes.extend([0; 96]);

    let file = Arc::new(tempfile::tempfile().unwrap());
    file.set_len(DISK_BYTES).unwrap();
    if let Some([decoded, restored]) = reload(&bytes, file, &vsock.memory) {
        assert!(decoded == restored);
    }
}
