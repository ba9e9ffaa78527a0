//! The images that a build starts or copies from.

use std::io;

use super::BaseImage;
use crate::error::Context;
use crate::progress::Steps;
use crate::root::erofs;
use crate::root::foreign::oci::{self, Layout};
use crate::root::foreign::{Unpacker, accounts};
use crate::root::tree::Tree;
use crate::{CacheEntry, Container, Error, Image, Lease, Progress, Recipe, Silent, Store};

const LAYOUT: &str = "oci";

pub(super) struct Base {
    /// A digest of its files.
    pub(super) id: String,
    pub(super) container: Container,
    content: Content,
}

enum Content {
    Stored(Box<Image>, #[allow(dead_code, reason = "it is held")] Option<Lease>),
    Downloaded(CacheEntry),
}

impl Base {
    /// With `pulls`, an image of a registry is downloaded even if the cache has it.
    pub(super) fn open(
        image: BaseImage,
        pulls: bool,
        store: &Store,
        progress: &dyn Progress,
    ) -> Result<Base, Error> {
        let reference = match image {
            BaseImage::Registry(reference) => reference.to_string(),
            BaseImage::Stored(image) => {
                let recipe = image.recipe();
                let of_recipe = || Container {
                    env: recipe.env.clone(),
                    user: recipe
                        .machine
                        .user
                        .map(|[user, group]| format!("{user}:{group}"))
                        .unwrap_or_default(),
                    ..Container::default()
                };
                let container = recipe.container.clone().unwrap_or_else(of_recipe);
                let (id, lease) = (image.root_digest().into(), Lease::hold(image.root_disk()).ok());
                return Ok(Base { id, container, content: Content::Stored(image, lease) });
            }
        };
        let open = |entry: CacheEntry| {
            let chosen = Layout::new(&entry.path().join(LAYOUT)).choose(None);
            let read = chosen.and_then(|chosen| Ok((chosen.container()?, chosen.id)));
            let (container, id) = read.context("use", reference.as_ref())?;
            Ok(Base { id, container, content: Content::Downloaded(entry) })
        };
        store.cached_or_made(("base", &reference), pulls, progress, open, |dir| {
            let steps = Steps::new(progress);
            steps.begin(&format!("Downloading {reference}"), None);
            oci::pull(&reference, &dir.join(LAYOUT))
        })
    }

    pub(super) fn recipe(&self) -> Option<&Recipe> {
        match &self.content {
            Content::Stored(image, _) => Some(image.recipe()),
            Content::Downloaded(_) => None,
        }
    }

    pub(super) fn unpack(&self, tree: &Tree) -> io::Result<()> {
        let mut unpacker = Unpacker::new(tree)?.keeping_times();
        match &self.content {
            Content::Stored(image, _) => {
                image.verify().map_err(io::Error::other)?;
                erofs::unpack(image.root_disk(), &mut unpacker)?;
                // An account that USER names is the image's own, and a built-in image's runner needs its own.
                let (recipe, user) = (image.recipe(), &self.container.user);
                if recipe.container.is_some()
                    && recipe.language.is_none()
                    && !user.starts_with(char::is_alphabetic)
                {
                    accounts::remove_added_user(tree)?;
                }
                Ok(())
            }
            Content::Downloaded(entry) => {
                let layout = Layout::new(&entry.path().join(LAYOUT));
                let chosen = layout.choose(None)?;
                if chosen.id != self.id {
                    return Err(io::Error::other("another build has just downloaded it again"));
                }
                layout.unpack(chosen, &mut unpacker, &Steps::new(&Silent)).map(drop).map_err(|it| {
                    io::Error::new(it.kind(), format!("{it}; --fresh downloads it again"))
                })
            }
        }
    }
}
