//! Helpers for reading an untrusted source.

use std::fs::File;
use std::io::{self, ErrorKind};

pub(super) fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.into())
}

/// Prefixes an error with the part of the source that it concerns.
pub(super) fn within(part: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{part}: {cause}"))
}

/// Reads a metadata file, up to the size that registries allow for a manifest.
pub(super) fn read_small(file: File) -> io::Result<Vec<u8>> {
    const MAX_BYTES: u64 = 4 << 20;
    let mut bytes = Vec::new();
    io::copy(&mut io::Read::take(file, MAX_BYTES + 1), &mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES { Err(invalid("it is larger than 4 MiB")) } else { Ok(bytes) }
}
