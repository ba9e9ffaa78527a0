//! The bytes of the state file.

use std::ops::Range;

use crate::changes;

const MAGIC: &[u8; 8] = b"ONCEVMSS";
const VERSION: u32 = 2;

/// No more than this is read of a state file. A machine with 32 vCPUs needs about 300 KiB.
pub(crate) const MAX_SIZE: u64 = 16 << 20;

#[derive(Debug, Default)]
pub(crate) struct State {
    pub(crate) memory_size: u64,
    pub(crate) memory_checksum: u32,
    pub(crate) machine: Vec<u8>,
    pub(crate) disk_checksum: u32,
    pub(crate) changes_checksum: u32,
    /// The parts of memory that are not as the memory file has them.
    pub(crate) changes: Vec<Range<u64>>,
}

impl State {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let changes = changes::encode(&self.changes);
        let mut bytes = [
            MAGIC.as_slice(),
            &VERSION.to_le_bytes(),
            &self.memory_checksum.to_le_bytes(),
            &self.memory_size.to_le_bytes(),
            &(self.machine.len() as u64).to_le_bytes(),
            &self.machine,
            &self.disk_checksum.to_le_bytes(),
            &self.changes_checksum.to_le_bytes(),
            &(changes.len() as u64).to_le_bytes(),
            &changes,
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, String> {
        let mut rest = bytes;
        if take(&mut rest)? != *MAGIC {
            return Err("it is not a oncevm state file".into());
        }
        let version = u32::from_le_bytes(take(&mut rest)?);
        if version != VERSION {
            return Err(format!("it has format version {version}, and this build reads {VERSION}"));
        }
        let memory_checksum = u32::from_le_bytes(take(&mut rest)?);
        let memory_size = u64::from_le_bytes(take(&mut rest)?);
        let machine = take_counted(&mut rest)?.to_vec();
        let disk_checksum = u32::from_le_bytes(take(&mut rest)?);
        let changes_checksum = u32::from_le_bytes(take(&mut rest)?);
        let changes = take_counted(&mut rest)?;
        let checked = &bytes[..bytes.len() - rest.len()];
        if u32::from_le_bytes(take(&mut rest)?) != crc32fast::hash(checked) || !rest.is_empty() {
            return Err("its checksum does not match".into());
        }
        let changes =
            changes::decode(changes, memory_size).ok_or("its changes are out of place")?;
        Ok(Self { memory_size, memory_checksum, machine, disk_checksum, changes_checksum, changes })
    }
}

const TRUNCATED: &str = "it is truncated";

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], &'static str> {
    let (field, rest) = bytes.split_first_chunk().ok_or(TRUNCATED)?;
    *bytes = rest;
    Ok(*field)
}

fn take_counted<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], &'static str> {
    let length = usize::try_from(u64::from_le_bytes(take(bytes)?)).unwrap_or(usize::MAX);
    bytes.split_off(..length).ok_or(TRUNCATED)
}
