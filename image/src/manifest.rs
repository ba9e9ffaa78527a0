//! The JSON files that describe what is stored. Each carries the store's format version.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    body: T,
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.context("read", path)?,
    };
    decode(&bytes).map(Some).map_err(|problem| Error::Damaged { path: path.into(), problem })
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let malformed = |cause| format!("is not a valid manifest ({cause})");
    let Header { format } = serde_json::from_slice(bytes).map_err(malformed)?;
    if format != FORMAT {
        return Err(format!(
            "has format {format}, but this version of oncevm reads format {FORMAT}"
        ));
    }
    Ok(serde_json::from_slice::<Versioned<T>>(bytes).map_err(malformed)?.body)
}

pub(crate) fn write(path: &Path, body: &impl Serialize) -> Result<(), Error> {
    fs::write(path, encode(body)).context("write", path)
}

pub(crate) fn encode(body: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec_pretty(&Versioned { format: FORMAT, body })
        .expect("a manifest is plain data")
}

/// Treats a damaged entry as an absent one, for callers that can make it again.
pub(crate) fn damaged_as_none<T>(found: Result<Option<T>, Error>) -> Result<Option<T>, Error> {
    match found {
        Err(Error::Damaged { .. }) => Ok(None),
        found => found,
    }
}
