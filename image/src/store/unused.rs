//! Finds the disks and snapshots of removed or replaced images that are no longer in use.

use std::fs;
use std::path::{Path, PathBuf};

use super::lease::lock_for_removal;
use super::{SNAPSHOTS, Store};
use crate::host::files;
use crate::image::{DISKS, Image, ImageManifest};
use crate::{Error, manifest};

/// Kept with the snapshots of a removed image, to record which disk they need.
const LAST_MANIFEST: &str = "image.json";

impl Store {
    /// Frees what [`Self::unreferenced`] finds. The caller holds the catalog's lock.
    pub(super) fn remove_unused(&self) -> Result<(), Error> {
        self.unreferenced(&mut |_, path| files::remove(path))
    }

    /// Called before a manifest is removed or replaced.
    pub(super) fn keep_manifest_for_leases(&self, manifest: &Path) {
        if let Ok(Some(image)) = Image::read(&self.path, manifest) {
            // A hard link works on a full disk. If it fails, pruning keeps more disks than it needs
            // to.
            let _ = fs::hard_link(manifest, self.snapshots_dir(&image).join(LAST_MANIFEST));
        }
    }

    /// Calls `found` with the kind and path of each disk and snapshot directory that no image or
    /// lease needs, while that is locked. The caller holds the catalog's lock.
    pub(super) fn unreferenced(
        &self,
        found: &mut dyn FnMut(&'static str, &Path) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let images = self.readable_images()?;
        // An unreadable manifest, perhaps a newer version's, may refer to any of them.
        if images.len() != self.manifest_paths()?.len() {
            return Ok(());
        }
        let mut used: Vec<PathBuf> = images
            .iter()
            .flat_map(|image| [image.root_disk().into(), self.snapshots_dir(image)])
            .collect();
        let mut may_need_any_disk = false;
        for dir in files::children(&self.path.join(SNAPSHOTS))? {
            if used.contains(&dir) {
                continue;
            }
            match lock_for_removal(&dir)? {
                Some(_locks) => found("snapshot", &dir)?,
                None => match manifest::read::<ImageManifest>(&dir.join(LAST_MANIFEST)) {
                    Ok(Some(last)) => used.push(last.disk_path(&self.path)),
                    _ => may_need_any_disk = true,
                },
            }
        }
        for disk in files::children(&self.path.join(DISKS))? {
            if !may_need_any_disk
                && !used.contains(&disk)
                && let Some(_locks) = lock_for_removal(&disk)?
            {
                found("disk", &disk)?;
            }
        }
        Ok(())
    }
}
