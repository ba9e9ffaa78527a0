//! Seeded random walks, with save and restore at any point.

use std::mem;

use oncevm_test_driver::hosts::pattern;
use oncevm_test_driver::model::{self, Choices};
use oncevm_test_driver::socket::*;

/// A linear congruential generator, of which only the high bits are used.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn size(&mut self) -> usize {
        let limit = self.pick(&[10, 2000, 65536]);
        1 + self.below(limit)
    }
}

const TRANSFER_BYTES: usize = 600_000;

/// A well-behaved guest and an edge-triggered host, each sending `TRANSFER_BYTES` to the other. The
/// device is called only when one of them would really call it, so a missed wake-up is a stall.
struct Transfer {
    socket: Socket,
    random: Random,
    guest_sent: usize,
    device_forwarded: usize,
    guest_received: Vec<u8>,
    host_sent: usize,
}

impl Transfer {
    fn guest_sends(&mut self) {
        let window = WINDOW.min(self.socket.buf_alloc as usize);
        let credit = window - (self.guest_sent - self.device_forwarded);
        let len = self.random.size().min(credit).min(TRANSFER_BYTES - self.guest_sent);
        if len > 0 {
            let packet = self.socket.data(&pattern(self.guest_sent, len));
            self.socket.send_split(&packet, &[self.random.below(HEADER + len)]);
            self.guest_sent += len;
        }
    }

    fn guest_takes_packets(&mut self) {
        while let Some(packet) = self.socket.take() {
            assert!([DATA, CREDIT_UPDATE].contains(&packet.op));
            self.device_forwarded = packet.fwd_cnt as usize;
            self.guest_received.extend(packet.payload);
            assert!(self.guest_unread() <= self.socket.buf_alloc as usize);
        }
        if self.socket.posted.is_empty() {
            for _ in 0..=self.random.below(8) {
                self.socket.post(HEADER + self.random.size(), &[self.random.below(HEADER)]);
            }
            self.socket.driver.kick(RX).unwrap();
        }
    }

    fn guest_unread(&self) -> usize {
        self.guest_received.len() - self.socket.fwd_cnt as usize
    }

    fn guest_reads(&mut self) {
        let len = self.random.size().min(self.guest_unread());
        if len > 0 {
            self.socket.fwd_cnt += len as u32;
            self.socket.send(&self.socket.packet(CREDIT_UPDATE));
        }
    }

    fn host_sends(&mut self) {
        let len = self.random.size().min(TRANSFER_BYTES - self.host_sent);
        self.socket.host().to_guest.extend(&pattern(self.host_sent, len));
        self.host_sent += len;
        if len > 0 && mem::take(&mut self.socket.host().receive_armed) {
            self.socket.driver.poll().unwrap();
        }
    }

    fn host_reads(&mut self) {
        self.socket.host().room += self.random.size();
        if mem::take(&mut self.socket.host().send_armed) {
            self.socket.driver.poll().unwrap();
        }
    }

    fn is_done(&self) -> bool {
        self.guest_received.len().min(self.socket.host().from_guest.len()) == TRANSFER_BYTES
    }
}

#[test]
fn both_directions_arrive_intact_in_any_interleaving() {
    for seed in 0..8 {
        let (mut socket, mut random) = (Socket::connected(), Random(seed));
        socket.host().room = 0;
        socket.buf_alloc = random.pick(&[5000, WINDOW as u32, 1 << 20]);
        socket.send(&socket.packet(CREDIT_UPDATE));
        let mut transfer = Transfer {
            socket,
            random,
            guest_sent: 0,
            device_forwarded: 0,
            guest_received: Vec::new(),
            host_sent: 0,
        };
        for step in 0.. {
            match transfer.random.below(40) {
                0 => transfer.socket.migrate(),
                1..12 => transfer.guest_sends(),
                12..20 => transfer.guest_takes_packets(),
                20..27 => transfer.guest_reads(),
                27..36 => transfer.host_sends(),
                _ => transfer.host_reads(),
            }
            assert!(step < 50_000, "seed {seed} stalled");
            if transfer.is_done() {
                break;
            }
        }
        let expected = pattern(0, TRANSFER_BYTES);
        assert!(transfer.guest_received == expected, "seed {seed}");
        assert!(transfer.socket.host().from_guest == expected, "seed {seed}");
    }
}

/// A failure's output ends with its model and seed.
#[test]
fn the_devices_follow_their_models_on_random_input() {
    type Check = fn(&mut Choices<'_>);
    let models: [(&str, Check, u64); _] = [
        ("registers", model::registers::check, 100),
        ("rings", model::rings::check, 60),
        ("block", model::block::check, 60),
        ("vsock", model::vsock::check, 80),
        ("garbage", model::garbage::check, 60),
        ("saved", model::saved::check, 100),
    ];
    for (name, check, seeds) in models {
        for seed in 0..seeds {
            println!("{name}, seed {seed}");
            let mut random = Random(seed);
            let bytes: Vec<u8> = (0..600).map(|_| random.below(256) as u8).collect();
            check(&mut Choices::new(&bytes));
        }
    }
}
