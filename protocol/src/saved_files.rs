//! The files of a saved sandbox, as a series of frames that the agent writes and a later one reads.
//! The host stores them and does not look inside.
//!
//! **This is stored data**, unlike the rest of the protocol. `docs/saved-format.md` describes it.
//! Never change or reorder a variant or a field: add a variant at the end.

use serde::{Deserialize, Serialize};

use crate::frames::{Error, encode_header};

/// The longest frame of a [`Record`].
pub const MAX_RECORD: usize = 256 << 10;

/// Paths of nodes are relative to the overlay's upper layer, and a directory comes before its
/// entries. There are none if that layer is on a scratch disk, which is stored as it is.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record<'a> {
    /// The last record.
    End,
    /// A file, directory, symbolic link, FIFO or device. A whiteout is a device.
    Node {
        /// Where it is.
        #[serde(with = "serde_bytes")]
        path: &'a [u8],
        /// Its `st_mode`, with its type.
        mode: u32,
        /// Its user and group.
        owner: [u32; 2],
        /// Its mtime, in seconds and nanoseconds.
        modified: (i64, u32),
        /// A file's length, or a device's number.
        size: u64,
        /// A link's target.
        #[serde(with = "serde_bytes")]
        target: &'a [u8],
    },
    /// The name and value of an extended attribute of the last node.
    Attribute(#[serde(with = "serde_bytes")] &'a [u8], #[serde(with = "serde_bytes")] &'a [u8]),
    /// Bytes of the last node, and their offset. What none covers is a hole.
    Content(u64, #[serde(with = "serde_bytes")] &'a [u8]),
    /// Another path for the earlier node at the second path.
    HardLink(#[serde(with = "serde_bytes")] &'a [u8], #[serde(with = "serde_bytes")] &'a [u8]),
    /// An absolute path at which the baseline of the diff differs from the image, and what it has there.
    Baseline(#[serde(with = "serde_bytes")] &'a [u8], Option<BaselineNode>),
}

/// A file, directory or link in the baseline of a diff.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BaselineNode {
    /// Its `st_mode`, with its type.
    pub mode: u32,
    /// Its user and group.
    pub owner: [u32; 2],
    /// A file's length.
    pub size: u64,
    /// The SipHash-1-3 of its content or target, with a key of zeros.
    pub hash: u64,
}

/// Appends the start of a [`Record::Content`], which `count` bytes must follow.
pub fn encode_content_header(offset: u64, count: u32, out: &mut Vec<u8>) -> Result<(), Error> {
    encode_header(&Record::Content(offset, &[]), count, out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_never_changes() {
        let (path, target) = (b"p", b"t");
        let node = Record::Node {
            path,
            mode: 0o120_777,
            owner: [1, 300],
            modified: (-2, 3),
            size: 4,
            target,
        };
        for (record, expected) in [
            (Record::End, &b"\x01\0\0\0\0"[..]),
            (node, b"\x0e\0\0\0\x01\x01p\xff\xc3\x02\x01\xac\x02\x03\x03\x04\x01t"),
            (Record::Attribute(path, target), b"\x05\0\0\0\x02\x01p\x01t"),
            (Record::Content(5, target), b"\x04\0\0\0\x03\x05\x01t"),
            (Record::HardLink(path, target), b"\x05\0\0\0\x04\x01p\x01t"),
            (Record::Baseline(path, None), b"\x04\0\0\0\x05\x01p\0"),
            (
                Record::Baseline(
                    path,
                    Some(BaselineNode { mode: 1, owner: [2, 3], size: 4, hash: 5 }),
                ),
                b"\x09\0\0\0\x05\x01p\x01\x01\x02\x03\x04\x05",
            ),
        ] {
            let mut bytes = Vec::new();
            crate::encode(&record, &mut bytes).unwrap();
            assert_eq!(bytes, expected, "{record:?}");
        }
    }
}
