//! Checks arbitrary packets, buffers and host behaviour against a model of the connection.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem;

use super::{Choices, MAX_ALLOCATED};
use crate::driver::{STATUS, WRITE};
use crate::hosts::pattern;
use crate::socket::*;

type Address = (u64, u32);
/// The guest's address, the other one, and the socket's type.
type Route = (Address, Address, u16);

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Listening,
    Open,
    Closed,
}

#[derive(Default)]
struct Model {
    phase: Phase,
    route: Route,
    owed_resets: VecDeque<Route>,
    owes_response: bool,
    owes_credit: bool,
    guest_shutdown: u32,
    host_has_ended: bool,
    /// Bytes from the guest, and how many of them it was told have been passed on.
    accepted: usize,
    announced: usize,
    /// Bytes from the host, and how many of them the guest has had.
    host_wrote: usize,
    delivered: usize,
    /// The guest's credit, as the device last received it.
    buf_alloc: u32,
    fwd_cnt: u32,
}

pub fn check(choices: &mut Choices<'_>) {
    let (mut socket, mut model) = (Socket::listening(), Model::default());
    socket.host().room = choices.pick(&[1 << 30, 0]);
    while choices.remain() && socket.driver.allocated() < MAX_ALLOCATED {
        let mut sent = Vec::new();
        match choices.below(16) {
            0..6 => sent.extend((0..=choices.below(3)).map(|_| model.offer(&mut socket, choices))),
            6..10 if socket.posted.len() < 16 => post(&mut socket, choices),
            10..12 if model.host_wrote < MAX_ALLOCATED as usize => {
                let len = size(choices);
                socket.host().to_guest.extend(&pattern(model.host_wrote, len));
                model.host_wrote += len;
            }
            12 => socket.host().room = size(choices),
            13 => socket.migrate(),
            14 => model.inject_rare_event(&mut socket, choices),
            _ => socket.host().error = Some(ErrorKind::Interrupted),
        }
        socket.driver.kick(TX).unwrap();
        socket.host().error = None;
        assert!(sent.into_iter().all(|head| socket.driver.take_used(TX) == Some((head, 0))));
        model.take_packets(&mut socket);
        model.assert_settled(&socket);
    }
    let heard = &socket.host().from_guest;
    assert!(*heard == pattern(0, heard.len()));
}

fn size(choices: &mut Choices<'_>) -> usize {
    let limit = choices.pick(&[8, 8, 256, 256, 5000, 5000, 70_000]);
    let size = choices.below(limit);
    choices.mostly(size, &[WINDOW / 2, WINDOW])
}

fn post(socket: &mut Socket, choices: &mut Choices<'_>) {
    let len = HEADER + size(choices);
    let len = choices.mostly(len, &[0, HEADER - 1]);
    let mut buffers = socket.driver.scatter(&vec![0xee; len], &choices.cuts(len), WRITE);
    if choices.one_in(24) {
        buffers.insert(0, socket.driver.allocate(&[0], 0));
    }
    socket.driver.offer(RX, &buffers);
    socket.posted.push_back(buffers);
}

impl Model {
    /// Offers a packet that is usually valid, and returns its head.
    fn offer(&mut self, socket: &mut Socket, choices: &mut Choices<'_>) -> u16 {
        let op = match self.phase {
            Phase::Listening => REQUEST,
            _ => choices.pick(&[DATA, DATA, CREDIT_UPDATE, CREDIT_REQUEST]),
        };
        let op = choices.mostly(op, &[SHUTDOWN, SHUTDOWN, REQUEST, RESPONSE, RESET, DATA, 0, 8]);
        let credit = WINDOW - (self.accepted - self.announced);
        let len = if op == DATA { size(choices).min(credit) } else { 0 };
        let len = choices.mostly(len, &[len, credit, credit + 1]);
        if choices.one_in(8) {
            socket.buf_alloc = choices.near(&[WINDOW as u64, 0, 100, 5000, 1 << 31]) as u32;
        }
        if choices.one_in(2) {
            socket.fwd_cnt = self.delivered as u32;
        }
        let mut packet = Packet { op, ..socket.data(&pattern(self.accepted, len)) };
        packet.flags = choices.below(8) as u32;
        if choices.one_in(8) {
            corrupt_field(&mut packet, self.delivered as u64, choices);
        }

        let mut bytes = packet.encode();
        bytes.truncate(choices.mostly(usize::MAX, &[0, HEADER - 1]));
        let mut buffers = socket.driver.scatter(&bytes, &choices.cuts(bytes.len()), 0);
        let is_read_only = !choices.one_in(64);
        if !is_read_only {
            buffers.push(socket.driver.allocate(&[0], WRITE));
        }
        if bytes.len() >= HEADER && packet.from.0 == 3 {
            self.observe(&packet, is_read_only);
        }
        socket.driver.offer(TX, &buffers)
    }

    fn observe(&mut self, packet: &Packet, is_read_only: bool) {
        let route = (packet.from, packet.to, packet.socket_type);
        let is_sane =
            is_read_only && (self.delivered as u32).wrapping_sub(packet.fwd_cnt) < 1 << 31;
        let is_request = packet.op == REQUEST && packet.to == (2, 1) && packet.socket_type == 1;
        if self.phase == Phase::Listening && is_request && is_sane {
            (self.phase, self.route, self.owes_response) = (Phase::Open, route, true);
        } else if self.phase != Phase::Open || route != self.route {
            if packet.op != RESET && self.owed_resets.len() < 64 {
                self.owed_resets.push_back(route);
            }
            return;
        } else if packet.op == RESET {
            self.phase = Phase::Closed;
        } else if !(is_sane && self.accept(packet)) {
            self.reset();
        }
        (self.buf_alloc, self.fwd_cnt) = (packet.buf_alloc, packet.fwd_cnt);
    }

    /// Whether the connection survives a packet.
    fn accept(&mut self, packet: &Packet) -> bool {
        let len = packet.len as usize;
        let fits = len <= packet.payload.len() && self.accepted + len <= self.announced + WINDOW;
        match packet.op {
            DATA if fits && self.guest_shutdown & 2 == 0 => self.accepted += len,
            CREDIT_UPDATE => {}
            CREDIT_REQUEST => self.owes_credit = true,
            SHUTDOWN => self.guest_shutdown |= packet.flags & 3,
            _ => return false,
        }
        self.guest_shutdown != 3
    }

    fn reset(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Closed;
            self.owed_resets.push_back(self.route);
        }
    }

    /// Injects a rare event.
    fn inject_rare_event(&mut self, socket: &mut Socket, choices: &mut Choices<'_>) {
        let passed_on = socket.host().from_guest.len();
        match choices.below(12) {
            0 => socket.host().at_end = true,
            1 => {
                socket.host().error = Some(ErrorKind::BrokenPipe);
                socket.driver.poll().unwrap();
                if socket.host().error.take().is_none() {
                    self.accepted = passed_on;
                    self.reset();
                }
            }
            2 => {
                socket.driver.set(STATUS, 0).unwrap();
                socket.driver.start();
                socket.posted.clear();
                self.reset();
                self.owed_resets.clear();
                self.accepted = passed_on;
            }
            3 => {
                for port in 0..70 {
                    let stray = Packet { from: (3, port), ..socket.packet(0) };
                    self.observe(&stray, true);
                    socket.send(&stray);
                    self.take_packets(socket);
                }
            }
            _ => {}
        }
    }

    fn take_packets(&mut self, socket: &mut Socket) {
        while let Some((_, len)) = socket.driver.take_used(RX) {
            let buffers = socket.posted.pop_front().unwrap();
            socket.driver.assert_no_overrun(&buffers);
            let bytes = socket.driver.gather(&buffers);
            assert_eq!(len > 0, bytes.len() > HEADER && buffers[0].2 == WRITE);
            if len > 0 {
                let passed_on = socket.host().from_guest.len();
                self.take_packet(&Packet::decode(&bytes[..len as usize]), passed_on);
            }
        }
    }

    fn take_packet(&mut self, packet: &Packet, passed_on: usize) {
        let route = (packet.to, packet.from, packet.socket_type);
        assert_eq!(packet.op == DATA, packet.len > 0);
        if packet.op == RESET {
            return assert_eq!(self.owed_resets.pop_front(), Some(route));
        }
        assert_eq!((route, packet.buf_alloc as usize), (self.route, WINDOW));
        assert_eq!(packet.fwd_cnt as usize, passed_on);
        assert_eq!(packet.op == RESPONSE, mem::take(&mut self.owes_response));
        assert!(packet.op == RESPONSE || self.phase == Phase::Open);
        self.announced = passed_on;
        match packet.op {
            RESPONSE => {}
            CREDIT_UPDATE => self.owes_credit = false,
            SHUTDOWN => assert!(packet.flags == 2 && !mem::replace(&mut self.host_has_ended, true)),
            DATA => {
                assert!(packet.len <= self.deliverable().min(64 << 10));
                assert!(packet.payload == pattern(self.delivered, packet.payload.len()));
                self.delivered += packet.payload.len();
            }
            op => panic!("the device sent operation {op}"),
        }
    }

    fn deliverable(&self) -> u32 {
        if self.guest_shutdown & 1 != 0 || self.host_has_ended {
            return 0;
        }
        let unread = (self.delivered as u32).wrapping_sub(self.fwd_cnt);
        self.buf_alloc.min((1 << 31) - 1).saturating_sub(unread)
    }

    /// The device has done all that it could, so neither side waits for it in vain.
    fn assert_settled(&self, socket: &Socket) {
        let host = socket.host();
        let backlog = self.accepted.checked_sub(host.from_guest.len()).unwrap();
        assert!(backlog == 0 || (host.room == 0 && backlog <= WINDOW));
        assert_eq!(host.closed, self.phase == Phase::Closed && backlog == 0);
        assert_eq!(self.delivered + host.to_guest.len(), self.host_wrote);
        if socket.posted.is_empty() {
            return;
        }
        assert!(self.owed_resets.is_empty());
        if self.phase == Phase::Open {
            assert!(!self.owes_response && !self.owes_credit);
            assert!(self.deliverable() == 0 || (host.to_guest.is_empty() && !host.at_end));
            let window = WINDOW.min(self.buf_alloc as usize);
            assert!(host.from_guest.len() - self.announced < (window / 2).max(1));
        }
    }
}

/// Gives one field of a header any value.
fn corrupt_field(packet: &mut Packet, delivered: u64, choices: &mut Choices<'_>) {
    match choices.below(8) {
        0 => packet.from.0 = choices.near(&[2, 1 << 32 | 3]),
        1 => packet.from.1 = choices.near(&[99]) as u32,
        2 => packet.to.0 = choices.near(&[3, 1 << 32 | 2]),
        3 => packet.to.1 = choices.near(&[2]) as u32,
        4 => packet.socket_type = choices.near(&[2]) as u16,
        5 => packet.op = choices.near(&[0x100 | u64::from(packet.op)]) as u16,
        6 => packet.len = choices.near(&[0, packet.len.into(), u64::from(packet.len) + 1]) as u32,
        _ => packet.fwd_cnt = choices.near(&[0, delivered + 1, delivered + (1 << 31) + 1]) as u32,
    }
}
