//! Large stored files, and how damage to one is found without reading it at every start.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::digest;
use crate::error::{Context, Error};

/// What a manifest records about a large file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Blob {
    pub(super) digest: String,
    pub(super) size_bytes: u64,
}

impl Blob {
    pub(super) fn measure(path: &Path) -> Result<Blob, Error> {
        digest::of_file(path).map(|(digest, size_bytes)| Blob { digest, size_bytes })
    }

    /// Measures a finished file that is about to be published.
    pub(super) fn measure_and_seal(path: &Path) -> Result<Blob, Error> {
        let blob = Blob::measure(path)?;
        blob.put_seal_on(&File::open(path).context("open", path)?);
        Ok(blob)
    }

    /// The digest of this file together with what says how to use it.
    pub(super) fn digest_with(&self, description: &impl Serialize) -> String {
        let json = serde_json::to_vec(description).expect("a description is plain data");
        digest::of_parts([self.digest.as_bytes(), &json])
    }

    /// Reads the file only if its seal is broken: hashing it costs more than a whole run.
    pub(super) fn check(&self, path: &Path) -> Result<(), Error> {
        if self.is_sealed(path)? { Ok(()) } else { self.verify(path) }
    }

    /// Reads the whole file, and leaves it sealed only if it is intact.
    pub(super) fn verify(&self, path: &Path) -> Result<(), Error> {
        let was_sealed = self.is_sealed(path)?;
        let file = File::open(path).context("open", path)?;
        if digest::of_reader(&file).context("read", path)?.0 == self.digest {
            if !was_sealed {
                self.put_seal_on(&file);
            }
            return Ok(());
        }
        if was_sealed {
            // So that every later check finds the damage too, and a build replaces the file.
            let _ = file.set_modified(SystemTime::now());
        }
        Err(Error::Damaged { path: path.into(), problem: "does not match its digest".into() })
    }

    /// Fails unless the file is there at full length.
    fn is_sealed(&self, path: &Path) -> Result<bool, Error> {
        let problem = match path.metadata() {
            Ok(file) if file.len() == self.size_bytes => {
                return Ok(file.modified().is_ok_and(|time| time == self.seal()));
            }
            Ok(file) => format!("has {} bytes instead of {}", file.len(), self.size_bytes),
            Err(cause) if cause.kind() == ErrorKind::NotFound => "is missing".into(),
            Err(cause) => return Err(cause).context("inspect", path),
        };
        Err(Error::Damaged { path: path.into(), problem })
    }

    /// A store that we cannot write to still serves, though each check then reads the file.
    fn put_seal_on(&self, file: &File) {
        // Some file systems stamp the time as they write back.
        let _ = file.sync_all().and_then(|()| file.set_modified(self.seal()));
    }

    /// The modification time of a file that is known to have this digest. Any write replaces it.
    ///
    /// It is in whole seconds, which copies and archives keep, and before 2005.
    fn seal(&self) -> SystemTime {
        let [a, b, c, d, ..] = *blake3::hash(self.digest.as_bytes()).as_bytes();
        let seconds = 1 + (u32::from_le_bytes([a, b, c, d]) >> 2);
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())
    }
}
