//! Rings and descriptor chains, which every device shares.

use std::cell::OnceCell;
use std::rc::Rc;

use oncevm_devices::{Block, Fault, Mmio};
use oncevm_test_driver::disk::{READ, header};
use oncevm_test_driver::driver::*;
use oncevm_test_driver::hosts::{PatternDisk, pattern};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::block::started;

fn kick_with(buffers: &[Buffer]) -> Result<bool, Fault> {
    let mut driver = started();
    driver.offer(0, buffers);
    driver.kick(0)
}

/// A device with a 128 KiB read pending. It calls `interfere` in mid-request, as another vCPU
/// could.
fn racing(interfere: impl Fn(&GuestMemoryMmap, Ring) + 'static) -> Driver<Block<PatternDisk>> {
    let guest = Rc::new(OnceCell::new());
    let seen_by_disk = guest.clone();
    let before_read = Box::new(move || {
        let (memory, ring) = seen_by_disk.get().unwrap();
        interfere(memory, *ring);
        Ok(())
    });
    let mut driver = Driver::started(Block::new(PatternDisk { before_read, ..Default::default() }));
    guest.get_or_init(|| (driver.memory.clone(), driver.rings[0]));
    let request = driver.allocate(&header(READ, 0), 0);
    driver.offer(0, &[request, (2 * HEAP, 128 << 10, WRITE), (3 * HEAP, 1, WRITE)]);
    driver
}

#[test]
fn a_buffer_must_lie_wholly_in_memory() {
    for flags in [0, WRITE] {
        for (address, len) in [(MEMORY_END - 1, 2), (u64::MAX, 2), (HEAP, u32::MAX)] {
            let chain = [(address, len, flags), (HEAP, 0, WRITE)];
            assert_eq!(kick_with(&chain), Err(Fault::BufferAddress));
        }
        assert_eq!(kick_with(&[(MEMORY_END - 1, 1, flags)]), Ok(true));
    }
}

#[test]
fn a_chain_of_four_gibibytes_is_a_fault() {
    assert_eq!(kick_with(&[(0, MEMORY_END as u32, WRITE); 128]), Err(Fault::ChainLength));
}

#[test]
fn indirect_descriptors_are_a_fault() {
    assert_eq!(kick_with(&[(HEAP, 16, INDIRECT)]), Err(Fault::IndirectDescriptor));
}

#[test]
fn readable_descriptors_come_first() {
    assert_eq!(kick_with(&[(HEAP, 0, WRITE), (HEAP, 16, 0)]), Err(Fault::DescriptorOrder));
}

#[test]
fn an_available_index_too_far_ahead_or_behind_is_a_fault() {
    for index in [257, u16::MAX] {
        let mut driver = started();
        driver.poke(driver.rings[0].available + 2, index);
        assert_eq!(driver.kick(0), Err(Fault::AvailableIndex));
    }
}

#[test]
fn a_head_or_link_outside_the_table_is_a_fault() {
    for head in [256, 0] {
        let mut driver = started();
        driver.set_descriptor(0, 0, (HEAP, 16, NEXT), 256);
        driver.publish(0, head);
        assert_eq!(driver.kick(0), Err(Fault::DescriptorIndex));
    }
}

#[test]
fn a_looping_chain_is_a_fault() {
    let mut driver = started();
    driver.set_descriptor(0, 0, (HEAP, 0, NEXT), 1);
    driver.set_descriptor(0, 1, (HEAP, 0, NEXT), 0);
    driver.publish(0, 0);
    assert_eq!(driver.kick(0), Err(Fault::DescriptorReused));
}

#[test]
fn duplicate_heads_and_shared_tails_are_a_fault() {
    for second_head in [0, 1] {
        let mut driver = started();
        driver.offer(0, &[(HEAP, 16, 0), (HEAP, 1, WRITE)]);
        driver.publish(0, second_head);
        assert_eq!(driver.kick(0), Err(Fault::DescriptorReused));
    }
}

#[test]
fn an_empty_queue_raises_no_interrupt() {
    assert_eq!(started().kick(0), Ok(false));
}

#[test]
fn full_queues_are_served_in_order_past_the_index_wrap() {
    let mut driver = started();
    let mut state = serde_json::to_value(driver.mmio.save()).unwrap();
    let start = u16::MAX - 300;
    state["registers"]["rings"][0]["position"] = start.into();
    let (device, state) =
        (Block::new(PatternDisk::default()), serde_json::from_value(state).unwrap());
    driver.mmio = Mmio::restore(device, state, &driver.memory).unwrap();
    (driver.rings[0].next_available, driver.rings[0].next_used) = (start, start);
    for _ in 0..3 {
        let heads: Vec<u16> = (0..256).map(|_| driver.offer(0, &[(HEAP, 0, 0)])).collect();
        assert_eq!(driver.kick(0), Ok(true));
        assert!(heads.into_iter().all(|head| driver.take_used(0) == Some((head, 0))));
    }
}

#[test]
fn the_driver_can_suppress_interrupts() {
    let mut driver = started();
    driver.poke(driver.rings[0].available, 1u16);
    driver.offer(0, &[(HEAP, 1, WRITE)]);
    assert_eq!(driver.kick(0), Ok(false));
    assert_eq!(driver.get(INTERRUPT_STATUS), 0);
    assert!(driver.take_used(0).is_some());
}

#[test]
fn a_ring_refilled_during_a_kick_waits_for_the_next() {
    let mut driver = racing(|memory, ring| {
        let index = GuestAddress(ring.available + 2);
        memory.write_obj(memory.read_obj::<u16>(index).unwrap() + 1, index).unwrap();
    });
    assert_eq!(driver.kick(0), Ok(true));
    assert!(driver.take_used(0).is_some());
    assert_eq!(driver.take_used(0), None);
}

#[test]
fn a_header_and_descriptors_changed_in_mid_request_are_not_read_again() {
    let mut driver = racing(|memory, ring| {
        memory.write_slice(&[0xff; 16], GuestAddress(HEAP)).unwrap();
        memory.write_slice(&[0xff; 48], GuestAddress(ring.descriptors)).unwrap();
    });
    assert_eq!(driver.kick(0), Ok(true));
    assert_eq!(driver.take_used(0), Some((0, (128 << 10) + 1)));
    assert!(driver.gather(&[(2 * HEAP, 128 << 10, 0)]) == pattern(0, 128 << 10));
}
