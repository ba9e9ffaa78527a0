//! Writes tar files, including malformed and malicious ones.

use std::io::Write;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tar::{EntryType, Header};

#[derive(Default)]
pub(crate) struct Tar {
    bytes: Vec<u8>,
    owner: [u64; 2],
}

impl Tar {
    /// Sets the owner of the entries that follow.
    pub(crate) fn owner(self, user: u64, group: u64) -> Tar {
        Tar { owner: [user, group], ..self }
    }

    pub(crate) fn file(self, name: &str, text: &str) -> Tar {
        self.entry(EntryType::Regular, name, 0o644, "", text)
    }

    pub(crate) fn dir(self, name: &str, mode: u32) -> Tar {
        self.entry(EntryType::Directory, name, mode, "", "")
    }

    pub(crate) fn symlink(self, name: &str, target: &str) -> Tar {
        self.entry(EntryType::Symlink, name, 0o777, target, "")
    }

    pub(crate) fn hard_link(self, name: &str, target: &str) -> Tar {
        self.entry(EntryType::Link, name, 0o644, target, "")
    }

    pub(crate) fn entry(
        mut self,
        kind: EntryType,
        name: &str,
        mode: u32,
        target: &str,
        text: &str,
    ) -> Tar {
        for (kind, long) in [(EntryType::GNULongName, name), (EntryType::GNULongLink, target)] {
            if long.len() > 100 {
                self = self.entry(kind, "long", 0, "", long);
            }
        }
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (to, byte) in fields.name.iter_mut().zip(name.bytes()) {
            *to = byte;
        }
        for (to, byte) in fields.linkname.iter_mut().zip(target.bytes()) {
            *to = byte;
        }
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(self.owner[0]);
        header.set_gid(self.owner[1]);
        header.set_size(text.len() as u64);
        header.set_cksum();
        self.bytes.extend([header.as_bytes(), text.as_bytes()].concat());
        self.bytes.resize(self.bytes.len().next_multiple_of(512), 0);
        self
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        [self.bytes, vec![0; 1024]].concat()
    }
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Two frames, with a skippable one between them.
pub(crate) fn zstd(bytes: &[u8]) -> Vec<u8> {
    let (first, second) = bytes.split_at(700);
    let frame = |part| compress_to_vec(part, CompressionLevel::Fastest);
    [frame(first), b"\x50\x2a\x4d\x18\x03\0\0\0toc".to_vec(), frame(second)].concat()
}
