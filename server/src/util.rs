//! Small helpers that the command uses too.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Calls a builder's method if there is a value for it.
pub fn set<B, T>(builder: B, value: Option<T>, setter: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => setter(builder, value),
        None => builder,
    }
}

/// Reads a file, or standard input for `-`, but never much more than `limit`.
pub fn read_file(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let outcome = match path == "-" {
        true => io::stdin().take(limit + 1).read_to_end(&mut bytes),
        false => File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)),
    };
    match outcome {
        Ok(length) if length as u64 <= limit => Ok(bytes),
        Ok(_) => Err(format!("{} is larger than the ceiling of {limit} bytes", path.display())),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}
