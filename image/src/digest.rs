//! Digests. Our own are BLAKE3, written `blake3:HEX`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context as Sha, SHA256};

use crate::error::{Context, Error};

const PREFIX: &str = "blake3:";

/// Hashes a list. Each part is prefixed with its length, so different lists cannot collide.
pub(crate) fn of_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    format!("{PREFIX}{}", hasher.finalize())
}

/// A file's digest and length.
pub(crate) fn of_file(path: &Path) -> Result<(String, u64), Error> {
    of_reader(File::open(path).context("open", path)?).context("read", path)
}

pub(crate) fn of_reader(reader: impl Read) -> io::Result<(String, u64)> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(reader)?;
    Ok((format!("{PREFIX}{}", hasher.finalize()), hasher.count()))
}

/// A file name that stands for any text.
pub(crate) fn file_name(text: &str) -> String {
    hex(&of_parts([text.as_bytes()])).to_owned()
}

/// A digest without its algorithm, as used in file names.
pub(crate) fn hex(digest: &str) -> &str {
    digest.strip_prefix(PREFIX).unwrap_or(digest)
}

pub(crate) fn is_well_formed(digest: &str) -> bool {
    digest.strip_prefix(PREFIX).is_some_and(|hex| blake3::Hash::from_hex(hex).is_ok())
}

/// The SHA-256 of all that `reader` has, in hexadecimal, as Debian's lists give it.
pub(crate) fn sha256(mut reader: impl Read) -> io::Result<String> {
    let (mut context, mut buffer) = (Sha::new(&SHA256), vec![0; 64 << 10]);
    while let count @ 1.. = reader.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
