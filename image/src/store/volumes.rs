//! Volumes: read-only, content-addressed disks of installed packages.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::lock::Lock;
use super::snapshots::record_use;
use super::{SNAPSHOTS, Store};
use crate::blob::Blob;
use crate::error::Context;
use crate::host::files;
use crate::manifest::{self, damaged_as_none};
use crate::packages::{self, Unpacked, Usage};
use crate::progress::Steps;
use crate::{Error, Guests, Image, Packages, Progress, SnapshotSlot, digest};

pub(super) const VOLUMES: &str = "volumes";
pub(super) const BY_REQUEST: &str = "by-request";
const DISK: &str = "disk.erofs";
const MANIFEST: &str = "manifest.json";
const KEPT_DISK: &str = "packages.erofs";
const KEPT_MANIFEST: &str = "packages.json";
/// Requests share locks by this many digits of their keys, which bounds the number of lock files.
const LOCK_DIGITS: usize = 3;

/// Installed packages for one image, as a disk that its guests mount at `/opt/packages`.
#[derive(Clone, Debug)]
pub struct Volume {
    manifest: VolumeManifest,
    dir: PathBuf,
    disk: PathBuf,
    image_digest: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct VolumeManifest {
    digest: String,
    disk: Blob,
    usage: Usage,
}

impl Store {
    /// The volume that this request was resolved to, if it is still there. This counts as a use.
    pub fn cached_volume(
        &self,
        image: &Image,
        packages: &Packages,
    ) -> Result<Option<Volume>, Error> {
        let lookup = self.lookup_path(&packages.key(image));
        match fs::read(&lookup) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            hex => match blake3::Hash::from_hex(hex.context("read", &lookup)?.trim_ascii()) {
                Ok(hash) => self.read_volume(image, &hash.to_hex()),
                Err(_) => Ok(None),
            },
        }
    }

    /// The volume for `packages`, which are downloaded and installed unless that has been done.
    /// `guests` is used only if something must execute.
    pub fn volume(
        &self,
        image: &Image,
        packages: &Packages,
        guests: &dyn Guests,
        progress: &dyn Progress,
    ) -> Result<Volume, Error> {
        if let Some(volume) = self.cached_volume(image, packages)? {
            return Ok(volume);
        }
        let (key, steps) = (packages.key(image), Steps::new(progress));
        let lock = self.lock_path(&format!("volume-{}", &digest::hex(&key)[..LOCK_DIGITS]));
        let _lock = Lock::for_building(&lock, "these packages", &steps)?;
        if let Some(volume) = self.cached_volume(image, packages)? {
            return Ok(volume);
        }

        let temp = self.temp_dir()?;
        let (work, staged) = (temp.create_dir("work")?, temp.create_dir("staged")?);
        let disk = staged.join(DISK);
        let tools = || self.build_tools(image, guests, progress);
        let usage = packages::build(packages, image, (guests, &tools), &work, &disk, &steps)?;
        // Remove this before the flush, which would otherwise write it to disk too.
        files::remove(&work)?;
        files::set_mode(&disk, 0o444)?;
        let disk = Blob::hash_and_stamp(&disk)?;
        let digest = disk.digest_with(&usage);
        let volume = self.volume_from(image, VolumeManifest { digest, disk, usage });

        let (hex, lookup) = (digest::hex(volume.digest()), temp.path().join("lookup"));
        manifest::write(&staged.join(MANIFEST), &volume.manifest)?;
        fs::write(&lookup, hex).context("write", &lookup)?;
        // Publishing flushes too, but by then others wait for the lock.
        files::sync_tree(&staged)?;
        let _lock = self.lock_catalog()?;
        // Another request may have led to the same content, whose snapshots are worth keeping.
        if self.read_volume(image, hex)?.is_none() {
            temp.publish(&staged, &volume.dir)?;
        }
        temp.publish(&lookup, &self.lookup_path(&key))?;
        Ok(volume)
    }

    /// Installs `packages` as [`Self::volume`] does, but leaves them as files in the empty directory
    /// `work`.
    pub fn unpack_packages(
        &self,
        image: &Image,
        packages: &Packages,
        work: &Path,
        guests: &dyn Guests,
        progress: &dyn Progress,
    ) -> Result<Unpacked, Error> {
        let tools = || self.build_tools(image, guests, progress);
        Unpacked::install(packages, image, (guests, &tools), work, &Steps::new(progress))
    }

    fn build_tools(
        &self,
        image: &Image,
        guests: &dyn Guests,
        progress: &dyn Progress,
    ) -> Result<Option<Image>, Error> {
        let recipe = image.recipe().build_tools();
        recipe.map(|recipe| self.build_with(&recipe, progress, guests)).transpose()
    }

    /// The slot under `key` for a snapshot of the volume's image that has the volume mounted.
    pub fn volume_snapshot(&self, volume: &Volume, key: &str) -> SnapshotSlot {
        // Two images may resolve to the same volume.
        self.slot_in(&volume.dir.join(SNAPSHOTS), &format!("{} {key}", volume.image_digest))
    }

    /// A damaged volume counts as absent, since it can be resolved again.
    fn read_volume(&self, image: &Image, hex: &str) -> Result<Option<Volume>, Error> {
        let path = self.path.join(VOLUMES).join(hex).join(MANIFEST);
        let found = damaged_as_none(manifest::read::<VolumeManifest>(&path))?;
        let is_intact = |it: &VolumeManifest| {
            digest::hex(&it.digest) == hex && it.disk.digest_with(&it.usage) == it.digest
        };
        let Some(manifest) = found.filter(is_intact) else { return Ok(None) };
        let volume = self.volume_from(image, manifest);
        record_use(&volume.dir);
        damaged_as_none(volume.manifest.disk.check(&volume.disk).map(|()| Some(volume)))
    }

    fn volume_from(&self, image: &Image, manifest: VolumeManifest) -> Volume {
        let dir = self.path.join(VOLUMES).join(digest::hex(&manifest.digest));
        Volume { manifest, disk: dir.join(DISK), dir, image_digest: image.digest().into() }
    }

    fn lookup_path(&self, key: &str) -> PathBuf {
        self.path.join(VOLUMES).join(BY_REQUEST).join(digest::hex(key))
    }
}

impl Volume {
    /// Keeps a copy in `dir`, which outlasts the volume's removal from the store.
    pub fn keep_in(&self, dir: &Path) -> Result<(), Error> {
        files::link_or_copy(&self.disk, &dir.join(KEPT_DISK))?;
        manifest::write(&dir.join(KEPT_MANIFEST), &self.manifest)
    }

    /// Opens what [`Self::keep_in`] wrote, if it has.
    pub fn kept_in(dir: &Path, image: &Image) -> Result<Option<Volume>, Error> {
        let manifest = manifest::read::<VolumeManifest>(&dir.join(KEPT_MANIFEST))?;
        let (Some(manifest), disk) = (manifest, dir.join(KEPT_DISK)) else { return Ok(None) };
        manifest.disk.check(&disk)?;
        Ok(Some(Volume { manifest, disk, dir: dir.into(), image_digest: image.digest().into() }))
    }

    /// The directory that holds the disk, its manifest and its snapshots.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The EROFS file. It is never rewritten, but pruning may unlink it.
    pub fn disk(&self) -> &Path {
        &self.disk
    }

    /// Hashes the whole disk. If it does not match, the volume will be rebuilt.
    pub fn verify(&self) -> Result<(), Error> {
        self.manifest.disk.verify(&self.disk)
    }

    /// `blake3:…`, over the disk's bytes and the variables, links and imports.
    pub fn digest(&self) -> &str {
        &self.manifest.digest
    }

    /// Variables for every program in the guest. Each replaces the recipe's of the same name.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.manifest.usage.env
    }

    /// Symbolic links that the guest needs, as path and target.
    pub fn links(&self) -> &[(String, String)] {
        &self.manifest.usage.links
    }

    /// What a warm runner should import before the snapshot. No name has a space in it.
    pub fn imports(&self) -> &[String] {
        &self.manifest.usage.imports
    }
}
