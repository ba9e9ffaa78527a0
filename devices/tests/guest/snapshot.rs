//! Save and restore.

use oncevm_devices::{Block, Device, Fault, Mmio, Vsock};
use oncevm_test_driver::driver::{Driver, INTERRUPT_STATUS, MEMORY_END, WRITE};
use oncevm_test_driver::hosts::{PatternDisk, Pipe, pattern};
use oncevm_test_driver::socket::*;
use serde_json::{Value, json};

use crate::block::{read, started};

const CREDIT: &str = "/device/phase/Open/credit";

fn restore_edited<D: Device>(
    driver: &Driver<D>,
    device: D,
    path: &str,
    value: Value,
) -> Result<Mmio<D>, Fault> {
    let mut state = serde_json::to_value(driver.mmio.save()).unwrap();
    *state.pointer_mut(path).unwrap() = value;
    Mmio::restore(device, serde_json::from_value(state).unwrap(), &driver.memory)
}

#[test]
fn a_disk_carries_on_with_its_interrupt_pending() {
    let mut driver = started();
    read(&mut driver, 0, 512);
    driver.migrate(Block::new(PatternDisk::default()));
    assert_eq!(driver.get(INTERRUPT_STATUS), 1);
    assert_eq!(read(&mut driver, 1, 512), (0, pattern(512, 512)));
}

#[test]
fn a_connection_carries_on_with_its_backlog_and_no_event() {
    let mut socket = Socket::connected();
    let event = socket.driver.allocate(&[0; 4], WRITE);
    socket.driver.offer(2, &[event]);
    socket.host().room = 2;
    socket.send(&socket.data(b"before"));
    socket.migrate();
    socket.host().room = 100;
    socket.host().to_guest.extend(b"job");
    socket.send(&socket.data(b" after"));
    assert_eq!(socket.host().from_guest, b"before after");
    assert_eq!(socket.receive_bytes(), b"job");
    assert_eq!(socket.driver.take_used(2), None);
}

#[test]
fn a_closed_connection_closes_the_new_stream() {
    let mut socket = Socket::connected();
    socket.send(&socket.packet(RESET));
    socket.migrate();
    assert!(socket.host().closed);
}

#[test]
fn credit_counters_wrap() {
    let mut socket = Socket::connected();
    let near = u32::MAX - 10;
    let credit = json!({
        "received": near, "advertised": near, "sent": near, "guest_read": near,
        "guest_buffer": WINDOW,
    });
    let device = Vsock::new(socket.pipe.clone());
    socket.driver.mmio = restore_edited(&socket.driver, device, CREDIT, credit).unwrap();
    socket.fwd_cnt = near;
    socket.host().to_guest.extend(pattern(0, WINDOW + 1));
    socket.send(&socket.data(&pattern(0, WINDOW)));
    let packets = socket.receive_all();
    assert_eq!(packets.iter().map(|packet| packet.payload.len()).sum::<usize>(), WINDOW);
    assert_eq!(packets[0].fwd_cnt, near.wrapping_add(WINDOW as u32));
}

#[test]
fn restore_checks_registers_as_a_guests_writes_are_checked() {
    let driver = started();
    for (path, value, fault) in [
        ("/registers/status", json!(4), Fault::StatusOrder),
        ("/registers/driver_features", json!(0), Fault::SavedState),
        ("/registers/rings", json!([]), Fault::SavedState),
        ("/registers/rings/0/size", json!(512), Fault::QueueSize),
        ("/registers/rings/0/used", json!(MEMORY_END - 4), Fault::RingAddress),
        ("/device", json!(1), Fault::SavedState),
    ] {
        let device = Block::new(PatternDisk::default());
        assert_eq!(restore_edited(&driver, device, path, value).err(), Some(fault), "{path}");
    }
}

#[test]
fn restore_accepts_vsock_state_at_its_bounds() {
    for mut socket in [Socket::listening(), Socket::connected()] {
        socket.host().room = 0;
        for port in 0..64 {
            socket.send(&Packet { from: (3, port), ..socket.packet(0) });
        }
        for packet in [socket.data(&pattern(0, WINDOW)), socket.packet(0)] {
            socket.send(&packet);
            socket.migrate();
        }
    }
}

#[test]
fn restore_refuses_vsock_state_beyond_its_bounds() {
    let route = json!({ "guest_port": 1, "remote_cid": 2, "remote_port": 1, "socket_type": 1 });
    let mut closed = Socket::connected();
    closed.send(&closed.packet(RESET));
    let (listening, open) = (Socket::listening(), Socket::connected());
    for (socket, path, value) in [
        (&listening, "/device/backlog", json!([1])),
        (&open, "/device/backlog", json!([1])),
        (&closed, "/device/backlog", json!(vec![0; WINDOW + 1])),
        (&listening, "/device/resets", json!(vec![&route; 65])),
        (&open, "/device/resets", json!(vec![&route; 65])),
        (&closed, "/device/resets", json!(vec![&route; 66])),
        (&open, "/device/phase/Open/route/remote_port", json!(2)),
        (&open, &format!("{CREDIT}/received"), json!(WINDOW + 1)),
    ] {
        let result = restore_edited(&socket.driver, Vsock::new(Pipe::default()), path, value);
        assert_eq!(result.err(), Some(Fault::SavedState), "{path}");
    }
}
