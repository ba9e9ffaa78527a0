//! Seeds and ids from the host's random number generator.

use oncevm_protocol::Request;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Context, Error};

pub(crate) fn entropy() -> Result<[u8; 32], Error> {
    let mut bytes = [0; 32];
    // The kernel always fills a request of up to 256 bytes completely.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .context("get entropy")?;
    Ok(bytes)
}

/// The request that gives a clone random numbers of its own.
pub fn seed() -> Result<Request<'static>, Error> {
    Ok(Request::Seed([entropy()?, entropy()?]))
}

/// A random 128-bit id, in hex.
pub(crate) fn new_id() -> Result<String, Error> {
    Ok(hex(&entropy()?[..16]))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
