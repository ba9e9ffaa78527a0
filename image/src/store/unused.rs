//! Finds the disks and snapshots of images that were removed or replaced, and that nobody serves.

use std::fs;
use std::path::{Path, PathBuf};

use super::image::{Image, ImageManifest};
use super::lease::Claim;
use super::{DISKS, SNAPSHOTS, Store, manifest};
use crate::Error;
use crate::host::files;

/// Beside the snapshots of an image that has left the catalog: it names the disk that they need.
const LAST_MANIFEST: &str = "image.json";

impl Store {
    /// Frees what [`Self::unreferenced`] finds. The caller holds the catalog's lock.
    pub(super) fn remove_unused(&self) -> Result<(), Error> {
        self.unreferenced(&mut |_, claim| files::remove(claim.path()))
    }

    /// Called before a manifest is removed or replaced.
    pub(super) fn remember_for_leases(&self, manifest: &Path) {
        if let Ok(Some(image)) = Image::read(self, manifest) {
            // A link, since this must work on a full disk. If it fails, more disks are kept.
            let _ = fs::hard_link(manifest, self.snapshots_folder(&image).join(LAST_MANIFEST));
        }
    }

    /// Hands `found` each disk and each folder of snapshots that neither an image nor a lease
    /// needs, with a word for its kind. The caller holds the catalog's lock.
    pub(super) fn unreferenced(
        &self,
        found: &mut dyn FnMut(&'static str, Claim) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let images = self.readable_images()?;
        // An unreadable manifest, perhaps a newer version's, may refer to any of them.
        if images.len() != self.manifest_paths()?.len() {
            return Ok(());
        }
        let mut used: Vec<PathBuf> = images
            .iter()
            .flat_map(|image| [image.root_disk().into(), self.snapshots_folder(image)])
            .collect();
        let mut may_need_any_disk = false;
        for folder in files::children(&self.path.join(SNAPSHOTS))? {
            if used.contains(&folder) {
                continue;
            }
            match Claim::unless_leased(&folder)? {
                Some(claim) => found("snapshot", claim)?,
                None => match manifest::read::<ImageManifest>(&folder.join(LAST_MANIFEST)) {
                    Ok(Some(last)) => used.push(self.disk_path(&last.disk)),
                    _ => may_need_any_disk = true,
                },
            }
        }
        for disk in files::children(&self.path.join(DISKS))? {
            if !may_need_any_disk
                && !used.contains(&disk)
                && let Some(claim) = Claim::unless_leased(&disk)?
            {
                found("disk", claim)?;
            }
        }
        Ok(())
    }
}
