//! A clone goes on exactly where the original was saved.

use std::time::Duration;

use crate::code::{COUNT, COUNT_ON_SECOND_VCPU, TALLY, TICK};
use crate::counting::{CLONE_LINES, last_count};
use crate::harness::{Guest, assert_refused};

/// Saves at several moments, since some fall inside a port write that KVM has yet to complete.
fn clones_count_on(mut original: Guest) {
    original.wait_for_console(|text| text.lines().count() > 2);
    for _ in 0..5 {
        let template = original.save().template();
        let before = original.vm.console();
        let clone = Guest::run_clone(&template);
        clone.wait_for_console(|text| text.lines().count() >= CLONE_LINES - 1);
        assert!(last_count(&(before.clone() + &clone.vm.console())) > last_count(&before));
        drop(clone);
        original.vm.resume().unwrap();
        original.wait_for_console(|text| text != before);
    }
}

#[test]
fn a_busy_guest_loses_and_repeats_nothing() {
    clones_count_on(Guest::run(&COUNT));
}

#[test]
fn two_busy_vcpus_lose_and_repeat_nothing() {
    clones_count_on(Guest::run_with(&COUNT_ON_SECOND_VCPU, |config| config.vcpus(2)));
}

#[test]
fn registers_memory_and_the_connection_carry_on() {
    let mut original = Guest::run(&TALLY);
    assert_eq!(original.add(40), 40);
    original.wait_for_halt();
    let mut clone = Guest::restore(&original.save().template()).unwrap();
    assert!(clone.vm.pause_when_idle(Duration::ZERO).unwrap(), "the restore woke a halted vCPU");
    assert_eq!(clone.resumed().add(2), 42);
}

#[test]
fn a_clone_can_be_saved_in_turn() {
    let mut guest = Guest::run(&TALLY);
    for generation in 1..=4 {
        assert_eq!(guest.add(1), generation);
        let mut never_ran = Guest::restore(&guest.save().template()).unwrap();
        guest = Guest::run_clone(&never_ran.save().template());
    }
}

#[test]
fn a_vcpu_that_was_not_yet_started_can_be_started_in_a_clone() {
    let kernel = COUNT_ON_SECOND_VCPU.elf(0);
    let mut original = Guest::boot(&kernel, |config| config.vcpus(2)).unwrap();
    let clone = Guest::run_clone(&original.save().template());
    clone.wait_for_console(|text| text.lines().count() > 2);
    last_count(&clone.vm.console());
}

#[test]
fn an_armed_timer_fires_in_the_clone() {
    let mut original = Guest::run(&TICK);
    original.wait_for_console(|text| !text.is_empty());
    original.wait_for_halt();
    Guest::run_clone(&original.save().template()).wait_for_console(|text| text.len() >= 2);
}

#[test]
fn a_refused_save_harms_neither_the_snapshot_nor_the_guest() {
    let mut original = Guest::run(&TALLY);
    original.add(1);
    let saved = original.save();
    original = original.resumed();
    original.add(1);
    assert_refused(original.vm.save(saved.0.path()), "exists");
    assert_eq!(original.resumed().add(0), 2);
    assert_eq!(Guest::run_clone(&saved.template()).add(0), 1);
}
