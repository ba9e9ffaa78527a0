//! The digests that OCI names its blobs by.

use std::fmt;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use crate::root::foreign::input::invalid;

/// Validated on use, so that an unknown algorithm elsewhere in an index does no harm.
#[derive(Clone, PartialEq, Eq, Deserialize)]
pub(super) struct Digest(pub(super) String);

impl Digest {
    pub(super) fn of(bytes: &[u8]) -> Digest {
        Digest(format!("sha256:{}", hex(ring::digest::digest(&SHA256, bytes))))
    }

    /// Where a layout keeps the blob.
    pub(super) fn blob_path(&self) -> io::Result<String> {
        self.parts().map(|_| format!("blobs/{}", self.0.replace(':', "/")))
    }

    /// Lets `consume` read from `source`, then reads the rest and verifies the digest.
    pub(super) fn check_while(
        &self,
        source: impl Read,
        consume: impl FnOnce(&mut dyn Read) -> io::Result<()>,
    ) -> io::Result<()> {
        let (algorithm, expected) = self.parts()?;
        let mut hashing = Hashing(source, Context::new(algorithm));
        consume(&mut hashing)?;
        io::copy(&mut hashing, &mut io::sink())?;
        if hex(hashing.1.finish()) == expected {
            return Ok(());
        }
        Err(invalid(format!("it does not match the digest {self}")))
    }

    pub(super) fn check(&self, source: impl Read) -> io::Result<()> {
        self.check_while(source, |_| Ok(()))
    }

    fn parts(&self) -> io::Result<(&'static Algorithm, &str)> {
        let parts = match self.0.split_once(':') {
            Some(("sha256", hex)) => Some((&SHA256, hex)),
            Some(("sha512", hex)) => Some((&SHA512, hex)),
            _ => None,
        };
        let is_well_formed = |(algorithm, hex): &(&Algorithm, &str)| {
            hex.len() == 2 * algorithm.output_len()
                && hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
        };
        let refusal = || invalid(format!("\"{self}\" is not a SHA-256 or SHA-512 digest"));
        parts.filter(is_well_formed).ok_or_else(refusal)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.135}", self.0.escape_debug().to_string())
    }
}

fn hex(digest: ring::digest::Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

struct Hashing<R>(R, Context);

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.update(&buffer[..count]);
        Ok(count)
    }
}
