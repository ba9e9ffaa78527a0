//! Who has asked for each volume, so that an owner's old volumes make room for its new ones.
//!
//! An owner has an empty file in the volume's `owners/`, whose time is that of its last use.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::lease::Claim;
use super::snapshots::last_use;
use super::tenant_snapshots::space_of_others;
use super::volumes::{BY_REQUEST, VOLUMES};
use super::{Store, scratch};
use crate::error::Context;
use crate::host::files;
use crate::{Error, Volume, digest};

const OWNERS: &str = "owners";

/// A volume that an owner has used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OwnedVolume {
    /// As [`Volume::folder`].
    pub folder: PathBuf,
    /// The space that it takes, with its snapshots but for those of other tenants.
    pub size_bytes: u64,
    /// Whether it has another owner too.
    pub is_shared: bool,
}

impl Volume {
    /// Records that `owner`, which may be any text, uses it now. Hold a lease on its folder first.
    pub fn note_owner(&self, owner: &str) -> Result<(), Error> {
        let (folder, mark) = (self.folder().join(OWNERS), mark(self.folder(), owner));
        let created = match File::create(&mark) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                // If this fails, so does the next step, unless another thread has made the folder.
                let _ = fs::create_dir(folder);
                File::create(&mark)
            }
            created => created,
        };
        created.and_then(|file| file.set_modified(SystemTime::now())).context("write", &mark)
    }
}

impl Store {
    /// The volumes of `owner`, from the one that it used longest ago.
    pub fn volumes_of(&self, owner: &str) -> Result<Vec<OwnedVolume>, Error> {
        let folders = files::children(&self.path.join(VOLUMES))?.into_iter();
        let mut owned =
            Vec::from_iter(folders.filter_map(|it| Some((last_use(&mark(&it, owner))?, it))));
        owned.sort();
        let describe = |(_, folder): (_, PathBuf)| OwnedVolume {
            size_bytes: files::space_taken(&folder).saturating_sub(space_of_others(&folder, owner)),
            is_shared: has_other_owner(&folder, owner),
            folder,
        };
        Ok(owned.into_iter().map(describe).collect())
    }

    /// Takes the volume from `owner`, and removes it if nobody else owns it. Returns false, and
    /// changes nothing, if it would be removed but has a lease.
    pub fn give_up_volume(&self, volume: &OwnedVolume, owner: &str) -> Result<bool, Error> {
        let (_lock, folder) = (self.lock_catalog()?, &volume.folder);
        if !folder.exists() {
            return Ok(true);
        }
        // With the claim, no other owner can be added.
        let claim = Claim::unless_leased(folder)?;
        if has_other_owner(folder, owner) {
            return files::remove(&mark(folder, owner)).map(|()| true);
        }
        let Some(claim) = claim else { return Ok(false) };
        scratch::take_away(self, claim.path())?;
        for lookup in files::children(&self.path.join(VOLUMES).join(BY_REQUEST))? {
            if fs::read_to_string(&lookup).is_ok_and(|hex| folder.ends_with(hex.trim())) {
                files::remove(&lookup)?;
            }
        }
        Ok(true)
    }
}

fn mark(volume: &Path, owner: &str) -> PathBuf {
    volume.join(OWNERS).join(digest::hex(&digest::of_parts([owner.as_bytes()])))
}

fn has_other_owner(volume: &Path, owner: &str) -> bool {
    let (own, all) = (mark(volume, owner), files::children(&volume.join(OWNERS)));
    all.is_ok_and(|marks| marks.iter().any(|it| *it != own))
}
