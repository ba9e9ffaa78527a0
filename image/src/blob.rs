//! Large stored files. A verified file is stamped with an mtime derived from its digest, so that
//! damage is detected without hashing it at every start.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::digest;
use crate::error::{Context, Error};

/// What a manifest records about a large file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) digest: String,
    pub(crate) size_bytes: u64,
}

impl Blob {
    pub(crate) fn hash(path: &Path) -> Result<Blob, Error> {
        digest::of_file(path).map(|(digest, size_bytes)| Blob { digest, size_bytes })
    }

    /// Hashes and stamps a finished file that is about to be published.
    pub(crate) fn hash_and_stamp(path: &Path) -> Result<Blob, Error> {
        let blob = Blob::hash(path)?;
        blob.set_stamp(&File::open(path).context("open", path)?);
        Ok(blob)
    }

    /// A digest over this file and the metadata that describes it.
    pub(crate) fn digest_with(&self, description: &impl Serialize) -> String {
        let json = serde_json::to_vec(description).expect("a description is plain data");
        digest::of_parts([self.digest.as_bytes(), &json])
    }

    /// Hashes the file only if its stamp is missing: hashing costs more than a whole run.
    pub(crate) fn check(&self, path: &Path) -> Result<(), Error> {
        if self.is_stamped(path)? { Ok(()) } else { self.verify(path) }
    }

    /// Hashes the whole file, and leaves it stamped only if it is intact.
    pub(crate) fn verify(&self, path: &Path) -> Result<(), Error> {
        let was_stamped = self.is_stamped(path)?;
        let file = File::open(path).context("open", path)?;
        if digest::of_reader(&file).context("read", path)?.0 == self.digest {
            if !was_stamped {
                self.set_stamp(&file);
            }
            return Ok(());
        }
        if was_stamped {
            // So that every later check finds the damage too, and a build replaces the file.
            let _ = file.set_modified(SystemTime::now());
        }
        Err(Error::Damaged { path: path.into(), problem: "does not match its digest".into() })
    }

    /// Fails if the file is missing or has the wrong size.
    fn is_stamped(&self, path: &Path) -> Result<bool, Error> {
        let problem = match path.metadata() {
            Ok(file) if file.len() == self.size_bytes => {
                return Ok(file.modified().is_ok_and(|time| time == self.stamp()));
            }
            Ok(file) => format!("has {} bytes instead of {}", file.len(), self.size_bytes),
            Err(cause) if cause.kind() == ErrorKind::NotFound => "is missing".into(),
            Err(cause) => return Err(cause).context("inspect", path),
        };
        Err(Error::Damaged { path: path.into(), problem })
    }

    /// Errors are ignored: a read-only store still works, though each check then hashes the file.
    fn set_stamp(&self, file: &File) {
        // Sync first, because some file systems update the mtime on writeback.
        let _ = file.sync_all().and_then(|()| file.set_modified(self.stamp()));
    }

    /// The modification time of a file that is known to have this digest. Any write replaces it.
    ///
    /// It is in whole seconds, which copies and archives keep, and before 2005.
    fn stamp(&self) -> SystemTime {
        let [a, b, c, d, ..] = *blake3::hash(self.digest.as_bytes()).as_bytes();
        let seconds = 1 + (u32::from_le_bytes([a, b, c, d]) >> 2);
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())
    }
}
