//! The published attack surface matches what the devices do.

use oncevm_devices::surface::{DEVICES, DeviceSurface, REGISTERS, TRANSPORT_FEATURES};
use oncevm_devices::{Block, Device, Vsock};
use oncevm_test_driver::disk::{UNSUPPORTED, header};
use oncevm_test_driver::driver::*;
use oncevm_test_driver::hosts::{PatternDisk, Pipe};
use oncevm_test_driver::socket::*;

use crate::block::{self, request};

fn described<D: Device>(driver: &Driver<D>) -> &'static DeviceSurface {
    DEVICES.iter().find(|surface| surface.id == driver.get(8)).unwrap()
}

fn codes(surface: &DeviceSurface) -> Vec<u32> {
    surface.operations.iter().map(|operation| operation.value).collect()
}

#[test]
fn the_listed_registers_are_those_that_act() {
    let mut driver = Driver::new(Block::new(PatternDisk::default()));
    let reset = driver.mmio.save();
    for offset in 0..=CONFIG {
        let listed = REGISTERS.iter().find(|register| u64::from(register.offset) == offset);
        // The others are zero until a driver has done something.
        let zero = ["QueueReady", "InterruptStatus", "Status", "ConfigGeneration"];
        let reads = listed.is_some_and(|it| it.readable && !zero.contains(&it.name));
        assert_eq!(driver.get(offset) != 0, reads, "{offset:#x}");

        let idle = ["QueueNotify", "InterruptACK"];
        let writes = listed.is_some_and(|it| it.writable && !idle.contains(&it.name));
        let acted = driver.set(offset, 1).is_err() || driver.mmio.save() != reset;
        assert_eq!(acted, writes, "{offset:#x}");
        driver.set(STATUS, 0).unwrap();
    }
}

#[test]
fn the_listed_features_and_queues_are_those_offered() {
    fn check(device: impl Device) {
        let mut driver = Driver::started(device);
        let surface = described(&driver);
        let listed = surface.features.iter().chain(TRANSPORT_FEATURES).map(|it| it.value);
        let offered = (0..128).filter(|bit| {
            driver.set(DEVICE_FEATURES_SELECT, bit / 32).unwrap();
            driver.get(DEVICE_FEATURES) >> (bit % 32) & 1 == 1
        });
        assert_eq!(offered.collect::<Vec<_>>(), listed.collect::<Vec<_>>());
        let sizes: Vec<u16> = driver.rings.iter().map(|ring| ring.size).collect();
        assert_eq!(sizes, surface.queue_sizes);
    }
    check(Block::new(PatternDisk::default()));
    check(Vsock::new(Pipe::default()));
}

#[test]
fn the_listed_block_requests_are_those_supported() {
    let mut driver = block::started();
    let listed = codes(described(&driver));
    let supported = (0..32).filter(|&kind| {
        let out = driver.allocate(&header(kind, 0), 0);
        request(&mut driver, &[out], 0, &[]).0 != UNSUPPORTED
    });
    assert_eq!(supported.collect::<Vec<_>>(), listed);
}

#[test]
fn the_listed_packets_are_those_not_refused() {
    let taken = (0..16).filter(|&op| {
        let mut socket = if op == REQUEST { Socket::listening() } else { Socket::connected() };
        socket.send(&socket.packet(op));
        !socket.receive_ops().contains(&RESET)
    });
    let listed = codes(described(&Socket::listening().driver));
    assert_eq!(taken.map(u32::from).collect::<Vec<_>>(), listed);
}
