//! The transport's registers.

use oncevm_devices::{Block, Fault, MMIO_WINDOW};
use oncevm_test_driver::driver::*;
use oncevm_test_driver::hosts::PatternDisk;

use crate::block::{read, started};

const RINGS: [u64; 3] = [0x1000, 0x2000, 0x3000];

fn fresh() -> Driver<Block<PatternDisk>> {
    Driver::new(Block::new(PatternDisk::default()))
}

#[test]
fn identifies_itself_and_offers_only_what_it_implements() {
    let mut driver = fresh();
    assert_eq!([0, 4, 8].map(|register| driver.get(register)), [0x7472_6976, 2, 2]);
    let features = [0, 1, 2].map(|half| {
        driver.set(DEVICE_FEATURES_SELECT, half).unwrap();
        driver.get(DEVICE_FEATURES)
    });
    assert_eq!(features, [1 << 1 | 1 << 2 | 1 << 5, 1, 0]);
    assert_eq!(driver.get(0xb0), u32::MAX, "there is no shared memory region");
}

#[test]
fn legacy_drivers_and_unoffered_features_are_refused() {
    for features in [0, VERSION_1 | 1 << 28, VERSION_1 | 1 << 29, VERSION_1 | 1 << 34] {
        let mut driver = fresh();
        assert_eq!(driver.negotiate(features), 3);
        driver.set(STATUS, RUNNING).unwrap();
        assert_eq!(driver.get(STATUS), 3);
    }
}

#[test]
fn features_are_fixed_once_accepted() {
    let mut driver = started();
    let before = driver.mmio.save();
    driver.set(DRIVER_FEATURES, 1 << 28).unwrap();
    assert_eq!(driver.mmio.save(), before);
}

#[test]
fn status_keeps_its_order() {
    for status in [2, 4, 7, 0x10, 0x41, u32::MAX] {
        assert_eq!(fresh().set(STATUS, status), Err(Fault::StatusOrder));
    }
    assert_eq!(started().set(STATUS, NEGOTIATED), Err(Fault::StatusOrder));
}

#[test]
fn a_wrong_width_or_offset_reads_zero_and_writes_nothing() {
    let mut driver = started();
    let before = driver.mmio.save();
    let wrong_widths = [0, 1, 2, 3, 8].map(|width| (STATUS, width));
    let wrong_offsets = [STATUS + 1, (1 << 32) + STATUS, MMIO_WINDOW - 4, u64::MAX];
    for (offset, width) in wrong_widths.into_iter().chain(wrong_offsets.map(|offset| (offset, 4))) {
        let mut data = vec![0xaa; width];
        driver.mmio.read(offset, &mut data);
        assert_eq!(data, vec![0; width]);
        assert_eq!(driver.mmio.write(&driver.memory, offset, &data), Ok(false));
    }
    driver.set(CONFIG, 1).unwrap();
    assert_eq!(driver.mmio.save(), before);
}

#[test]
fn a_queue_size_must_be_a_power_of_two_within_the_maximum() {
    for size in [0, 3, 512, 0x1_0010] {
        assert_eq!(fresh().enable_queue(size, RINGS), Err(Fault::QueueSize));
    }
    assert_eq!(fresh().enable_queue(16, RINGS), Ok(false));
}

#[test]
fn a_ring_must_be_aligned_and_in_memory() {
    for ring in 0..3 {
        for address in [0x5001, MEMORY_END - 16, 1 << 32 | 0x5000, u64::MAX - 15] {
            let mut addresses = RINGS;
            addresses[ring] = address;
            assert_eq!(fresh().enable_queue(16, addresses), Err(Fault::RingAddress));
        }
    }
    assert_eq!(fresh().enable_queue(16, [0x1000, 0, 0x3000]), Err(Fault::RingAddress));
}

#[test]
fn a_ready_queue_cannot_change() {
    for register in [QUEUE_SIZE, 0x80, 0x84, 0x90, 0x94, 0xa0, 0xa4] {
        let mut driver = fresh();
        driver.enable_queue(16, RINGS).unwrap();
        assert_eq!(driver.set(register, 16), Err(Fault::QueueChanged));
    }
}

#[test]
fn the_ready_bit_changes_nothing_else() {
    let mut driver = fresh();
    driver.enable_queue(16, RINGS).unwrap();
    let before = driver.mmio.save();
    for ready in [1, 0, 0, 1] {
        assert_eq!(driver.set(QUEUE_READY, ready), Ok(false));
        assert_eq!(driver.get(QUEUE_READY), ready);
    }
    assert_eq!(driver.mmio.save(), before);
}

#[test]
fn a_running_device_can_lose_a_queue_but_not_gain_one() {
    let mut driver = started();
    driver.set(QUEUE_SELECT, 0).unwrap();
    assert_eq!(driver.get(QUEUE_READY), 1);
    driver.set(QUEUE_READY, 0).unwrap();
    assert_eq!(driver.get(QUEUE_READY), 0);
    driver.offer(0, &[(HEAP, 1, WRITE)]);
    assert_eq!(driver.kick(0), Ok(false));
    assert_eq!(driver.enable_queue(16, RINGS), Err(Fault::QueueChanged));
}

#[test]
fn a_queue_that_does_not_exist_is_inert() {
    let mut driver = started();
    driver.set(QUEUE_SELECT, u32::MAX).unwrap();
    assert_eq!(driver.enable_queue(16, RINGS), Ok(false));
    assert_eq!((driver.get(QUEUE_SIZE_MAX), driver.get(QUEUE_READY)), (0, 0));
    assert_eq!(driver.kick(77), Ok(false));
}

#[test]
fn only_a_running_device_touches_its_rings() {
    let mut early = fresh();
    early.negotiate(VERSION_1);
    early.enable_queue(16, RINGS).unwrap();
    early.poke(RINGS[1] + 2, 1u16);
    assert_eq!(early.kick(0), Ok(false));

    let mut failed = started();
    failed.set(STATUS, RUNNING | 0x80).unwrap();
    failed.offer(0, &[(HEAP, 1, WRITE)]);
    assert_eq!(failed.kick(0), Ok(false));
}

#[test]
fn an_interrupt_is_pending_until_acknowledged() {
    let mut driver = started();
    assert_eq!(driver.get(INTERRUPT_STATUS), 0);
    read(&mut driver, 0, 512);
    driver.poll().unwrap();
    driver.set(INTERRUPT_ACK, 2).unwrap();
    assert_eq!(driver.get(INTERRUPT_STATUS), 1);
    driver.set(INTERRUPT_ACK, 1).unwrap();
    assert_eq!(driver.get(INTERRUPT_STATUS), 0);
}

#[test]
fn a_reset_forgets_everything_and_allows_a_new_start() {
    let mut driver = started();
    read(&mut driver, 0, 512);
    driver.set(STATUS, 0).unwrap();
    assert_eq!(driver.mmio.save(), fresh().mmio.save());
    driver.start();
    assert_eq!(read(&mut driver, 0, 512).0, 0);
}
