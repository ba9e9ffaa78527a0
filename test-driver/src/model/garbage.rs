//! A guest that writes arbitrary data, and may point its buffers at its own rings.

use oncevm_devices::{Block, Device, Vsock};

use super::Choices;
use crate::disk::{READ, header};
use crate::driver::*;
use crate::hosts::{PatternDisk, Pipe, pattern};
use crate::socket::{DATA, HEADER, Packet, REQUEST};

pub fn check(choices: &mut Choices<'_>) {
    if choices.one_in(2) {
        let room = choices.pick(&[0, 5, 1 << 30]);
        drive(&mut Driver::started(vsock(room)), || vsock(room), choices);
    } else {
        drive(&mut Driver::started(block()), block, choices);
    }
}

pub fn block() -> Block<PatternDisk> {
    Block::new(PatternDisk { size: 8192, ..PatternDisk::default() })
}

pub fn vsock(room: usize) -> Vsock<Pipe> {
    let pipe = Pipe::default();
    pipe.0.borrow_mut().room = room;
    pipe.0.borrow_mut().to_guest.extend(pattern(0, 1000));
    Vsock::new(pipe)
}

/// Whatever happens, the device can be restored, and uses no buffer unless it is running.
pub fn drive<D: Device>(driver: &mut Driver<D>, device: impl Fn() -> D, choices: &mut Choices<'_>) {
    while choices.remain() {
        let queue = choices.below(driver.rings.len());
        let Ring { descriptors, available, used, .. } = driver.rings[queue];
        let in_rings = choices.pick(&[descriptors, available, used]) + choices.below(64) as u64;
        let value = |choices: &mut Choices<'_>| choices.near(&[0, 1, 3, 5, 11, 15, 64]) as u32;
        match choices.below(12) {
            0 => drop(driver.set(4 * choices.below(0x44) as u64, value(choices))),
            1 => driver.migrate(device()),
            2 => driver.poke(in_rings, value(choices)),
            _ => {
                let mut bytes = if D::ID == 2 { header(READ, 0) } else { packet(choices) };
                if choices.one_in(4) {
                    let at = choices.below(bytes.len());
                    bytes[at] = value(choices) as u8;
                }
                let out = driver.allocate(&bytes, 0);
                let len = choices.pick(&[513, 0, 1, HEADER as u32 + 1]);
                let reply = (choices.mostly(2 * HEAP, &[in_rings]), len, WRITE);
                driver.offer(queue, choices.pick(&[&[out][..], &[reply], &[out, reply]]));
                let before: u16 = driver.peek(used + 2);
                let outcome = driver.kick(queue);
                if driver.get(STATUS) != RUNNING {
                    assert_eq!((outcome, driver.peek(used + 2)), (Ok(false), before));
                }
                match outcome {
                    Ok(raised) => assert!(!raised || driver.get(INTERRUPT_STATUS) == 1),
                    Err(_) => driver.start(),
                }
            }
        }
    }
    driver.migrate(device());
}

fn packet(choices: &mut Choices<'_>) -> Vec<u8> {
    let op = choices.pick(&[DATA, DATA, DATA, REQUEST]);
    Packet { len: 7, payload: b"payload".to_vec(), ..Packet::new(op) }.encode()
}
