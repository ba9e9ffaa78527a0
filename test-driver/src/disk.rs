//! The request types and status codes of virtio-block.

pub const READ: u32 = 0;
pub const STORE: u32 = 1;

pub const OK: u8 = 0;
pub const IO_ERROR: u8 = 1;
pub const UNSUPPORTED: u8 = 2;

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat()
}
