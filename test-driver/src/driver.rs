//! A mock virtio-mmio driver. Its numbers come from the specification, not from the crate.

use oncevm_devices::{Device, Fault, Mmio};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};

pub const DEVICE_FEATURES: u64 = 0x10;
pub const DEVICE_FEATURES_SELECT: u64 = 0x14;
pub const DRIVER_FEATURES: u64 = 0x20;
pub const DRIVER_FEATURES_SELECT: u64 = 0x24;
pub const QUEUE_SELECT: u64 = 0x30;
pub const QUEUE_SIZE_MAX: u64 = 0x34;
pub const QUEUE_SIZE: u64 = 0x38;
pub const QUEUE_READY: u64 = 0x44;
pub const QUEUE_NOTIFY: u64 = 0x50;
pub const INTERRUPT_STATUS: u64 = 0x60;
pub const INTERRUPT_ACK: u64 = 0x64;
pub const STATUS: u64 = 0x70;
pub const QUEUE_DESCRIPTORS: u64 = 0x80;
pub const QUEUE_AVAILABLE: u64 = 0x90;
pub const QUEUE_USED: u64 = 0xa0;
pub const CONFIG: u64 = 0x100;

pub const VERSION_1: u64 = 1 << 32;
pub const NEGOTIATED: u32 = 0xb;
pub const RUNNING: u32 = 0xf;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub const MEMORY_END: u64 = 32 << 20;
/// Where `allocate` starts. Rings lie below.
pub const HEAP: u64 = 1 << 20;
const GAP: [u8; 7] = *b"\xfeguard\xfe";

/// An address, a length and flags.
pub type Buffer = (u64, u32, u16);

#[derive(Clone, Copy, Default)]
pub struct Ring {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    next_descriptor: u16,
    pub next_available: u16,
    pub next_used: u16,
}

pub struct Driver<D: Device> {
    pub mmio: Mmio<D>,
    pub memory: GuestMemoryMmap,
    pub rings: Vec<Ring>,
    /// The size that `start` gives each queue, up to the device's maximum.
    pub queue_size: u16,
    heap: u64,
}

impl<D: Device> Driver<D> {
    pub fn new(device: D) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_END as usize)]);
        let (mmio, memory) = (Mmio::new(device), memory.unwrap());
        Self { mmio, memory, rings: Vec::new(), queue_size: u16::MAX, heap: HEAP }
    }

    pub fn started(device: D) -> Self {
        let mut driver = Self::new(device);
        driver.start();
        driver
    }

    pub fn start(&mut self) {
        assert_eq!(self.negotiate(VERSION_1), NEGOTIATED);
        self.rings.clear();
        for index in 0.. {
            self.set(QUEUE_SELECT, index).unwrap();
            let size = self.queue_size.min(self.get(QUEUE_SIZE_MAX) as u16);
            if size == 0 {
                break;
            }
            let descriptors = 0x10000 * (u64::from(index) + 1);
            let (available, used) = (descriptors + 0x4000, descriptors + 0x8000);
            let ring = Ring { size, descriptors, available, used, ..Ring::default() };
            self.poke(available, 0u32);
            self.poke(used, 0u32);
            self.enable_queue(size.into(), [descriptors, available, used]).unwrap();
            self.rings.push(ring);
        }
        self.set(STATUS, RUNNING).unwrap();
    }

    /// Resets the device, asks for `features`, and returns the status that it granted.
    pub fn negotiate(&mut self, features: u64) -> u32 {
        for status in [0, 1, 3] {
            self.set(STATUS, status).unwrap();
        }
        for half in [1, 0] {
            self.set(DRIVER_FEATURES_SELECT, half).unwrap();
            self.set(DRIVER_FEATURES, (features >> (32 * half)) as u32).unwrap();
        }
        self.set(STATUS, NEGOTIATED).unwrap();
        self.get(STATUS)
    }

    pub fn enable_queue(&mut self, size: u32, addresses: [u64; 3]) -> Result<bool, Fault> {
        self.set(QUEUE_SIZE, size)?;
        let registers = [QUEUE_DESCRIPTORS, QUEUE_AVAILABLE, QUEUE_USED];
        for (register, address) in registers.into_iter().zip(addresses) {
            self.set(register, address as u32)?;
            self.set(register + 4, (address >> 32) as u32)?;
        }
        self.set(QUEUE_READY, 1)
    }

    pub fn get(&self, register: u64) -> u32 {
        let mut word = [0xaa; 4];
        self.mmio.read(register, &mut word);
        u32::from_le_bytes(word)
    }

    pub fn set(&mut self, register: u64, value: u32) -> Result<bool, Fault> {
        self.mmio.write(&self.memory, register, &value.to_le_bytes())
    }

    pub fn kick(&mut self, queue: usize) -> Result<bool, Fault> {
        self.set(QUEUE_NOTIFY, queue as u32)
    }

    pub fn poll(&mut self) -> Result<bool, Fault> {
        self.mmio.poll(&self.memory)
    }

    /// Moves the state onto `device`: through a snapshot's encoding, unless that would be slow.
    pub fn migrate(&mut self, device: D) {
        let (saved, mut room) = (self.mmio.save(), [0; 1024]);
        let bytes = postcard::to_slice(&saved, &mut room).ok();
        let state = bytes.as_deref().map_or(saved, |bytes| postcard::from_bytes(bytes).unwrap());
        self.mmio = Mmio::restore(device, state, &self.memory).unwrap();
        assert_eq!(postcard::to_slice(&self.mmio.save(), &mut [0; 1024]).ok(), bytes);
    }

    pub fn poke(&self, address: u64, value: impl ByteValued) {
        self.memory.write_obj(value, GuestAddress(address)).unwrap();
    }

    pub fn peek<T: ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    /// Places `bytes` with a gap behind them, so that neighbours are never contiguous.
    pub fn allocate(&mut self, bytes: &[u8], flags: u16) -> Buffer {
        let len = bytes.len() as u64;
        let with_gap = len + GAP.len() as u64;
        if self.heap + with_gap > MEMORY_END {
            self.heap = HEAP;
        }
        let address = self.heap;
        self.heap += with_gap;
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
        self.poke(address + len, GAP);
        (address, len as u32, flags)
    }

    pub fn allocated(&self) -> u64 {
        self.heap - HEAP
    }

    pub fn assert_no_overrun(&self, buffers: &[Buffer]) {
        for &(address, len, _) in buffers {
            assert_eq!(self.peek::<[u8; 7]>(address + u64::from(len)), GAP);
        }
    }

    /// Like `allocate`, but splits the bytes into separate buffers at `cuts`.
    pub fn scatter(&mut self, bytes: &[u8], cuts: &[usize], flags: u16) -> Vec<Buffer> {
        let edges = [&[0], cuts, &[bytes.len()]].concat();
        edges.windows(2).map(|edge| self.allocate(&bytes[edge[0]..edge[1]], flags)).collect()
    }

    pub fn gather(&self, buffers: &[Buffer]) -> Vec<u8> {
        let read = |&(address, len, _): &Buffer| {
            let mut bytes = vec![0; len as usize];
            self.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
            bytes
        };
        buffers.iter().map(read).collect::<Vec<_>>().concat()
    }

    pub fn set_descriptor(&self, queue: usize, index: u16, buffer: Buffer, next: u16) {
        let entry = self.rings[queue].descriptors + 16 * u64::from(index);
        self.poke(entry, buffer.0);
        self.poke(entry + 8, buffer.1);
        self.poke(entry + 12, buffer.2);
        self.poke(entry + 14, next);
    }

    pub fn publish(&mut self, queue: usize, head: u16) {
        let Ring { available, next_available, size, .. } = self.rings[queue];
        self.poke(available + 4 + 2 * u64::from(next_available % size), head);
        self.poke(available + 2, next_available.wrapping_add(1));
        self.rings[queue].next_available = next_available.wrapping_add(1);
    }

    /// Makes `buffers` available as one chain, without a kick, and returns its head.
    pub fn offer(&mut self, queue: usize, buffers: &[Buffer]) -> u16 {
        let Ring { next_descriptor: head, size, .. } = self.rings[queue];
        let mut index = head;
        for (position, &(address, len, flags)) in buffers.iter().enumerate() {
            let link = if position + 1 < buffers.len() { NEXT } else { 0 };
            self.set_descriptor(queue, index, (address, len, flags | link), (index + 1) % size);
            index = (index + 1) % size;
        }
        self.rings[queue].next_descriptor = index;
        self.publish(queue, head);
        head
    }

    /// The head and written length of the next chain that the device has finished.
    pub fn take_used(&mut self, queue: usize) -> Option<(u16, u32)> {
        let Ring { used, next_used, size, .. } = self.rings[queue];
        if self.peek::<u16>(used + 2) == next_used {
            return None;
        }
        self.rings[queue].next_used = next_used.wrapping_add(1);
        let entry = used + 4 + 8 * u64::from(next_used % size);
        Some((self.peek::<u32>(entry) as u16, self.peek(entry + 4)))
    }
}
