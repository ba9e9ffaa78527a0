//! Roots that start from a directory, a tar file or an OCI image. None of them is trusted.

pub(crate) mod accounts;
pub(crate) mod compression;
mod dir;
mod input;
pub(crate) mod oci;
mod unpacker;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::system;
use super::tree::Tree;
use crate::error::Context;
use crate::host::files;
use crate::progress::Steps;
use crate::recipe::{Base, BaseKind, Container, Inherited};
use crate::{Error, digest};
use input::invalid;
use oci::Layout;
pub(crate) use unpacker::{Entry, Unpacker};

/// A recipe's `root.from`, found on this host.
pub(super) struct Source<'a> {
    kind: BaseKind,
    /// As the recipe gives it.
    name: &'a str,
    path: PathBuf,
    tag: Option<&'a str>,
    /// Changes whenever a local source does. It is empty for a registry, which is not checked for
    /// updates.
    pub(super) fingerprint: String,
}

impl<'a> Source<'a> {
    pub(super) fn find(base: &'a Base, image_name: &str) -> Result<Self, Error> {
        let refuse = |problem| Error::Recipe { origin: image_name.into(), problem };
        let (kind, name) = base.checked().map_err(refuse)?;
        if kind == BaseKind::Layers {
            return Err(refuse("it came from a Dockerfile, so build it with --dockerfile".into()));
        }
        // A stored recipe has no directory, and its own variables are merged with its base's.
        let recipe_dir = base.recipe_dir.as_ref().ok_or_else(|| {
            refuse("an image with root.from is built only from its recipe's file".into())
        })?;
        let path = match (kind, recipe_dir.join(name)) {
            (BaseKind::Registry, _) => name.into(),
            (_, path) => path.canonicalize().context("find root.from at", &path)?,
        };
        let (tag, fingerprint) = (base.tag.as_deref(), String::new());
        let source = Source { kind, name, path, tag, fingerprint };
        Ok(Source { fingerprint: source.compute_fingerprint()?, ..source })
    }

    fn compute_fingerprint(&self) -> Result<String, Error> {
        let measured = match (self.kind, self.path.is_dir()) {
            (BaseKind::Registry, _) => Ok(String::new()),
            (BaseKind::Directory, true) => return dir::fingerprint(&self.path),
            (BaseKind::Directory, false) => Err(invalid("it is not a directory")),
            (BaseKind::Oci, true) => Layout::new(&self.path).choose(self.tag).map(|it| it.id),
            // A pipe could not be read a second time.
            _ if !self.path.is_file() => Err(invalid("it is not a regular file")),
            _ => return digest::of_file(&self.path).map(|(digest, _)| digest),
        };
        measured.map_err(|cause| self.build_error(cause))
    }

    /// Fills `tree`, and returns how the source wants to be run.
    pub(super) fn unpack(
        &self,
        tree: &Tree,
        work: &Path,
        steps: &Steps,
    ) -> Result<Container, Error> {
        let staging = work.join("oci");
        if self.kind == BaseKind::Registry {
            steps.begin(&format!("Downloading {}", self.name), None);
            oci::pull(self.name, &staging)?;
        }
        steps.begin(&format!("Unpacking {}", self.name), None);
        let unpacked =
            Unpacker::new(tree).and_then(|mut it| self.extract(&mut it, &staging, steps));
        let settings = unpacked.map_err(|cause| self.build_error(cause))?;
        files::remove(&staging)?;
        // Otherwise the disk would be stored under the wrong key.
        if self.compute_fingerprint()? != self.fingerprint {
            return Err(self.build_error(invalid("it changed during the build")));
        }
        Ok(settings)
    }

    /// Makes `tree` a system that `user`, or else the source's own, can run in.
    pub(super) fn complete(
        &self,
        user: Option<[u32; 2]>,
        settings: &Container,
        tree: &Tree,
        steps: &Steps,
    ) -> Result<Inherited, Error> {
        steps.begin("Setting up the system", None);
        system::complete_foreign(tree)?;
        system::empty_foreign_dirs(tree, &[])?;
        let mut inherited = accounts::set_up_user(tree, user, &settings.user)
            .map_err(|cause| self.build_error(cause))?;
        inherited.env.extend(settings.env.clone());
        Ok(inherited)
    }

    fn extract(
        &self,
        unpacker: &mut Unpacker,
        staging: &Path,
        steps: &Steps,
    ) -> io::Result<Container> {
        let read_into = |unpacker: &mut Unpacker| {
            unpacker.archive(&mut compression::decoded(File::open(&self.path)?)?)
        };
        let layout = match self.kind {
            BaseKind::Directory if staging.starts_with(&self.path) => {
                return Err(invalid("it holds the store, so it would be copied into itself"));
            }
            BaseKind::Directory => {
                return dir::copy(&self.path, unpacker).map(|()| Container::default());
            }
            BaseKind::Tar => return read_into(unpacker).map(|()| Container::default()),
            BaseKind::Oci if self.path.is_dir() => Layout::new(&self.path),
            BaseKind::Oci => {
                read_into(&mut Unpacker::new(&Tree::new(staging.into()))?)?;
                Layout::new(staging)
            }
            BaseKind::Registry | BaseKind::Layers => Layout::new(staging),
        };
        layout.unpack(layout.choose(self.tag)?, unpacker, steps)
    }

    fn build_error(&self, cause: io::Error) -> Error {
        let action = format!("build from {}", self.path.display());
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::DiskFull { action },
            _ => Error::Build { action, detail: cause.to_string() },
        }
    }
}
