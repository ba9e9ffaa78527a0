//! Block requests through virtio-mmio, good and bad.

use std::io::Read;

use oncevm_devices::Fault;
use oncevm_vmm::Stop;

use crate::code::{
    LOOP_A_CHAIN, OVERRUN_THE_RING, READ_DISK, READ_DISK_IN_CLONE, READ_PAST_MEMORY,
};
use crate::harness::{Guest, TIMEOUT, lettered_disk};

fn third_sector_of_four() -> String {
    format!("00000004\n00000000\n{}", "c".repeat(512))
}

#[test]
fn a_guest_reads_a_sector_or_gets_an_error_past_the_end() {
    let read = |sectors| Guest::run_with(&READ_DISK, |config| config.disk(lettered_disk(sectors)));
    assert_eq!(read(4).wait_for_halt(), third_sector_of_four());
    assert_eq!(read(2).wait_for_halt(), "00000002\n00000001\n");
}

#[test]
fn a_disk_that_shrank_is_an_error_for_the_guest_alone() {
    let disk = lettered_disk(4);
    let guest = Guest::boot(&READ_DISK.elf(0), |config| config.disk(disk.try_clone().unwrap()));
    disk.set_len(0).unwrap();
    assert_eq!(guest.unwrap().resumed().wait_for_halt(), "00000004\n00000001\n");
}

#[test]
fn a_clone_reads_through_the_ring_that_the_original_set_up() {
    let mut original = Guest::run_with(&READ_DISK_IN_CLONE, |config| config.disk(lettered_disk(4)));
    original.wait_for_console(|text| text == ".");
    let template = original.save().open([lettered_disk(4)]).unwrap().with_console();
    assert_eq!(Guest::run_clone(&template).wait_for_halt(), third_sector_of_four());
}

#[test]
fn a_broken_ring_ends_the_vm() {
    for (entry, fault) in [
        (&LOOP_A_CHAIN, Fault::DescriptorReused),
        (&READ_PAST_MEMORY, Fault::BufferAddress),
        (&OVERRUN_THE_RING, Fault::AvailableIndex),
    ] {
        let mut guest = Guest::run_with(entry, |config| config.disk(lettered_disk(4)));
        assert_eq!(guest.vm.wait(TIMEOUT), Some(Stop::Device(fault)));
        assert_eq!(guest.channel.read(&mut [0]).unwrap(), 0);
        assert_eq!(guest.vm.console(), "");
    }
}
