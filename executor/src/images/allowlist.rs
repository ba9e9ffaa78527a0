//! A tenant's list of allowed images. To that tenant, no other image exists.

use oncevm_image::{Image, Reference, Store};

use super::catalog::{self, Found};
use crate::Error;

/// Replaces each entry with its image's name or full digest, so that another image cannot get onto
/// the list by declaring an entry as its alias.
pub(crate) fn resolve(list: &mut Vec<String>, store: &Store) -> Result<(), Error> {
    for entry in list.iter_mut() {
        if is_pattern(entry) {
            check_pattern("images", entry)?;
            continue;
        }
        *entry = match catalog::find(store, entry)? {
            Found::Stored(image) if !image.recipe().answers_to(entry) => image.digest().into(),
            found => found.recipe().name.clone(),
        };
    }
    list.sort();
    list.dedup();
    Ok(())
}

/// Whether an entry stands for a registry's images.
fn is_pattern(entry: &str) -> bool {
    Reference::without_scheme(entry).is_some()
}

pub(crate) fn check_pattern(field: &str, pattern: &str) -> Result<(), Error> {
    let matched = Reference::parse("any").and_then(|any| any.matches(pattern));
    matched.map(drop).map_err(|problem| Error::invalid(field, problem))
}

/// Whether one of the list's patterns allows `name`, which may be any name.
fn has_pattern_for(list: &[String], name: &str) -> bool {
    let Ok(Some(reference)) = catalog::reference(name) else { return false };
    list.iter().any(|entry| is_pattern(entry) && reference.matches(entry) == Ok(true))
}

/// Checks an image by its name, without building it.
pub(crate) fn check_name(list: &[String], name: &str, store: &Store) -> Result<(), Error> {
    match catalog::find(store, name) {
        Ok(Found::Stored(image)) => check(list, name, &image),
        Ok(Found::Unbuilt(recipe))
            if list.contains(&recipe.name) || has_pattern_for(list, name) =>
        {
            Ok(())
        }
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
    if is_listed || has_pattern_for(list, image.recipe().shown_name()) {
        Ok(())
    } else {
        Err(unknown(name, list))
    }
}

fn unknown(name: &str, list: &[String]) -> Error {
    Error::UnknownImage { name: name.chars().take(100).collect(), known: list.into() }
}
