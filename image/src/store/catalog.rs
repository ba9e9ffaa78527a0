//! The set of images: adding, finding and removing them.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::lease::is_leased;
use super::lock::Lock;
use super::temp::TempDir;
use super::{IMAGES, Store};
use crate::blob::Blob;
use crate::error::Context;
use crate::host::files;
use crate::image::Image;
use crate::manifest::{self, damaged_as_none};
use crate::progress::Steps;
use crate::recipe::{Inherited, is_name};
use crate::root::Plan;
use crate::{Error, Guests, Progress, Recipe, Reference, digest};

/// A shorter digest prefix is more likely a mistyped name, such as "c" or "ada".
const MIN_DIGEST_PREFIX: usize = 4;

impl Store {
    /// Makes the recipe's image, and replaces any other of that name. A root disk is built only
    /// if no stored image has the same `[root]` section, with the same content in its `from`.
    ///
    /// A recipe with `root.steps` is refused: it needs [`build_with`](Self::build_with).
    pub fn build(&self, recipe: &Recipe, progress: &dyn Progress) -> Result<Image, Error> {
        self.build_plan(&Plan::new(recipe, None)?, progress)
    }

    /// Like [`build`](Self::build), and runs the recipe's `root.steps` in a VM of `guests`. So it
    /// does `root.prepare`, if this host refuses user namespaces.
    pub fn build_with(
        &self,
        recipe: &Recipe,
        progress: &dyn Progress,
        guests: &dyn Guests,
    ) -> Result<Image, Error> {
        self.build_plan(&Plan::new(recipe, Some(guests))?, progress)
    }

    /// Like [`build`](Self::build), but always makes a disk from today's packages. The old image
    /// stays until the new one is complete.
    pub fn rebuild(&self, recipe: &Recipe, progress: &dyn Progress) -> Result<Image, Error> {
        self.rebuild_plan(&Plan::new(recipe, None)?, progress)
    }

    /// Like [`rebuild`](Self::rebuild), and runs the recipe's `root.steps` in a VM of `guests`.
    pub fn rebuild_with(
        &self,
        recipe: &Recipe,
        progress: &dyn Progress,
        guests: &dyn Guests,
    ) -> Result<Image, Error> {
        self.rebuild_plan(&Plan::new(recipe, Some(guests))?, progress)
    }

    /// Looks an image up by name, reference, digest or a digest's first four or more digits.
    ///
    /// A built-in image whose disk is missing or damaged counts as absent, since the caller can
    /// build it again. For any other image that is [`Error::Damaged`].
    pub fn find(&self, name_or_digest: &str) -> Result<Option<Image>, Error> {
        let Some(path) = self.locate(name_or_digest)? else { return Ok(None) };
        let Some(image) = Image::read(&self.path, &path)? else { return Ok(None) };
        match image.check_disk() {
            Err(Error::Damaged { .. }) if image.is_builtin() => Ok(None),
            checked => checked.map(|()| Some(image)),
        }
    }

    /// Every image whose disk is intact, sorted by name.
    pub fn list(&self) -> Result<Vec<Image>, Error> {
        let mut images = self.readable_images()?;
        images.retain(|image| image.check_disk().is_ok());
        images.sort_by(|a, b| a.name().cmp(b.name()));
        Ok(images)
    }

    /// Removes an image, even a damaged one, with its snapshots, and its disk unless that is
    /// shared. Anything with a [`Lease`](crate::Lease) stays until a later build, removal or
    /// pruning.
    pub fn remove(&self, name_or_digest: &str) -> Result<(), Error> {
        let _lock = self.lock_catalog()?;
        let path = self.locate(name_or_digest)?.ok_or_else(|| Error::Lookup {
            problem: format!("no image has the name or digest {name_or_digest:?}"),
        })?;
        self.keep_manifest_for_leases(&path);
        files::remove(&path)?;
        files::sync(&self.path.join(IMAGES))?;
        self.remove_unused()
    }

    /// Held while images, disks or snapshots are added or removed, so none is mistaken for unused.
    pub(super) fn lock_catalog(&self) -> Result<Lock, Error> {
        Lock::blocking(&self.lock_path(IMAGES))
    }

    fn lock_root(&self, root_key: &str, steps: &Steps) -> Result<Lock, Error> {
        let path = self.lock_path(&format!("root-{}", digest::hex(root_key)));
        Lock::for_building(&path, "this root disk", steps)
    }

    fn build_plan(&self, plan: &Plan, progress: &dyn Progress) -> Result<Image, Error> {
        // Sweep even if there is nothing to build: the last build may have died just after
        // publishing.
        let _ = self.sweep();
        if let Some(image) = self.add_with_stored_disk(plan.recipe, &plan.key)? {
            return Ok(image);
        }
        let steps = Steps::new(progress);
        let _lock = self.lock_root(&plan.key, &steps)?;
        match self.add_with_stored_disk(plan.recipe, &plan.key)? {
            Some(image) => Ok(image),
            None => self.add_with_new_disk(plan, &steps),
        }
    }

    fn rebuild_plan(&self, plan: &Plan, progress: &dyn Progress) -> Result<Image, Error> {
        let steps = Steps::new(progress);
        let _lock = self.lock_root(&plan.key, &steps)?;
        self.add_with_new_disk(plan, &steps)
    }

    /// Makes the recipe's image if another has the disk with that key.
    pub(crate) fn add_with_stored_disk(
        &self,
        recipe: &Recipe,
        root_key: &str,
    ) -> Result<Option<Image>, Error> {
        let _lock = self.lock_catalog()?;
        let mut images = self.list()?;
        images.retain(|image| image.manifest.root_key == root_key);
        // An image keeps its own disk. A new one gets the disk with the latest packages.
        let rank = |image: &Image| (image.name() == recipe.name, image.manifest.built_ms);
        let Some(existing) = images.into_iter().max_by_key(rank) else { return Ok(None) };
        let (disk, inherited) =
            (existing.manifest.disk.clone(), existing.manifest.inherited.clone());
        let mut image = Image::new(&self.path, recipe, root_key, disk, inherited);
        image.manifest.built_ms = existing.manifest.built_ms;
        if image.recipe() != existing.recipe() {
            self.register(&image, None, &self.temp_dir()?)?;
        }
        Ok(Some(image))
    }

    fn add_with_new_disk(&self, plan: &Plan, steps: &Steps) -> Result<Image, Error> {
        let temp = self.temp_dir()?;
        let (disk, inherited) = plan.build(temp.path(), steps)?;
        steps.begin("Storing the root disk", None);
        self.add_new_disk(plan.recipe, &plan.key, (&disk, inherited), &temp)
    }

    /// Makes the recipe's image with a disk that has just been built in `temp`.
    pub(crate) fn add_new_disk(
        &self,
        recipe: &Recipe,
        root_key: &str,
        (disk, inherited): (&Path, Inherited),
        temp: &TempDir,
    ) -> Result<Image, Error> {
        let blob = Blob::hash_and_stamp(disk)?;
        let mut image = Image::new(&self.path, recipe, root_key, blob, inherited);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        image.manifest.built_ms = now.as_millis().try_into().ok();
        files::set_mode(disk, 0o444)?;
        self.add(&image, disk, temp)?;
        Ok(image)
    }

    /// Publishes an image whose new disk is in `temp`.
    pub(super) fn add(&self, image: &Image, disk: &Path, temp: &TempDir) -> Result<(), Error> {
        // Publishing flushes too, but by then others wait for the lock.
        files::sync(disk)?;
        let _lock = self.lock_catalog()?;
        self.register(image, Some(disk), temp)
    }

    /// Publishes an image. The caller holds the catalog's lock.
    fn register(&self, image: &Image, disk: Option<&Path>, temp: &TempDir) -> Result<(), Error> {
        // Written first: after this nothing needs more space, so a full disk publishes nothing.
        let staged = temp.path().join("manifest.json");
        manifest::write(&staged, &image.manifest)?;
        if let Some(disk) = disk {
            let stored = image.root_disk();
            // A lease is on the file, not on its name, so an equal copy must not take its place.
            if !is_leased(stored)? || image.verify().is_err() {
                temp.publish(disk, stored)?;
            }
        }
        let path = self.manifest_path(image.name());
        self.keep_manifest_for_leases(&path);
        temp.publish(&staged, &path)?;
        self.remove_unused()
    }

    /// Finds the manifest for a name or digest. A name takes precedence.
    fn locate(&self, name_or_digest: &str) -> Result<Option<PathBuf>, Error> {
        let query = Reference::stored_name(name_or_digest);
        if is_name(&query) {
            let path = self.manifest_path(&query);
            if path.try_exists().context("look for", &path)? {
                return Ok(Some(path));
            }
        }
        let prefix = digest::hex(&query);
        if prefix.len() < MIN_DIGEST_PREFIX || !prefix.bytes().all(|c| c.is_ascii_hexdigit()) {
            return Ok(None);
        }
        let images = self.readable_images()?;
        let matches = images.iter().filter(|image| digest::hex(image.digest()).starts_with(prefix));
        match matches.map(Image::name).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [name] => Ok(Some(self.manifest_path(name))),
            ref names => {
                let names = names.join(", ");
                let problem = format!("{prefix} matches the digests of several images: {names}");
                Err(Error::Lookup { problem })
            }
        }
    }

    pub(super) fn readable_images(&self) -> Result<Vec<Image>, Error> {
        let read = |path: &PathBuf| damaged_as_none(Image::read(&self.path, path)).transpose();
        self.manifest_paths()?.iter().filter_map(read).collect()
    }

    pub(super) fn manifest_paths(&self) -> Result<Vec<PathBuf>, Error> {
        let mut paths = files::children(&self.path.join(IMAGES))?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        Ok(paths)
    }

    fn manifest_path(&self, name: &str) -> PathBuf {
        self.path.join(IMAGES).join(format!("{name}.json"))
    }
}
