//! A paused guest does nothing, and goes on where it was.

use std::time::Duration;

use crate::code::{COUNT, COUNT_ON_SECOND_VCPU, SPIN};
use crate::counting::last_count;
use crate::harness::{Guest, QUIET_PERIOD, eventually, wait_until_no_cpu_is_used};

fn assert_paused(guest: &Guest) {
    let printed = guest.vm.console();
    wait_until_no_cpu_is_used(&guest.vm);
    assert_eq!(guest.vm.console(), printed);
}

fn pause_often(mut guest: Guest) {
    guest.wait_for_console(|text| text.lines().count() > 2);
    for _ in 0..20 {
        guest.vm.pause().unwrap();
        let printed = guest.vm.console();
        guest.vm.resume().unwrap();
        guest.wait_for_console(|text| text != printed);
    }
    guest.vm.pause().unwrap();
    assert_paused(&guest);
    last_count(&guest.vm.console());
}

#[test]
fn a_new_vm_is_paused() {
    let guest = Guest::boot(&COUNT.elf(0), |config| config).unwrap();
    assert_paused(&guest);
    assert_eq!(guest.vm.console(), "");
}

#[test]
fn pauses_lose_and_repeat_nothing() {
    pause_often(Guest::run(&COUNT));
}

#[test]
fn a_pause_holds_both_vcpus() {
    pause_often(Guest::run_with(&COUNT_ON_SECOND_VCPU, |config| config.vcpus(2)));
}

#[test]
fn a_spinning_guest_uses_cpu_only_while_it_runs() {
    let mut guest = Guest::run(&SPIN);
    guest.wait_for_console(|text| text == ".");
    assert!(!guest.vm.pause_when_idle(Duration::ZERO).unwrap());
    assert_paused(&guest);
    let used = guest.vm.cpu_time();
    guest.vm.resume().unwrap();
    eventually("it uses CPU again", || guest.vm.cpu_time() > used + QUIET_PERIOD / 10);
}

#[test]
fn no_pause_is_missed_however_soon_it_follows_a_resume() {
    let mut guest = Guest::run(&SPIN);
    for _ in 0..500 {
        guest.vm.resume().unwrap();
        std::thread::yield_now();
        guest.vm.pause().unwrap();
    }
    guest.vm.pause().unwrap();
    assert_paused(&guest);
}

#[test]
fn counters_can_be_read_while_the_guest_runs() {
    let mut guest = Guest::run(&COUNT);
    let counters = guest.vm.counters().unwrap();
    let before = counters.get("insn_emulation").unwrap() + counters.get("exits").unwrap();
    guest.vm.resume().unwrap();
    eventually("they rise", || {
        counters.get("insn_emulation").unwrap() + counters.get("exits").unwrap() > before
    });
    assert_eq!(counters.get("no such counter"), None);
}
