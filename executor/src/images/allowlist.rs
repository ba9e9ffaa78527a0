//! A tenant's list of images. To that tenant, no other image exists.

use oncevm_image::{Image, Store};

use crate::executor::Shared;
use crate::images::catalog::{self, Found};
use crate::{Error, Executor, ImageInfo, Quota};

impl Quota {
    /// Replaces each entry with its image's own name or whole digest. Another image can then not
    /// get onto the list by having an entry as its alias.
    pub(crate) fn resolve_images(&mut self, store: &Store) -> Result<(), Error> {
        let Some(list) = &mut self.images else { return Ok(()) };
        for entry in list.iter_mut() {
            *entry = match catalog::find(store, entry)? {
                Found::Stored(image) if !image.recipe().answers_to(entry) => image.digest().into(),
                found => found.recipe().name.clone(),
            };
        }
        list.sort();
        list.dedup();
        Ok(())
    }
}

impl Shared {
    /// Call it before the name can start a build.
    pub(crate) fn check_image_name(&self, tenant: &str, name: &str) -> Result<(), Error> {
        let Some(list) = self.images_of(tenant) else { return Ok(()) };
        if let Some(pool) = self.pools.find(name) {
            return self.check_image(tenant, name, &pool.image);
        }
        match catalog::find(&self.store, name) {
            Ok(Found::Stored(image)) => self.check_image(tenant, name, &image),
            Ok(Found::Unbuilt(recipe)) if list.contains(&recipe.name) => Ok(()),
            // Those errors name other images.
            Ok(Found::Unbuilt(_))
            | Err(Error::UnknownImage { .. } | Error::Image(oncevm_image::Error::Lookup { .. })) => {
                Err(unknown(name, list))
            }
            Err(error) => Err(error),
        }
    }

    /// `image` is what `name` turned out to mean.
    pub(crate) fn check_image(&self, tenant: &str, name: &str, image: &Image) -> Result<(), Error> {
        match self.images_of(tenant) {
            Some(list) if !list.iter().any(|it| it == image.name() || it == image.digest()) => {
                Err(unknown(name, list))
            }
            _ => Ok(()),
        }
    }

    fn images_of(&self, tenant: &str) -> Option<&[String]> {
        self.tenants.get(tenant)?.quota.images.as_deref()
    }
}

impl Executor {
    /// As [`Self::images`], but only those on the tenant's [list](Quota::images) if it has one.
    pub fn images_for(&self, tenant: &str) -> Result<Vec<ImageInfo>, Error> {
        let Some(list) = self.0.images_of(tenant) else { return self.images() };
        let mut images = Vec::new();
        for entry in list {
            match self.image_for(tenant, entry) {
                // It has been removed from the store.
                Err(Error::UnknownImage { .. }) => {}
                found => images.push(found?),
            }
        }
        images.sort_by(|a, b| (&a.name, &a.digest).cmp(&(&b.name, &b.digest)));
        images.dedup();
        Ok(images)
    }

    /// As [`Self::image`], but one that is not on the tenant's [list](Quota::images) is unknown.
    pub fn image_for(&self, tenant: &str, name: &str) -> Result<ImageInfo, Error> {
        self.0.check_image_name(tenant, name)?;
        self.image(name)
    }
}

fn unknown(name: &str, list: &[String]) -> Error {
    Error::UnknownImage { name: name.chars().take(100).collect(), known: list.into() }
}
