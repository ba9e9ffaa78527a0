//! BLAKE3 digests, written `blake3:HEX`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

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
