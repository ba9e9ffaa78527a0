//! A tenant's list of allowed images. To that tenant, no other image exists.

use oncevm_image::{Image, Store};

use super::catalog::{self, Found};
use crate::Error;

/// Replaces each entry with its image's name or full digest, so that another image cannot get onto
/// the list by declaring an entry as its alias.
pub(crate) fn resolve(list: &mut Vec<String>, store: &Store) -> Result<(), Error> {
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

/// Checks an image by its name, without building it.
pub(crate) fn check_name(list: &[String], name: &str, store: &Store) -> Result<(), Error> {
    match catalog::find(store, name) {
        Ok(Found::Stored(image)) => check(list, name, &image),
        Ok(Found::Unbuilt(recipe)) if list.contains(&recipe.name) => Ok(()),
        // These errors would reveal the names of other images.
        Ok(Found::Unbuilt(_))
        | Err(Error::UnknownImage { .. } | Error::Image(oncevm_image::Error::Lookup { .. })) => {
            Err(unknown(name, list))
        }
        Err(error) => Err(error),
    }
}

/// Checks the image that `name` resolved to.
pub(crate) fn check(list: &[String], name: &str, image: &Image) -> Result<(), Error> {
    let is_listed = list.iter().any(|it| it == image.name() || it == image.digest());
    if is_listed { Ok(()) } else { Err(unknown(name, list)) }
}

fn unknown(name: &str, list: &[String]) -> Error {
    Error::UnknownImage { name: name.chars().take(100).collect(), known: list.into() }
}
