//! What the targets do with their input. Those for the devices come from the devices' own tests.

#[path = "../../devices/tests/guest/disk.rs"]
mod disk;
#[path = "../../devices/tests/guest/driver.rs"]
mod driver;
#[path = "../../devices/tests/guest/hosts.rs"]
mod hosts;
#[path = "../../devices/tests/guest/model/mod.rs"]
mod model;
#[expect(dead_code, reason = "some of it serves only the tests")]
#[path = "../../devices/tests/guest/socket.rs"]
mod socket;

mod display;
mod frames;
mod gateway;
#[cfg(fuzzing)]
mod machine;
mod snapshot;

use model::Choices;

/// Lets the first byte choose one of `checks`, and gives it the rest.
fn one_of(checks: &[fn(&mut Choices<'_>)], input: &[u8]) {
    let mut choices = Choices::new(input);
    choices.pick(checks)(&mut choices);
}

pub fn transport(input: &[u8]) {
    one_of(&[model::registers::check, model::rings::check, model::garbage::check], input);
}

pub fn block(input: &[u8]) {
    one_of(&[model::block::check], input);
}

pub fn vsock(input: &[u8]) {
    one_of(&[model::vsock::check], input);
}

pub fn frames(input: &[u8]) {
    one_of(&[&frames::CHECKS[..], &[display::check]].concat(), input);
}

pub fn gateway(input: &[u8]) {
    one_of(&[gateway::check], input);
}

pub fn snapshot_state(input: &[u8]) {
    let checks = [
        model::saved::check,
        snapshot::check_state_file,
        snapshot::check_stream,
        #[cfg(fuzzing)]
        machine::check,
    ];
    one_of(&checks, input);
}
