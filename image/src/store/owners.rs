//! Tracks who uses each volume, so that an owner's old volumes can be evicted for its new ones.
//!
//! Each owner has an empty marker file in the volume's `owners/`. Its mtime is the last use.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::lease::lock_for_removal;
use super::snapshots::last_use;
use super::tenant_snapshots::other_tenants_usage;
use super::volumes::{BY_REQUEST, VOLUMES};
use super::{Store, temp};
use crate::error::Context;
use crate::host::files;
use crate::{Error, Volume, digest};

const OWNERS: &str = "owners";

/// A volume that an owner has used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OwnedVolume {
    /// As [`Volume::dir`].
    pub dir: PathBuf,
    /// Its disk usage, including snapshots other than those of other tenants.
    pub size_bytes: u64,
    /// Whether it has another owner too.
    pub is_shared: bool,
}

impl Volume {
    /// Records that `owner`, which may be any text, uses it now. Hold a lease on its directory
    /// first.
    pub fn record_owner(&self, owner: &str) -> Result<(), Error> {
        let (dir, marker) = (self.dir().join(OWNERS), marker(self.dir(), owner));
        let created = match File::create(&marker) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                // If this fails, so does the next step, unless another thread has made the
                // directory.
                let _ = fs::create_dir(dir);
                File::create(&marker)
            }
            created => created,
        };
        created.and_then(|file| file.set_modified(SystemTime::now())).context("write", &marker)
    }
}

impl Store {
    /// The volumes of `owner`, least recently used first.
    pub fn volumes_of(&self, owner: &str) -> Result<Vec<OwnedVolume>, Error> {
        let dirs = files::children(&self.path.join(VOLUMES))?.into_iter();
        let mut owned =
            Vec::from_iter(dirs.filter_map(|it| Some((last_use(&marker(&it, owner))?, it))));
        owned.sort();
        let describe = |(_, dir): (_, PathBuf)| OwnedVolume {
            size_bytes: files::disk_usage(&dir).saturating_sub(other_tenants_usage(&dir, owner)),
            is_shared: has_other_owner(&dir, owner),
            dir,
        };
        Ok(owned.into_iter().map(describe).collect())
    }

    /// Releases `owner`'s use of the volume, and removes it if it has no other owner. Returns
    /// false, and changes nothing, if it would be removed but is leased.
    pub fn release_volume(&self, volume: &OwnedVolume, owner: &str) -> Result<bool, Error> {
        let (_lock, dir) = (self.lock_catalog()?, &volume.dir);
        if !dir.exists() {
            return Ok(true);
        }
        // While these locks are held, no other owner can be added.
        let locks = lock_for_removal(dir)?;
        if has_other_owner(dir, owner) {
            return files::remove(&marker(dir, owner)).map(|()| true);
        }
        let Some(_locks) = locks else { return Ok(false) };
        temp::remove_atomically(self, dir)?;
        for lookup in files::children(&self.path.join(VOLUMES).join(BY_REQUEST))? {
            if fs::read_to_string(&lookup).is_ok_and(|hex| dir.ends_with(hex.trim())) {
                files::remove(&lookup)?;
            }
        }
        Ok(true)
    }
}

fn marker(volume: &Path, owner: &str) -> PathBuf {
    volume.join(OWNERS).join(digest::file_name(owner))
}

fn has_other_owner(volume: &Path, owner: &str) -> bool {
    let (own, all) = (marker(volume, owner), files::children(&volume.join(OWNERS)));
    all.is_ok_and(|markers| markers.iter().any(|it| *it != own))
}
