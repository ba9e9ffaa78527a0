//! Compiled programs, kept in the store for the tenant that compiled them.
//!
//! A guest made these bytes, so they are never parsed or run on the host, and no file is executable.
//! It is a cache: an entry that cannot be read or written only costs a compilation.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use blake3::Hash;

use crate::Job;

pub(crate) const MAX_PROGRAM_BYTES: u64 = 64 << 20;

/// All that a compiler is given, and whose it is.
pub(crate) fn key(job: &Job, image_digest: &str) -> Hash {
    let entrypoint = job.called_function().unwrap_or_default();
    let texts = [&job.tenant, image_digest, entrypoint].map(str::as_bytes);
    let mut hasher = blake3::Hasher::new();
    for part in texts.into_iter().chain(job.code.as_deref()) {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize()
}

/// Each file is a checksum and then the program.
pub(crate) struct Programs {
    folder: PathBuf,
    room: u64,
}

impl Programs {
    pub(crate) fn new(store: &Path, room: u64) -> Self {
        Self { folder: store.join("programs"), room }
    }

    pub(crate) fn get(&self, key: &Hash) -> Option<Vec<u8>> {
        let mut file = (self.room > 0).then(|| File::open(self.path(key)).ok())??;
        let (mut sum, mut program) = ([0; blake3::OUT_LEN], Vec::new());
        file.read_exact(&mut sum).ok()?;
        (&file).take(MAX_PROGRAM_BYTES).read_to_end(&mut program).ok()?;
        let _ = file.set_modified(SystemTime::now());
        (checksum(key, &program) == sum).then_some(program)
    }

    pub(crate) fn put(&self, key: &Hash, program: &[u8]) {
        if program.len() as u64 <= self.room {
            let _ = self.write(key, program).and_then(|()| self.evict());
        }
    }

    fn write(&self, key: &Hash, program: &[u8]) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(checksum(key, program).as_bytes())?;
        draft.write_all(program)?;
        draft.as_file().set_modified(SystemTime::now())?;
        draft.persist(self.path(key))?;
        Ok(())
    }

    /// Keeps what was used last.
    fn evict(&self) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut files: Vec<_> =
            fs::read_dir(&self.folder)?.flatten().filter_map(describe).collect();
        files.sort_unstable();
        let mut used = 0;
        for (_, length, path) in files.iter().rev() {
            used += length;
            if used > self.room {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    fn path(&self, key: &Hash) -> PathBuf {
        self.folder.join(key.to_hex().as_str())
    }
}

fn checksum(key: &Hash, program: &[u8]) -> Hash {
    blake3::keyed_hash(key.as_bytes(), program)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_key_covers_tenant_image_code_and_entrypoint_but_not_inputs() {
        let job = || Job::new("go", "code").inputs(1.into());
        let others =
            [job().tenant("a"), job().code("more"), job().entrypoint("f"), Job::new("go", "code")];
        let keys = others.iter().map(|job| key(job, "image"));
        let keys: HashSet<_> = keys.chain([key(&job(), "image"), key(&job(), "other")]).collect();
        assert_eq!(keys.len(), 6);
        assert_eq!(key(&job().inputs(2.into()).env("A", "b"), "image"), key(&job(), "image"));
    }

    #[test]
    fn the_least_recently_used_goes_and_damage_is_a_miss() {
        let store = tempfile::tempdir().unwrap();
        let programs = Programs::new(store.path(), 2500);
        let [first, second, third] = [1, 2, 3].map(|number| blake3::hash(&[number]));
        programs.put(&first, &[1; 1000]);
        programs.put(&second, &[2; 1000]);
        assert_eq!(programs.get(&first).unwrap(), [1; 1000]);
        programs.put(&third, &[3; 1000]);
        assert_eq!(
            [first, second, third].map(|key| programs.get(&key).is_some()),
            [true, false, true]
        );

        assert_eq!(programs.path(&first).metadata().unwrap().permissions().mode() & 0o777, 0o600);
        File::options().write(true).open(programs.path(&first)).unwrap().set_len(500).unwrap();
        assert_eq!(programs.get(&first), None);
    }
}
