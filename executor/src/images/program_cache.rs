//! Compiled programs, kept in the store for the tenant that compiled them.
//!
//! A guest produced these bytes, so the host never parses or runs them, and the files are not
//! executable. Errors are ignored: a missing entry only costs a compilation.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use blake3::Hash;

use crate::admission::tenants::Tenants;

pub(crate) const MAX_PROGRAM_BYTES: u64 = 64 << 20;

/// The cache key: the tenant, and everything that the compiler is given.
pub(crate) fn key(
    tenant: &str,
    image: &str,
    entrypoint: Option<&str>,
    code: Option<&[u8]>,
) -> Hash {
    let texts = [tenant, image, entrypoint.unwrap_or_default()].map(str::as_bytes);
    let mut hasher = blake3::Hasher::new();
    for part in texts.into_iter().chain(code) {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize()
}

/// Each file holds a checksum and then the program, and is named `TENANT_PREFIX-KEY`.
pub(crate) struct ProgramCache {
    directory: PathBuf,
    max_bytes: u64,
    tenants: Tenants,
}

/// A file's time of last use, size and path. It sorts by time.
type Entry = (SystemTime, u64, PathBuf);

impl ProgramCache {
    pub(crate) fn new(store: &Path, max_bytes: u64, tenants: &Tenants) -> Self {
        Self { directory: store.join("programs"), max_bytes, tenants: tenants.clone() }
    }

    fn share(&self, tenant: &str) -> u64 {
        let own = self.tenants.setting(tenant, |quota| quota.program_cache_mib);
        own.map_or(self.max_bytes, |mib| self.max_bytes.min(mib.saturating_mul(1 << 20)))
    }

    pub(crate) fn get(&self, tenant: &str, key: &Hash) -> Option<Vec<u8>> {
        let is_on = self.share(tenant) > 0;
        let mut file = is_on.then(|| File::open(self.path(tenant, key)).ok())??;
        let (mut sum, mut program) = ([0; blake3::OUT_LEN], Vec::new());
        file.read_exact(&mut sum).ok()?;
        (&file).take(MAX_PROGRAM_BYTES).read_to_end(&mut program).ok()?;
        let _ = file.set_modified(SystemTime::now());
        (checksum(key, &program) == sum).then_some(program)
    }

    pub(crate) fn put(&self, tenant: &str, key: &Hash, program: &[u8]) {
        if program.len() as u64 <= self.share(tenant) {
            let _ = self.write(tenant, key, program).and_then(|()| self.evict());
        }
    }

    fn write(&self, tenant: &str, key: &Hash, program: &[u8]) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let mut temporary = tempfile::NamedTempFile::new_in(&self.directory)?;
        temporary.write_all(checksum(key, program).as_bytes())?;
        temporary.write_all(program)?;
        temporary.as_file().set_modified(SystemTime::now())?;
        temporary.persist(self.path(tenant, key))?;
        Ok(())
    }

    /// Evicts the least recently used files of each tenant that is over its share. Then, while the
    /// cache is over its limit, evicts those of the tenant that uses the most.
    fn evict(&self) -> io::Result<()> {
        let mut tenants: HashMap<String, (u64, Vec<Entry>)> = HashMap::new();
        for entry in fs::read_dir(&self.directory)?.flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            let name = entry.file_name().to_string_lossy().into_owned();
            let (used, files) =
                tenants.entry(name.split_once('-').unwrap_or_default().0.into()).or_default();
            *used += metadata.len();
            files.push((metadata.modified()?, metadata.len(), entry.path()));
        }
        let share = |name: &String| (prefix(name), self.share(name));
        let shares: HashMap<_, _> = self.tenants.names().iter().map(share).collect();
        for (prefix, own) in &mut tenants {
            own.1.sort_unstable_by(|a, b| b.cmp(a));
            while own.0 > shares.get(prefix).copied().unwrap_or(self.max_bytes) {
                remove_oldest(own);
            }
        }
        let mut total: u64 = tenants.values().map(|own| own.0).sum();
        while total > self.max_bytes
            && let Some(largest) = tenants.values_mut().max_by_key(|own| own.0)
        {
            total -= remove_oldest(largest);
        }
        Ok(())
    }

    fn path(&self, tenant: &str, key: &Hash) -> PathBuf {
        self.directory.join(format!("{}-{key}", prefix(tenant)))
    }
}

fn prefix(tenant: &str) -> String {
    format!("{:.16}", blake3::hash(tenant.as_bytes()).to_hex())
}

/// Takes a tenant's total size and its files, newest first. Returns the number of bytes freed.
fn remove_oldest((used, files): &mut (u64, Vec<Entry>)) -> u64 {
    let Some((_, length, path)) = files.pop() else { return 0 };
    let _ = fs::remove_file(path);
    *used -= length;
    length
}

fn checksum(key: &Hash, program: &[u8]) -> Hash {
    blake3::keyed_hash(key.as_bytes(), program)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::Quota;

    #[test]
    fn the_key_covers_tenant_image_entrypoint_and_code() {
        let keys = HashSet::from([
            key("", "image", Some("handler"), Some(b"code")),
            key("a", "image", Some("handler"), Some(b"code")),
            key("", "other", Some("handler"), Some(b"code")),
            key("", "image", Some("f"), Some(b"code")),
            key("", "image", None, Some(b"code")),
            key("", "image", Some("handler"), Some(b"more")),
        ]);
        assert_eq!(keys.len(), 6);
    }

    #[test]
    fn the_least_recently_used_is_evicted_and_damage_is_a_miss() {
        let store = tempfile::tempdir().unwrap();
        let programs = ProgramCache::new(store.path(), 2500, &Tenants::default());
        let [first, second, third] = [1, 2, 3].map(|number| blake3::hash(&[number]));
        programs.put("", &first, &[1; 1000]);
        programs.put("", &second, &[2; 1000]);
        assert_eq!(programs.get("", &first).unwrap(), [1; 1000]);
        programs.put("", &third, &[3; 1000]);
        let kept = [first, second, third].map(|key| programs.get("", &key).is_some());
        assert_eq!(kept, [true, false, true]);

        let path = programs.path("", &first);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        File::options().write(true).open(path).unwrap().set_len(500).unwrap();
        assert_eq!(programs.get("", &first), None);
    }

    #[test]
    fn a_tenant_that_keeps_compiling_replaces_only_its_own_programs() {
        let store = tempfile::tempdir().unwrap();
        let small = Quota::new().program_cache_mib(1);
        let programs = ProgramCache::new(store.path(), 4 << 20, &[("small", small)].into());
        let (keys, program) =
            (Vec::from_iter((0..12).map(|it| blake3::hash(&[it]))), vec![0; 400 << 10]);
        for (tenant, count) in [("quiet", 3), ("small", 12), ("greedy", 12)] {
            for key in &keys[..count] {
                programs.put(tenant, key, &program);
            }
        }
        let kept = |tenant| keys.iter().filter(|key| programs.get(tenant, key).is_some()).count();
        assert_eq!(["quiet", "small", "greedy"].map(kept), [3, 2, 5]);
    }
}
