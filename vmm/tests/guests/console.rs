//! The UART, and the addresses at which there is no device.

use crate::code::{PRINT_INITRAMFS, PROBE_NOTHING, TICK};
use crate::harness::{Guest, QUIET_PERIOD};

fn console_after(bytes: &[u8]) -> String {
    Guest::run_with(&PRINT_INITRAMFS, |config| config.initramfs(bytes.into())).wait_for_halt()
}

#[test]
fn text_is_kept_and_control_characters_are_not() {
    assert_eq!(console_after("naïve\r\n\x1b[2J\x07\u{9b}end".as_bytes()), "naïve\n[2Jend");
    assert_eq!(console_after(b"a\xffb"), "a\u{fffd}b");
}

#[test]
fn only_the_last_64_kib_are_kept() {
    let kept = format!("<{}>", "x".repeat((64 << 10) - 2));
    assert!(console_after(format!("dropped{kept}").as_bytes()) == kept);
}

#[test]
fn a_clone_has_no_console_unless_it_is_asked_for() {
    let mut original = Guest::run(&TICK);
    original.wait_for_console(|text| !text.is_empty());
    let saved = original.save();
    let silent = Guest::run_clone(&saved.open([]).unwrap());
    Guest::run_clone(&saved.template()).wait_for_console(|text| text.len() > 2);
    assert_eq!(silent.vm.wait(QUIET_PERIOD), None);
    assert_eq!(silent.vm.console(), "");
}

#[test]
fn where_there_is_no_device_a_guest_reads_all_ones() {
    assert_eq!(Guest::run(&PROBE_NOTHING).wait_for_halt(), "ffffffff\nffffffff\n");
}
