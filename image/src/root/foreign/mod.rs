//! Roots that start from a folder, a tar file or an OCI image. None of them is trusted.

mod accounts;
mod compression;
mod folder;
mod oci;
mod unpacker;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::system;
use super::tree::Tree;
use crate::error::Context;
use crate::host::files;
use crate::progress::Steps;
use crate::recipe::{Base, BaseKind};
use crate::{Error, Recipe, digest};
use oci::{Layout, RunSettings};
use unpacker::Unpacker;

/// What an image takes from its base, wherever its recipe is silent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Inherited {
    env: BTreeMap<String, String>,
    user: Option<[u32; 2]>,
}

impl Inherited {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The recipe as it is stored and run.
    pub(crate) fn fill_in(&self, recipe: &Recipe) -> Recipe {
        let mut filled = recipe.clone();
        filled.env = self.env.clone().into_iter().chain(filled.env).collect();
        filled.machine.user = filled.machine.user.or(self.user);
        if let Some(base) = &mut filled.root.from {
            base.beside = None;
        }
        filled
    }
}

/// A recipe's `root.from`, found on this host.
pub(super) struct Source<'a> {
    kind: BaseKind,
    /// As the recipe gives it.
    name: &'a str,
    path: PathBuf,
    tag: Option<&'a str>,
    /// Changes whenever a local source does. A registry is not asked, as Debian's mirror is not.
    pub(super) fingerprint: String,
}

impl<'a> Source<'a> {
    pub(super) fn find(base: &'a Base, image_name: &str) -> Result<Self, Error> {
        let refuse = |problem| Error::Recipe { origin: image_name.into(), problem };
        let (kind, name) = base.checked().map_err(refuse)?;
        // A stored recipe has lost its folder, and cannot tell its own variables from its base's.
        let beside = base.beside.as_ref().ok_or_else(|| {
            refuse("an image with root.from is built only from its recipe's file".into())
        })?;
        let path = match (kind, beside.join(name)) {
            (BaseKind::Registry, _) => name.into(),
            (_, path) => path.canonicalize().context("find root.from at", &path)?,
        };
        let (tag, fingerprint) = (base.tag.as_deref(), String::new());
        let source = Source { kind, name, path, tag, fingerprint };
        Ok(Source { fingerprint: source.measure()?, ..source })
    }

    fn measure(&self) -> Result<String, Error> {
        let measured = match (self.kind, self.path.is_dir()) {
            (BaseKind::Registry, _) => Ok(String::new()),
            (BaseKind::Folder, true) => return folder::fingerprint(&self.path),
            (BaseKind::Folder, false) => Err(invalid("it is not a folder")),
            (BaseKind::Oci, true) => Layout::new(&self.path).choose(self.tag).map(|it| it.id),
            // A pipe could not be read a second time.
            _ if !self.path.is_file() => Err(invalid("it is not a regular file")),
            _ => return digest::of_file(&self.path).map(|(digest, _)| digest),
        };
        measured.map_err(|cause| self.explain(cause))
    }

    /// Fills `tree`, and makes it a system that `user`, or else the source's own, can run in.
    pub(super) fn unpack(
        &self,
        user: Option<[u32; 2]>,
        tree: &Tree,
        work: &Path,
        steps: &Steps,
    ) -> Result<Inherited, Error> {
        let staging = work.join("oci");
        if self.kind == BaseKind::Registry {
            steps.begin(&format!("Downloading {}", self.name), None);
            oci::pull(self.name, &staging)?;
        }
        steps.begin(&format!("Unpacking {}", self.name), None);
        let unpacked = Unpacker::new(tree).and_then(|mut unpacker| {
            let settings = self.feed(&mut unpacker, &staging, steps)?;
            Ok((settings, unpacker.into_owners()))
        });
        let (settings, owners) = unpacked.map_err(|cause| self.explain(cause))?;
        files::remove(&staging)?;
        // Or the disk would be stored under the key of other content.
        if self.measure()? != self.fingerprint {
            return Err(self.explain(invalid("it changed during the build")));
        }

        steps.begin("Setting up the system", None);
        system::complete_foreign(tree)?;
        let mut inherited = accounts::settle(tree, &owners, user, &settings.user)
            .map_err(|cause| self.explain(cause))?;
        inherited.env.extend(settings.env);
        Ok(inherited)
    }

    fn feed(
        &self,
        unpacker: &mut Unpacker,
        staging: &Path,
        steps: &Steps,
    ) -> io::Result<RunSettings> {
        let read_into = |unpacker: &mut Unpacker| {
            unpacker.archive(&mut compression::decoded(File::open(&self.path)?)?)
        };
        let layout = match self.kind {
            BaseKind::Folder if staging.starts_with(&self.path) => {
                return Err(invalid("it holds the store, so it would be copied into itself"));
            }
            BaseKind::Folder => {
                return folder::copy(&self.path, unpacker).map(|()| RunSettings::default());
            }
            BaseKind::Tar => return read_into(unpacker).map(|()| RunSettings::default()),
            BaseKind::Oci if self.path.is_dir() => Layout::new(&self.path),
            BaseKind::Oci => {
                read_into(&mut Unpacker::new(&Tree::new(staging.into()))?)?;
                Layout::new(staging)
            }
            BaseKind::Registry => Layout::new(staging),
        };
        layout.unpack(layout.choose(self.tag)?, unpacker, steps)
    }

    fn explain(&self, cause: io::Error) -> Error {
        let action = format!("build from {}", self.path.display());
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::DiskFull { action },
            _ => Error::Build { action, detail: cause.to_string() },
        }
    }
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.into())
}

/// Says which part of the source an error is about.
fn within(part: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{part}: {cause}"))
}

/// Reads a file that describes a source. Registries hold manifests to the same size.
fn read_small(file: File) -> io::Result<Vec<u8>> {
    const MAX_BYTES: u64 = 4 << 20;
    let mut bytes = Vec::new();
    io::copy(&mut io::Read::take(file, MAX_BYTES + 1), &mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES { Err(invalid("it is larger than 4 MiB")) } else { Ok(bytes) }
}
