//! virtio-block. There is no write cache, so there is nothing to flush.

use std::io;

use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_RO, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::chain::{Chain, Reader, Writer};
use crate::queue::{Outcome, Queues};
use crate::surface::{self, BLOCK, MAX_SEGMENT_BYTES, MAX_SEGMENTS};
use crate::{Device, Fault};

const REQUEST_QUEUE: usize = 0;
const COPY_BUFFER_BYTES: usize = 64 * 1024;
const SECTOR_BYTES: u64 = 512;

/// The host side of a [`Block`] device.
pub trait Disk {
    /// The size in bytes, which must not change. The guest sees whole 512-byte sectors only.
    fn size(&self) -> u64;

    /// Fills `into` from `offset`. The range is always within the disk.
    fn read_at(&mut self, offset: u64, into: &mut [u8]) -> io::Result<()>;

    /// Whether the guest may write, which must not change.
    fn is_writable(&self) -> bool {
        false
    }

    /// Stores `bytes` at `offset`. The range is always within the disk, and the disk writable.
    fn write_at(&mut self, _offset: u64, _bytes: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}

/// A virtio block device.
pub struct Block<D: Disk> {
    disk: D,
    sectors: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    sectors: U64,
    max_segment_bytes: U32,
    max_segments: U32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RequestHeader {
    kind: U32,
    reserved: U32,
    sector: U64,
}

const STATUS_OK: u8 = 0;
const STATUS_IO_ERROR: u8 = 1;
const STATUS_UNSUPPORTED: u8 = 2;

impl<D: Disk> Block<D> {
    /// A device that shows `disk` to the guest.
    pub fn new(disk: D) -> Self {
        Self { sectors: disk.size() / SECTOR_BYTES, disk }
    }

    fn serve_request(&mut self, chain: Chain<'_>) -> Result<Outcome, Fault> {
        let Chain { mut reader, mut writer } = chain;
        let writable = writer.remaining();
        // The last writable byte takes the status. Without one, not even an error can be reported.
        let Some(mut status_byte) = writer.split_off_last_byte() else {
            return Ok(Outcome::Used(0));
        };

        let status = match reader.header::<RequestHeader>()? {
            Some(header) => match BLOCK.operation(header.kind.get()) {
                Some(VIRTIO_BLK_T_IN) if reader.remaining() == 0 => {
                    self.read(header.sector.get(), &mut writer)?
                }
                Some(VIRTIO_BLK_T_OUT) if writer.remaining() == 0 && self.disk.is_writable() => {
                    self.write(header.sector.get(), &mut reader)?
                }
                Some(_) => STATUS_IO_ERROR,
                None => STATUS_UNSUPPORTED,
            },
            None => STATUS_IO_ERROR,
        };

        status_byte.write(&[status])?;
        // The used length may only cover bytes that were written, counting from the first.
        Ok(Outcome::Used(if writer.remaining() == 0 { writable } else { 0 }))
    }

    fn read(&mut self, sector: u64, writer: &mut Writer<'_>) -> Result<u8, Fault> {
        self.copy(sector, writer.remaining(), writer.max_segment_len(), |disk, offset, buffer| {
            match disk.read_at(offset, buffer) {
                Ok(()) => writer.write(buffer).map(|()| true),
                Err(_) => Ok(false),
            }
        })
    }

    fn write(&mut self, sector: u64, reader: &mut Reader<'_>) -> Result<u8, Fault> {
        self.copy(sector, reader.remaining(), reader.max_segment_len(), |disk, offset, buffer| {
            reader.read(buffer).map(|()| disk.write_at(offset, buffer).is_ok())
        })
    }

    /// Checks a request's range, and calls `step` for each part of it until the disk fails.
    fn copy(
        &mut self,
        sector: u64,
        len: usize,
        max_segment_len: usize,
        mut step: impl FnMut(&mut D, u64, &mut [u8]) -> Result<bool, Fault>,
    ) -> Result<u8, Fault> {
        let segments_fit = u32::try_from(max_segment_len).is_ok_and(|len| len <= MAX_SEGMENT_BYTES);
        let Some(start) = self.byte_offset(sector, len).filter(|_| segments_fit) else {
            return Ok(STATUS_IO_ERROR);
        };
        let mut buffer = vec![0; len.min(COPY_BUFFER_BYTES)];
        let offsets = (start..u64::MAX).step_by(COPY_BUFFER_BYTES);
        for (done, offset) in (0..len).step_by(COPY_BUFFER_BYTES).zip(offsets) {
            buffer.truncate(len.saturating_sub(done));
            if !step(&mut self.disk, offset, &mut buffer)? {
                return Ok(STATUS_IO_ERROR);
            }
        }
        Ok(STATUS_OK)
    }

    /// Where `len` bytes from `sector` start, if they are whole sectors within the disk.
    fn byte_offset(&self, sector: u64, len: usize) -> Option<u64> {
        let len = u64::try_from(len).ok().filter(|len| len.is_multiple_of(SECTOR_BYTES))?;
        sector.checked_add(len / SECTOR_BYTES).filter(|&end| end <= self.sectors)?;
        sector.checked_mul(SECTOR_BYTES)
    }
}

impl<D: Disk> Device for Block<D> {
    /// The capacity in sectors, which the guest has read and will not read again.
    type State = u64;

    const ID: u32 = BLOCK.id;
    const FEATURES: u64 = surface::bits(BLOCK.features);
    const QUEUE_SIZES: &'static [u16] = BLOCK.queue_sizes;

    fn features(&self) -> u64 {
        let read_only = 1 << VIRTIO_BLK_F_RO;
        if self.disk.is_writable() { Self::FEATURES & !read_only } else { Self::FEATURES }
    }

    fn config(&self) -> Vec<u8> {
        let config = Config {
            sectors: self.sectors.into(),
            max_segment_bytes: MAX_SEGMENT_BYTES.into(),
            max_segments: MAX_SEGMENTS.into(),
        };
        config.as_bytes().to_vec()
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        queues.drain(REQUEST_QUEUE, |chain| self.serve_request(chain))
    }

    fn reset(&mut self) {}

    fn save(&self) -> u64 {
        self.sectors
    }

    fn restore(&mut self, sectors: u64) -> Result<(), Fault> {
        if sectors == self.sectors { Ok(()) } else { Err(Fault::SavedState) }
    }
}
