//! In-memory host backends for the devices.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::rc::Rc;
use std::sync::LazyLock;

use oncevm_devices::{Disk, Stream};

/// Bytes `start..start + len` of an endless sequence, in which misplaced data is detectable.
pub fn pattern(start: usize, len: usize) -> Vec<u8> {
    // A prime, so that no power of two is a whole number of periods.
    const PERIOD: usize = 65_521;
    static CYCLE: LazyLock<Vec<u8>> =
        LazyLock::new(|| (0..PERIOD).map(|at| (at ^ (at >> 8)) as u8).collect());
    let mut bytes = Vec::with_capacity(len);
    while bytes.len() < len {
        let rest = &CYCLE[(start % PERIOD + bytes.len()) % PERIOD..];
        bytes.extend_from_slice(&rest[..rest.len().min(len - bytes.len())]);
    }
    bytes
}

pub const DISK_SECTORS: u64 = 4096;

/// A disk full of `pattern`, which calls a hook before each read.
pub struct PatternDisk {
    pub size: u64,
    pub before_read: Box<dyn FnMut() -> io::Result<()>>,
}

impl Default for PatternDisk {
    fn default() -> Self {
        Self { size: DISK_SECTORS * 512, before_read: Box::new(|| Ok(())) }
    }
}

impl Disk for PatternDisk {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&mut self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        assert!(offset + into.len() as u64 <= self.size, "read past the end of the disk");
        assert!(into.len() <= 64 << 10, "the guest sized a host buffer");
        (self.before_read)()?;
        into.copy_from_slice(&pattern(offset as usize, into.len()));
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct PipeState {
    pub to_guest: VecDeque<u8>,
    pub from_guest: Vec<u8>,
    /// How many more bytes `send` will take.
    pub room: usize,
    pub at_end: bool,
    /// What the next call fails with. For `WriteZero`, `send` returns 0.
    pub error: Option<ErrorKind>,
    pub closed: bool,
    /// Set by `WouldBlock`: an edge-triggered watch promises an event only then.
    pub send_armed: bool,
    pub receive_armed: bool,
}

#[derive(Clone, Default)]
pub struct Pipe(pub Rc<RefCell<PipeState>>);

impl Stream for Pipe {
    fn send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut pipe = self.0.borrow_mut();
        assert!(!pipe.closed);
        if pipe.error.take_if(|kind| *kind == ErrorKind::WriteZero).is_some() {
            return Ok(0);
        }
        pipe.error.take().map_or(Ok(()), Err)?;
        if pipe.room == 0 {
            pipe.send_armed = true;
            return Err(ErrorKind::WouldBlock.into());
        }
        // Short writes happen even when there is room.
        let len = bytes.len().min(pipe.room).min(10_000);
        pipe.room -= len;
        pipe.from_guest.extend(&bytes[..len]);
        Ok(len)
    }

    fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut pipe = self.0.borrow_mut();
        assert!(!pipe.closed);
        assert!((1..=64 << 10).contains(&into.len()), "the guest sized a host buffer");
        pipe.error.take().map_or(Ok(()), Err)?;
        if pipe.to_guest.is_empty() && !pipe.at_end {
            pipe.receive_armed = true;
            return Err(ErrorKind::WouldBlock.into());
        }
        pipe.to_guest.make_contiguous();
        pipe.to_guest.read(into)
    }

    fn close(&mut self) {
        assert!(!std::mem::replace(&mut self.0.borrow_mut().closed, true));
    }
}
