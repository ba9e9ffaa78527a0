//! What KVM would emulate for a guest, and is told not to.

use oncevm_vmm::Stop;

use crate::code::{JUMP_TO_A_DEVICE, PRINT_FEATURES, READ_MSR};
use crate::harness::{Guest, TIMEOUT};

fn reading(msr: u32) -> Guest {
    Guest::run_with(&READ_MSR, |config| config.initramfs(msr.to_le_bytes().into()))
}

#[test]
#[ignore = "asks KVM itself for what it must refuse"]
fn in_the_rig_an_msr_outside_the_list_is_a_fault() {
    assert_eq!(reading(0xc000_0080).wait_for_halt(), "00000500\n");
    // KVM has each: a memory type range, machine checks, steal time, and AMD's host save area.
    for msr in [0x2ff, 0x179, 0x4b56_4d03, 0xc001_0117] {
        // The guest has no table to handle the fault with.
        assert_eq!(reading(msr).vm.wait(TIMEOUT), Some(Stop::Reset), "MSR {msr:#x}");
    }
}

#[test]
#[ignore = "asks KVM itself for what it must refuse"]
fn in_the_rig_an_exit_that_is_not_served_ends_the_vm() {
    assert_eq!(Guest::run(&JUMP_TO_A_DEVICE).vm.wait(TIMEOUT), Some(Stop::Unrunnable));
}

#[test]
fn a_guest_is_offered_no_virtualization_no_counters_and_only_the_clock_of_kvm() {
    let text = Guest::run(&PRINT_FEATURES).wait_for_halt();
    let words: Vec<u32> = text.lines().map(|it| u32::from_str_radix(it, 16).unwrap()).collect();
    let [features, amd, kvm] = words[..] else { panic!("it printed {text:?}") };
    assert_eq!((features & (1 << 5 | 1 << 15), amd & (1 << 2 | 1 << 23)), (0, 0));
    assert_eq!(kvm & !(1 << 24), 1 << 3);
}
