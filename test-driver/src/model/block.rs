//! Checks arbitrary block requests against a model of what each must return and store.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;

use oncevm_devices::{Block, Disk};

use super::{Choices, MAX_ALLOCATED};
use crate::disk::*;
use crate::driver::*;
use crate::hosts::pattern;

const SEGMENT: usize = 256 << 10;
const UNTOUCHED: u8 = 0xee;

/// Reads return `pattern`. Writes are counted, and must be the pattern shifted by one byte.
#[derive(Clone)]
struct CheckedDisk {
    size: u64,
    is_writable: bool,
    is_broken: bool,
    written: Rc<RefCell<usize>>,
}

impl CheckedDisk {
    fn access(&self, offset: u64, len: usize) -> io::Result<()> {
        assert!(offset.checked_add(len as u64).unwrap() <= self.size);
        assert!(len <= 64 << 10, "the guest sized a host buffer");
        if self.is_broken { Err(ErrorKind::Other.into()) } else { Ok(()) }
    }
}

impl Disk for CheckedDisk {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&mut self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.access(offset, into.len())?;
        into.copy_from_slice(&pattern(offset as usize, into.len()));
        Ok(())
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.access(offset, bytes.len())?;
        assert!(self.is_writable && bytes == pattern(offset as usize + 1, bytes.len()));
        *self.written.borrow_mut() += bytes.len();
        Ok(())
    }
}

/// A pending request, and its expected result.
struct Request {
    head: u16,
    out: Vec<Buffer>,
    out_bytes: Vec<u8>,
    reply: Vec<Buffer>,
    reply_bytes: Vec<u8>,
    used_len: usize,
    stored: usize,
}

pub fn check(choices: &mut Choices<'_>) {
    let mut disk = CheckedDisk {
        size: choices.near(&[1 << 20, 1 << 20, 4096, 1 << 41, u64::MAX]),
        is_writable: choices.one_in(2),
        is_broken: false,
        written: Rc::default(),
    };
    let mut driver = Driver::new(Block::new(disk.clone()));
    driver.queue_size = choices.pick(&[32, 256]);
    driver.start();
    while choices.remain() && driver.allocated() < MAX_ALLOCATED {
        let migrates = choices.one_in(4);
        if migrates {
            disk.is_broken = choices.one_in(4);
        }
        let count = 1 + choices.below(4);
        let requests: Vec<_> = (0..count).map(|_| offer(&mut driver, &disk, choices)).collect();
        if migrates {
            driver.migrate(Block::new(disk.clone()));
        }
        assert_eq!(driver.kick(0), Ok(true));
        for request in &requests {
            assert_eq!(driver.take_used(0), Some((request.head, request.used_len as u32)));
            assert!(driver.gather(&request.reply) == request.reply_bytes);
            assert!(driver.gather(&request.out) == request.out_bytes);
            driver.assert_no_overrun(&request.reply);
        }
        assert_eq!(driver.take_used(0), None);
        assert_eq!(disk.written.take(), requests.iter().map(|it| it.stored).sum::<usize>());
    }
}

fn offer(
    driver: &mut Driver<Block<CheckedDisk>>,
    disk: &CheckedDisk,
    choices: &mut Choices<'_>,
) -> Request {
    let kind = choices.near(&[READ.into(), STORE.into()]) as u32;
    let len = choices.pick(&[512, 1024, 4096, 0]);
    let len = choices.mostly(len, &[1, 511, 513, 64 << 10, 66_048, SEGMENT, SEGMENT + 512]);
    let sectors = disk.size / 512;
    let sector = choices.near(&[0, 5, sectors.wrapping_sub(len as u64 / 512), 1 << 55, u64::MAX]);
    let offset = sector.wrapping_mul(512) as usize;

    let (out_len, in_len) = if kind == STORE { (len, 0) } else { (0, len) };
    let (out_len, in_len) = choices.mostly((out_len, in_len), &[(in_len, out_len), (len, len)]);
    let mut out_bytes = [header(kind, sector), pattern(offset + 1, out_len)].concat();
    out_bytes.truncate(choices.mostly(usize::MAX, &[0, 15]));
    let mut reply_bytes = vec![UNTOUCHED; choices.mostly(in_len + 1, &[0])];
    let (out_cuts, reply_cuts) = (choices.cuts(out_bytes.len()), choices.cuts(reply_bytes.len()));
    let out = driver.scatter(&out_bytes, &out_cuts, 0);
    let reply = driver.scatter(&reply_bytes, &reply_cuts, WRITE);
    let head = driver.offer(0, &[&out[..], &reply].concat());

    let can_copy = |start: usize, len: usize, cuts: &[usize]| {
        let edges = [&[0], cuts, &[usize::MAX]].concat();
        let within = |at: usize| at.clamp(start, start + len);
        edges.windows(2).all(|edge| within(edge[1]) - within(edge[0]) <= SEGMENT)
            && len.is_multiple_of(512)
            && u128::from(sector) + len as u128 / 512 <= sectors.into()
            && (len == 0 || !disk.is_broken)
    };
    let status = match kind {
        _ if out_bytes.len() < 16 => IO_ERROR,
        READ if out_len == 0 && can_copy(0, in_len, &reply_cuts) => OK,
        STORE if in_len == 0 && disk.is_writable && can_copy(16, out_len, &out_cuts) => OK,
        READ | STORE => IO_ERROR,
        _ => UNSUPPORTED,
    };
    let (mut used_len, mut stored) = (0, 0);
    if let Some((last, data)) = reply_bytes.split_last_mut() {
        *last = status;
        if status == OK {
            data.copy_from_slice(&pattern(offset, in_len));
            stored = out_len;
        }
        if status == OK || in_len == 0 {
            used_len = in_len + 1;
        }
    }
    Request { head, out, out_bytes, reply, reply_bytes, used_len, stored }
}
