//! Arbitrarily edited saved state must be refused, or else be restored exactly and be safe to run.

use oncevm_devices::{Device, Mmio, Vsock};

use super::{Choices, garbage};
use crate::driver::{Driver, HEAP, WRITE};
use crate::hosts::Pipe;
use crate::socket::*;

pub fn check(choices: &mut Choices<'_>) {
    if choices.one_in(4) {
        let mut driver = Driver::started(garbage::block());
        driver.offer(0, &[(HEAP, 1, WRITE)]);
        driver.kick(0).unwrap();
        restore_and_drive(driver, garbage::block, choices);
    } else {
        let room = choices.pick(&[0, 5, 1 << 30]);
        restore_and_drive(vsock_in_any_phase(choices), || garbage::vsock(room), choices);
    }
}

pub fn vsock_in_any_phase(choices: &mut Choices<'_>) -> Driver<Vsock<Pipe>> {
    let mut socket = Socket::listening();
    socket.host().room = 0;
    let stray = Packet { to: (2, 2), ..socket.packet(REQUEST) };
    let lifecycle = [stray, socket.packet(REQUEST), socket.data(b"backlog"), socket.packet(0)];
    for packet in lifecycle[..choices.below(5)].iter() {
        socket.send(packet);
    }
    socket.driver
}

/// Changes a few places. Numbers go in as postcard's varints, so that what follows still parses.
pub fn edit(bytes: &mut Vec<u8>, choices: &mut Choices<'_>) {
    for _ in 0..choices.below(5) {
        let start = choices.below(bytes.len() + 1);
        let field = bytes[start..].iter().position(|&byte| byte < 0x80).map_or(0, |last| last + 1);
        let (old, new) = if choices.one_in(4) {
            let len = choices.below(16);
            (choices.below(bytes.len() - start + 1), choices.bytes(len).to_vec())
        } else {
            let number = choices.near(&[0, 1, 2, 8, 64, WINDOW as u64, 1 << 31, u32::MAX.into()]);
            (field, postcard::to_stdvec(&number).unwrap())
        };
        bytes.splice(start..start + old, new);
    }
}

fn restore_and_drive<D: Device>(
    mut driver: Driver<D>,
    device: impl Fn() -> D,
    choices: &mut Choices<'_>,
) {
    let mut bytes = postcard::to_stdvec(&driver.mmio.save()).unwrap();
    edit(&mut bytes, choices);
    let Ok(state) = postcard::from_bytes(&bytes) else { return };
    let canonical = postcard::to_stdvec(&state);
    let Ok(mmio) = Mmio::restore(device(), state, &driver.memory) else { return };
    assert_eq!(postcard::to_stdvec(&mmio.save()), canonical);
    driver.mmio = mmio;
    garbage::drive(&mut driver, device, choices);
}
