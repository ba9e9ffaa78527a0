//! What the targets do with their input. Those for the devices are in `oncevm-test-driver`.

mod display;
mod frames;
mod gateway;
#[cfg(fuzzing)]
mod machine;
mod snapshot;

use oncevm_test_driver::model::{self, Choices};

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
