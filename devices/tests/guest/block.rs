//! Block requests.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;

use oncevm_devices::{Block, Disk};
use oncevm_test_driver::disk::*;
use oncevm_test_driver::driver::*;
use oncevm_test_driver::hosts::{DISK_SECTORS, PatternDisk, pattern};

const UNTOUCHED: u8 = 0xee;

type BlockDriver<D = PatternDisk> = Driver<Block<D>>;

pub(crate) fn started() -> BlockDriver {
    Driver::started(Block::new(PatternDisk::default()))
}

/// Runs one request, and returns its status and the bytes before that.
pub(crate) fn request(
    driver: &mut BlockDriver<impl Disk>,
    out: &[Buffer],
    len: usize,
    cuts: &[usize],
) -> (u8, Vec<u8>) {
    let reply = driver.scatter(&vec![UNTOUCHED; len + 1], cuts, WRITE);
    let head = driver.offer(0, &[out, &reply].concat());
    assert_eq!(driver.kick(0), Ok(true));
    let mut data = driver.gather(&reply);
    let status = data.pop().unwrap();
    let written = if status == OK || len == 0 { len as u32 + 1 } else { 0 };
    assert_eq!(driver.take_used(0), Some((head, written)));
    (status, data)
}

pub(crate) fn read(driver: &mut BlockDriver, sector: u64, len: usize) -> (u8, Vec<u8>) {
    let out = driver.allocate(&header(READ, sector), 0);
    request(driver, &[out], len, &[len])
}

#[test]
fn the_configuration_gives_whole_sectors_and_the_limits() {
    let size = (5 << 32 | 7) * 512 + 511;
    let driver = Driver::new(Block::new(PatternDisk { size, ..Default::default() }));
    assert_eq!([0, 4, 8, 12, 16].map(|at| driver.get(CONFIG + at)), [7, 5, 256 << 10, 254, 0]);
}

#[test]
fn reads_return_the_disk() {
    let mut driver = started();
    for (sector, len) in [(0, 0), (0, 512), (3, 65536 + 512), (DISK_SECTORS - 512, 256 << 10)] {
        assert!(read(&mut driver, sector, len) == (OK, pattern(sector as usize * 512, len)));
    }
}

#[test]
fn one_request_can_fill_the_queue() {
    let mut driver = started();
    let out = driver.allocate(&header(READ, 8), 0);
    let cuts: Vec<usize> = (1..=254).map(|page| page * 4096).collect();
    assert!(request(&mut driver, &[out], 254 * 4096, &cuts) == (OK, pattern(4096, 254 * 4096)));
}

#[test]
fn any_split_over_descriptors_reads_the_same() {
    let mut driver = started();
    for cut in 0..=513 {
        let out = driver.scatter(&header(READ, 9), &[cut % 17], 0);
        assert_eq!(request(&mut driver, &out, 512, &[cut]), (OK, pattern(9 * 512, 512)));
    }
}

#[test]
fn a_read_outside_the_disk_or_of_part_of_a_sector_fails() {
    let mut driver = started();
    let end = DISK_SECTORS;
    for (sector, len) in [(end, 512), (end - 1, 1024), (u64::MAX, 512), (1 << 55, 512), (0, 511)] {
        assert_eq!(read(&mut driver, sector, len), (IO_ERROR, vec![UNTOUCHED; len]));
    }
}

#[test]
fn a_segment_over_the_advertised_size_fails() {
    assert_eq!(read(&mut started(), 0, (256 << 10) + 512).0, IO_ERROR);
}

#[test]
fn a_status_that_shares_a_descriptor_does_not_count_towards_the_segment() {
    let mut driver = started();
    let out = driver.allocate(&header(READ, 0), 0);
    assert!(request(&mut driver, &[out], 256 << 10, &[]) == (OK, pattern(0, 256 << 10)));
}

#[test]
fn writes_fail_and_other_requests_are_unsupported() {
    let mut driver = started();
    for (kind, status) in [(1, IO_ERROR), (4, UNSUPPORTED), (8, UNSUPPORTED), (!0, UNSUPPORTED)] {
        let out = [driver.allocate(&header(kind, 0), 0), driver.allocate(&[1; 512], 0)];
        assert_eq!(request(&mut driver, &out, 0, &[]).0, status);
    }
}

#[test]
fn a_read_into_a_readable_buffer_fails() {
    let mut driver = started();
    let out = [driver.allocate(&header(READ, 0), 0), driver.allocate(&[1; 512], 0)];
    assert_eq!(request(&mut driver, &out, 0, &[]).0, IO_ERROR);
    assert_eq!(driver.gather(&out[1..]), [1; 512]);
}

#[test]
fn a_short_header_fails() {
    let mut driver = started();
    let out = driver.allocate(&[0; 15], 0);
    assert_eq!(request(&mut driver, &[out], 512, &[]).0, IO_ERROR);
}

#[test]
fn a_request_with_no_room_for_a_status_is_handed_back() {
    let mut driver = started();
    let out = driver.allocate(&header(READ, 0), 0);
    let head = driver.offer(0, &[out]);
    assert_eq!(driver.kick(0), Ok(true));
    assert_eq!(driver.take_used(0), Some((head, 0)));
}

#[test]
fn a_long_request_reaches_the_disk_in_parts_of_64_kib() {
    let reads = Rc::new(RefCell::new(0));
    let counted = reads.clone();
    let before_read = Box::new(move || {
        *counted.borrow_mut() += 1;
        Ok(())
    });
    let mut driver = Driver::started(Block::new(PatternDisk { before_read, ..Default::default() }));
    assert_eq!((read(&mut driver, 0, 256 << 10).0, reads.take()), (OK, 4));
}

#[test]
fn a_disk_that_does_not_implement_writing_refuses_it() {
    assert!(PatternDisk::default().write_at(0, &[1]).is_err());
}

#[test]
fn a_host_error_fails_the_request() {
    let before_read = Box::new(|| Err(ErrorKind::Other.into()));
    let mut driver = Driver::started(Block::new(PatternDisk { before_read, ..Default::default() }));
    assert_eq!(read(&mut driver, 0, 512), (IO_ERROR, vec![UNTOUCHED; 512]));
}

#[derive(Clone)]
struct MemoryDisk(Rc<RefCell<Vec<u8>>>, bool);

impl Disk for MemoryDisk {
    fn size(&self) -> u64 {
        self.0.borrow().len() as u64
    }

    fn read_at(&mut self, _: u64, _: &mut [u8]) -> io::Result<()> {
        unreachable!()
    }

    fn is_writable(&self) -> bool {
        self.1
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.borrow_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

/// Returns the status, and what a disk of 1 MiB then holds.
fn write(is_writable: bool, sector: u64, len: usize, cut: usize, reply: usize) -> (u8, Vec<u8>) {
    let disk = MemoryDisk(Rc::new(RefCell::new(vec![0; 1 << 20])), is_writable);
    let mut driver = Driver::started(Block::new(disk.clone()));
    assert_eq!(driver.get(DEVICE_FEATURES) & (1 << 5) == 0, is_writable);
    let out = driver.scatter(&[header(STORE, sector), pattern(1, len)].concat(), &[cut], 0);
    (request(&mut driver, &out, reply, &[]).0, disk.0.take())
}

#[test]
fn a_writable_disk_takes_a_write_however_it_is_split() {
    for (sector, len, cut) in [(0, 512, 16), (3, 65536 + 512, 7), (2047, 512, 100)] {
        let mut expected = vec![0; 1 << 20];
        expected[sector * 512..][..len].copy_from_slice(&pattern(1, len));
        assert!(write(true, sector as u64, len, cut, 0) == (OK, expected));
    }
}

#[test]
fn a_write_that_breaks_a_rule_changes_nothing() {
    for (is_writable, sector, len, reply) in [
        (false, 0, 512, 0),
        (true, 2047, 1024, 0),
        (true, u64::MAX, 512, 0),
        (true, 0, 511, 0),
        (true, 0, (256 << 10) + 512, 0),
        (true, 0, 512, 512),
    ] {
        assert!(write(is_writable, sector, len, 16, reply) == (IO_ERROR, vec![0; 1 << 20]));
    }
}
