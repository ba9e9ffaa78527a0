//! The bytes of the state file.

const MAGIC: &[u8; 8] = b"ONCEVMSS";
const VERSION: u32 = 1;

/// No more than this is read of a state file. A machine with 32 vCPUs needs about 300 KiB.
pub(crate) const MAX_SIZE: u64 = 16 << 20;

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) memory_size: u64,
    pub(crate) memory_checksum: u32,
    pub(crate) machine: Vec<u8>,
}

impl State {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = [
            MAGIC.as_slice(),
            &VERSION.to_le_bytes(),
            &self.memory_checksum.to_le_bytes(),
            &self.memory_size.to_le_bytes(),
            &(self.machine.len() as u64).to_le_bytes(),
            &self.machine,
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
        let length = usize::try_from(u64::from_le_bytes(take(&mut rest)?)).unwrap_or(usize::MAX);
        let machine = rest.split_off(..length).ok_or(TRUNCATED)?;
        let checked = &bytes[..bytes.len() - rest.len()];
        if u32::from_le_bytes(take(&mut rest)?) != crc32fast::hash(checked) || !rest.is_empty() {
            return Err("its checksum does not match".into());
        }
        Ok(Self { memory_size, memory_checksum, machine: machine.to_vec() })
    }
}

const TRUNCATED: &str = "it is truncated";

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], &'static str> {
    let (field, rest) = bytes.split_first_chunk().ok_or(TRUNCATED)?;
    *bytes = rest;
    Ok(*field)
}
