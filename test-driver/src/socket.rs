//! A mock vsock driver, on top of the mock transport driver.

use std::cell::RefMut;
use std::collections::VecDeque;

use oncevm_devices::Vsock;

use crate::driver::{Buffer, Driver, WRITE};
use crate::hosts::{Pipe, PipeState};

pub const RX: usize = 0;
pub const TX: usize = 1;
pub const HEADER: usize = 44;
pub const WINDOW: usize = 256 << 10;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packet {
    pub from: (u64, u32),
    pub to: (u64, u32),
    pub len: u32,
    pub socket_type: u16,
    pub op: u16,
    pub flags: u32,
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
    pub payload: Vec<u8>,
}

impl Packet {
    /// A packet with no payload, on the route of the guest's connection.
    pub fn new(op: u16) -> Self {
        let buf_alloc = WINDOW as u32;
        Self { from: (3, 1234), to: (2, 1), socket_type: 1, op, buf_alloc, ..Self::default() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let fields: [&[u8]; 11] = [
            &self.from.0.to_le_bytes(),
            &self.to.0.to_le_bytes(),
            &self.from.1.to_le_bytes(),
            &self.to.1.to_le_bytes(),
            &self.len.to_le_bytes(),
            &self.socket_type.to_le_bytes(),
            &self.op.to_le_bytes(),
            &self.flags.to_le_bytes(),
            &self.buf_alloc.to_le_bytes(),
            &self.fwd_cnt.to_le_bytes(),
            &self.payload,
        ];
        fields.concat()
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let field = |at: usize, len: usize| {
            bytes[at..at + len].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        assert_eq!(field(24, 4) as usize, bytes.len() - HEADER);
        Self {
            from: (field(0, 8), field(16, 4) as u32),
            to: (field(8, 8), field(20, 4) as u32),
            len: field(24, 4) as u32,
            socket_type: field(28, 2) as u16,
            op: field(30, 2) as u16,
            flags: field(32, 4) as u32,
            buf_alloc: field(36, 4) as u32,
            fwd_cnt: field(40, 4) as u32,
            payload: bytes[HEADER..].to_vec(),
        }
    }
}

pub struct Socket {
    pub driver: Driver<Vsock<Pipe>>,
    pub pipe: Pipe,
    /// The credit that the guest's packets carry.
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
    pub posted: VecDeque<Vec<Buffer>>,
}

impl Socket {
    /// A started device with no receive buffers, whose stream has endless room.
    pub fn listening() -> Self {
        let pipe = Pipe::default();
        pipe.0.borrow_mut().room = usize::MAX / 2;
        let driver = Driver::started(Vsock::new(pipe.clone()));
        Self { driver, pipe, buf_alloc: WINDOW as u32, fwd_cnt: 0, posted: VecDeque::new() }
    }

    /// An open connection, with no receive buffers left.
    pub fn connected() -> Self {
        let mut socket = Self::listening();
        socket.post(HEADER + 1, &[]);
        socket.send(&socket.packet(REQUEST));
        assert_eq!(socket.take().unwrap().op, RESPONSE);
        socket
    }

    pub fn host(&self) -> RefMut<'_, PipeState> {
        self.pipe.0.borrow_mut()
    }

    /// Saves and restores onto a new stream, which takes over what the old one held.
    pub fn migrate(&mut self) {
        let state = PipeState { closed: false, ..self.host().clone() };
        self.pipe = Pipe::default();
        *self.host() = state;
        self.driver.migrate(Vsock::new(self.pipe.clone()));
    }

    pub fn packet(&self, op: u16) -> Packet {
        Packet { buf_alloc: self.buf_alloc, fwd_cnt: self.fwd_cnt, ..Packet::new(op) }
    }

    pub fn data(&self, bytes: &[u8]) -> Packet {
        Packet { len: bytes.len() as u32, payload: bytes.to_vec(), ..self.packet(DATA) }
    }

    pub fn send(&mut self, packet: &Packet) {
        self.send_split(packet, &[]);
    }

    pub fn send_split(&mut self, packet: &Packet, cuts: &[usize]) {
        let buffers = self.driver.scatter(&packet.encode(), cuts, 0);
        self.send_buffers(&buffers);
    }

    pub fn send_buffers(&mut self, buffers: &[Buffer]) {
        let head = self.driver.offer(TX, buffers);
        self.driver.kick(TX).unwrap();
        assert_eq!(self.driver.take_used(TX), Some((head, 0)));
    }

    /// Posts one receive buffer, without a kick.
    pub fn post(&mut self, len: usize, cuts: &[usize]) {
        let buffers = self.driver.scatter(&vec![0xee; len], cuts, WRITE);
        self.driver.offer(RX, &buffers);
        self.posted.push_back(buffers);
    }

    pub fn take(&mut self) -> Option<Packet> {
        let (_, len) = self.driver.take_used(RX)?;
        let bytes = self.driver.gather(&self.posted.pop_front().unwrap());
        Some(Packet::decode(&bytes[..len as usize]))
    }

    /// Supplies buffers until the device has no more packets.
    pub fn receive_all(&mut self) -> Vec<Packet> {
        let mut packets = Vec::new();
        loop {
            if self.posted.is_empty() {
                self.post(4096, &[]);
            }
            self.driver.kick(RX).unwrap();
            let Some(packet) = self.take() else { return packets };
            packets.push(packet);
        }
    }

    pub fn receive_ops(&mut self) -> Vec<u16> {
        self.receive_all().iter().map(|packet| packet.op).collect()
    }

    pub fn receive_bytes(&mut self) -> Vec<u8> {
        self.receive_all().into_iter().flat_map(|packet| packet.payload).collect()
    }
}
