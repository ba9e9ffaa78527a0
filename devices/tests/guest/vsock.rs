//! The vsock connection: opening, data, credit and closing.

use std::io::ErrorKind;

use oncevm_test_driver::driver::{CONFIG, HEAP, STATUS, WRITE};
use oncevm_test_driver::hosts::pattern;
use oncevm_test_driver::socket::*;

const SILENCE: [u16; 0] = [];

#[track_caller]
fn assert_resets(mut socket: Socket, packet: &Packet) {
    let before = socket.host().from_guest.len();
    socket.send(packet);
    assert_eq!(socket.receive_ops(), [RESET]);
    assert_eq!(socket.host().from_guest.len(), before);
    assert!(socket.host().closed);
}

#[test]
fn early_host_bytes_wait_for_the_connection() {
    let mut socket = Socket::listening();
    assert_eq!([8, CONFIG, CONFIG + 4].map(|at| socket.driver.get(at)), [19, 3, 0]);
    socket.host().to_guest.extend(b"early");
    assert_eq!(socket.receive_ops(), SILENCE);
    socket.send(&socket.packet(REQUEST));
    let reply = |packet| Packet { from: (2, 1), to: (3, 1234), ..packet };
    let expected = [reply(socket.packet(RESPONSE)), reply(socket.data(b"early"))];
    assert_eq!(socket.receive_all(), expected);
}

#[test]
fn any_split_over_descriptors_carries_the_same_bytes() {
    let mut socket = Socket::connected();
    for first in 0..=HEADER + 8 {
        for second in first..=HEADER + 8 {
            let bytes = pattern(first * second, 8);
            socket.host().to_guest.extend(&bytes);
            socket.post(HEADER + 8, &[first, second]);
            socket.send_split(&socket.data(&bytes), &[first, second]);
            assert_eq!(socket.take().unwrap().payload, bytes);
            assert_eq!(socket.host().from_guest.split_off(0), bytes);
            socket.fwd_cnt += 8;
        }
    }
}

#[test]
fn other_addresses_types_and_operations_are_refused() {
    let mut socket = Socket::listening();
    let request = socket.packet(REQUEST);
    for packet in [
        Packet { to: (2, 2), ..request.clone() },
        Packet { to: (1 << 32 | 2, 1), ..request.clone() },
        Packet { socket_type: 2, ..request.clone() },
        Packet { fwd_cnt: 1, ..request.clone() },
        socket.data(b"unconnected"),
    ] {
        socket.send(&packet);
        let replies = socket.receive_all();
        let replies: Vec<_> = replies.iter().map(|it| (it.op, it.from, it.to)).collect();
        assert_eq!(replies, [(RESET, packet.to, packet.from)]);
    }
    socket.send(&request);
    assert_eq!(socket.receive_ops(), [RESPONSE]);
}

#[test]
fn a_false_source_a_short_header_and_a_stray_reset_are_dropped() {
    let mut socket = Socket::connected();
    socket.send(&Packet { from: (4, 1234), ..socket.data(b"forged") });
    socket.send_buffers(&[(HEAP, HEADER as u32 - 1, 0)]);
    socket.send(&Packet { from: (3, 99), ..socket.packet(RESET) });
    socket.send(&socket.data(b"real"));
    assert_eq!(socket.receive_ops(), SILENCE);
    assert_eq!(socket.host().from_guest, b"real");
}

#[test]
fn there_is_never_a_second_connection() {
    let mut socket = Socket::connected();
    let second = Packet { from: (3, 99), ..socket.packet(REQUEST) };
    socket.send(&second);
    socket.send(&Packet { from: (3, 99), ..socket.data(b"intruder") });
    assert_eq!(socket.receive_ops(), [RESET, RESET]);
    assert!(!socket.host().closed && socket.host().from_guest.is_empty());

    socket.send(&socket.packet(RESET));
    assert_eq!(socket.receive_ops(), SILENCE);
    assert_resets(socket, &second);
}

#[test]
fn a_device_reset_ends_the_connection_for_good() {
    let mut socket = Socket::connected();
    socket.host().room = 0;
    socket.send(&socket.data(b"stuck"));
    socket.send(&Packet { to: (2, 2), ..socket.packet(REQUEST) });
    socket.driver.set(STATUS, 0).unwrap();
    assert!(socket.host().closed);
    socket.driver.start();
    let request = socket.packet(REQUEST);
    assert_resets(socket, &request);
}

#[test]
fn a_bad_packet_on_the_connection_resets_it() {
    let data = Socket::listening().data(b"four");
    for packet in [
        Packet { len: 5, ..data.clone() },
        Packet { len: u32::MAX, ..data.clone() },
        Packet { fwd_cnt: 1, ..data.clone() },
        Packet { op: 0, ..data.clone() },
        Packet { op: REQUEST, ..data.clone() },
        Packet { op: RESPONSE, ..data.clone() },
    ] {
        assert_resets(Socket::connected(), &packet);
    }
}

#[test]
fn padding_after_the_payload_is_ignored() {
    let mut socket = Socket::connected();
    socket.send(&Packet { len: 2, ..socket.data(b"four") });
    assert_eq!(socket.host().from_guest, b"fo");
}

#[test]
fn a_packet_with_a_writable_buffer_is_reset() {
    for (mut socket, op) in [(Socket::listening(), REQUEST), (Socket::connected(), DATA)] {
        let packet = socket.driver.allocate(&socket.packet(op).encode(), 0);
        socket.send_buffers(&[packet, (HEAP, 4, WRITE)]);
        assert_eq!(socket.receive_ops(), [RESET]);
    }
}

#[test]
fn unusable_receive_buffers_come_back_empty_and_lose_no_data() {
    let mut socket = Socket::connected();
    socket.host().to_guest.extend(b"kept");
    for chain in [&[(HEAP, HEADER as u32, WRITE)][..], &[(HEAP, 1, 0), (HEAP, 4096, WRITE)]] {
        let head = socket.driver.offer(RX, chain);
        socket.driver.kick(RX).unwrap();
        assert_eq!(socket.driver.take_used(RX), Some((head, 0)));
    }
    assert_eq!(socket.receive_bytes(), b"kept");
}

#[test]
fn a_huge_buffer_with_huge_credit_gets_one_ordinary_packet() {
    let mut socket = Socket::connected();
    socket.host().to_guest.extend(pattern(0, 100_000));
    socket.post(1 << 20, &[]);
    socket.send(&Packet { buf_alloc: u32::MAX, ..socket.packet(CREDIT_UPDATE) });
    assert_eq!(socket.take().unwrap().len, 64 << 10);
}

#[test]
fn a_guest_with_a_vast_buffer_is_not_reset_for_being_far_behind() {
    let mut socket = Socket::connected();
    socket.buf_alloc = u32::MAX;
    socket.fwd_cnt = (1 << 31) + 3;
    socket.send(&socket.packet(CREDIT_UPDATE));
    socket.host().to_guest.extend(b"four");
    assert_eq!(socket.receive_bytes(), b"fo");
    socket.send(&socket.packet(CREDIT_UPDATE));
    assert_eq!(socket.receive_ops(), SILENCE);
}

#[test]
fn pending_replies_are_bounded_and_never_hold_up_data() {
    let mut socket = Socket::connected();
    for port in 0..200 {
        socket.send(&Packet { from: (3, port), ..socket.packet(REQUEST) });
        socket.send(&socket.packet(CREDIT_REQUEST));
        socket.send(&socket.data(b"x"));
    }
    assert_eq!(socket.host().from_guest.len(), 200);
    socket.send(&socket.packet(0));
    socket.migrate();
    let replies = socket.receive_all();
    assert_eq!((replies.len(), replies[64].op, replies[64].to), (65, RESET, (3, 1234)));
}

#[test]
fn credit_is_announced_on_request_or_after_half_a_window() {
    for window in [WINDOW, 8192] {
        let mut socket = Socket::connected();
        socket.buf_alloc = window as u32;
        socket.send(&socket.data(&pattern(0, window / 2 - 1)));
        assert_eq!(socket.receive_ops(), SILENCE);
        assert_eq!(socket.driver.poll(), Ok(false));
        for packet in [socket.data(b"x"), socket.packet(CREDIT_REQUEST)] {
            socket.send(&packet);
            let credit = |it: &Packet| (it.op, it.buf_alloc as usize, it.fwd_cnt as usize);
            let replies: Vec<_> = socket.receive_all().iter().map(credit).collect();
            assert_eq!(replies, [(CREDIT_UPDATE, WINDOW, window / 2)]);
        }
    }
}

#[test]
fn a_full_stream_withholds_credit_but_not_the_other_direction() {
    let mut socket = Socket::connected();
    socket.host().room = 0;
    socket.send(&socket.data(&pattern(0, WINDOW)));
    socket.host().to_guest.extend(b"reverse");
    let packets = socket.receive_all();
    assert_eq!((packets.len(), packets[0].op, packets[0].fwd_cnt), (1, DATA, 0));

    socket.host().room = WINDOW;
    assert_eq!(socket.driver.poll(), Ok(true));
    assert_eq!(socket.take().unwrap().fwd_cnt as usize, WINDOW);
    assert!(socket.host().from_guest == pattern(0, WINDOW));
}

#[test]
fn a_guest_that_exceeds_its_credit_is_reset() {
    let mut socket = Socket::connected();
    socket.send(&socket.data(&pattern(0, WINDOW)));
    let excess = socket.data(b"x");
    assert_resets(socket, &excess);
}

#[test]
fn the_guests_credit_limits_host_data_but_not_the_other_direction() {
    let mut socket = Socket::connected();
    socket.host().to_guest.extend(pattern(0, WINDOW + 5000));
    let first = socket.receive_bytes();
    assert!(first == pattern(0, WINDOW));
    socket.send(&Packet { buf_alloc: 100, ..socket.data(b"shrunk") });
    assert_eq!(socket.receive_ops(), SILENCE);
    assert_eq!(socket.host().from_guest, b"shrunk");

    socket.fwd_cnt = WINDOW as u32;
    socket.send(&socket.packet(CREDIT_UPDATE));
    assert_eq!(socket.receive_bytes(), pattern(WINDOW, 5000));
}

#[test]
fn the_end_of_the_host_stream_follows_its_data_and_is_told_once() {
    let mut socket = Socket::connected();
    socket.host().to_guest.extend(b"last");
    socket.host().at_end = true;
    let packets: Vec<_> = socket.receive_all().iter().map(|it| (it.op, it.flags)).collect();
    assert_eq!(packets, [(DATA, 0), (SHUTDOWN, 2)]);
    socket.send(&socket.data(b"still heard"));
    assert_eq!(socket.host().from_guest, b"still heard");
}

#[test]
fn a_closing_guests_last_bytes_reach_the_host() {
    let mut socket = Socket::connected();
    socket.host().room = 0;
    socket.send(&socket.data(b"last"));
    socket.send(&Packet { flags: 3, ..socket.packet(SHUTDOWN) });
    assert_eq!(socket.receive_ops(), [RESET]);
    assert!(!socket.host().closed);
    socket.host().room = 4;
    socket.driver.poll().unwrap();
    assert_eq!(socket.host().from_guest, b"last");
    assert!(socket.host().closed);
}

#[test]
fn a_half_closed_guest_keeps_the_other_direction() {
    let mut deaf = Socket::connected();
    deaf.send(&Packet { flags: 1, ..deaf.packet(SHUTDOWN) });
    deaf.host().to_guest.extend(b"unwanted");
    deaf.send(&deaf.data(b"heard"));
    assert_eq!(deaf.receive_ops(), SILENCE);
    assert_eq!(deaf.host().from_guest, b"heard");

    let mut mute = Socket::connected();
    mute.send(&Packet { flags: 2, ..mute.packet(SHUTDOWN) });
    mute.host().to_guest.extend(b"wanted");
    assert_eq!(mute.receive_bytes(), b"wanted");
    let late = mute.data(b"late");
    assert_resets(mute, &late);
}

#[test]
fn a_broken_stream_resets_the_connection() {
    for error in [ErrorKind::BrokenPipe, ErrorKind::WriteZero] {
        let sending = Socket::connected();
        sending.host().error = Some(error);
        let packet = sending.data(b"x");
        assert_resets(sending, &packet);
    }

    // With a backlog the flush meets the error; without one, the receive does.
    for backlog in [&b"stuck"[..], b""] {
        let mut socket = Socket::connected();
        socket.host().room = 0;
        socket.send(&socket.data(backlog));
        socket.host().error = Some(ErrorKind::BrokenPipe);
        assert_eq!(socket.receive_ops(), [RESET]);
        assert!(socket.host().closed);
    }
}

#[test]
fn an_interrupted_call_is_retried() {
    let mut socket = Socket::connected();
    socket.host().error = Some(ErrorKind::Interrupted);
    socket.send(&socket.data(b"again"));
    assert_eq!(socket.host().from_guest, b"again");
}
