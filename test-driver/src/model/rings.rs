//! Checks arbitrary descriptors and indices against an independent walk of the ring.

use std::mem;

use oncevm_devices::Block;

use super::{Choices, garbage};
use crate::driver::*;
use crate::hosts::PatternDisk;

type BlockDriver = Driver<Block<PatternDisk>>;

pub fn check(choices: &mut Choices<'_>) {
    let mut driver = Driver::new(garbage::block());
    driver.queue_size = 1 << choices.below(9);
    driver.start();
    while choices.remain() {
        let Ring { size, available, .. } = driver.rings[0];
        let index = |choices: &mut Choices<'_>| {
            let inside = choices.below(size.min(16).into()) as u16;
            choices.mostly(inside, &[size - 1, size, u16::MAX])
        };
        match choices.below(16) {
            0..4 => {
                let chain: Vec<_> = (0..=choices.below(3)).map(|at| buffer(at, choices)).collect();
                driver.offer(0, &chain);
            }
            4..6 => {
                let (address, len, flags) = buffer(choices.below(2), choices);
                let buffer = (address, len, flags | choices.pick(&[NEXT, 0]));
                driver.set_descriptor(0, index(choices) % size, buffer, index(choices));
            }
            6 => driver.publish(0, index(choices)),
            7 => driver.poke(available, choices.near(&[0, 1]) as u16),
            8 if choices.one_in(4) => {
                driver.poke(available + 2, choices.near(&[size.into()]) as u16)
            }
            9 if choices.one_in(4) => {
                let all_memory = (HEAP, (MEMORY_END - HEAP) as u32, choices.pick(&[0, WRITE]));
                driver.offer(0, &vec![all_memory; 1 + choices.below(size.into())]);
            }
            10 => driver.migrate(garbage::block()),
            _ => kick(&mut driver),
        }
    }
}

/// It never covers the rings, so that serving one chain cannot change the next.
fn buffer(position: usize, choices: &mut Choices<'_>) -> Buffer {
    let len = choices.pick(&[16, 1, 512, 513, 0]);
    let len = choices.mostly(len, &[1 << 31, u32::MAX]);
    let last = MEMORY_END.wrapping_sub(len.into());
    let address = HEAP + 4096 * position as u64;
    let address = choices.mostly(address, &[last, last + 1, 1 << 32 | HEAP, u64::MAX]);
    let flags = if position == 0 { 0 } else { WRITE };
    (address, len, choices.mostly(flags, &[0, WRITE, INDIRECT, 0xfff8]))
}

fn kick(driver: &mut BlockDriver) {
    let Ring { size, available, used, descriptors, .. } = driver.rings[0];
    let position: u16 = driver.peek(used + 2);
    let count = driver.peek::<u16>(available + 2).wrapping_sub(position);
    let mut taken = vec![false; size.into()];
    let served: Vec<(u16, u64)> = (0..if count <= size { count } else { 0 })
        .map(|nth| driver.peek(available + 4 + 2 * u64::from(position.wrapping_add(nth) % size)))
        .map_while(|head| Some((head, writable_bytes(driver, head, &mut taken)?)))
        .collect();
    let interrupts = count > 0 && driver.peek::<u16>(available) & 1 == 0;
    let expected = (served.len() == usize::from(count)).then_some(interrupts);

    let table = [(descriptors, 16 * u32::from(size), 0)];
    let before = driver.gather(&table);
    assert_eq!(driver.kick(0).ok(), expected);
    assert!(driver.gather(&table) == before);
    for (head, writable) in served {
        let (used_head, written) = driver.take_used(0).unwrap();
        assert!(used_head == head && [0, writable].contains(&written.into()));
    }
    assert_eq!(driver.take_used(0), None);
    assert_eq!(driver.get(INTERRUPT_STATUS) == 1, expected == Some(true));
    driver.set(INTERRUPT_ACK, 1).unwrap();
    if expected.is_none() {
        driver.start();
    }
}

/// `None` if the chain breaks a rule.
fn writable_bytes(driver: &BlockDriver, head: u16, taken: &mut [bool]) -> Option<u64> {
    let (mut index, mut total, mut writable) = (head, 0, None);
    loop {
        let is_reused = mem::replace(taken.get_mut(usize::from(index))?, true);
        let entry = driver.rings[0].descriptors + 16 * u64::from(index);
        let (address, flags): (u64, u16) = (driver.peek(entry), driver.peek(entry + 12));
        let len = u64::from(driver.peek::<u32>(entry + 8));
        total += len;
        if is_reused
            || flags & INDIRECT != 0
            || (flags & WRITE == 0 && writable.is_some())
            || (len > 0 && address.saturating_add(len) > MEMORY_END)
            || total >= 1 << 32
        {
            return None;
        }
        if flags & WRITE != 0 {
            *writable.get_or_insert(0) += len;
        }
        if flags & NEXT == 0 {
            return Some(writable.unwrap_or(0));
        }
        index = driver.peek(entry + 14);
    }
}
