//! Lets pip choose among wheels and source distributions alike, as `pip install` does.
//!
//! pip must build a source distribution to learn its dependencies. We stop it at that point, build
//! the wheel in a VM, and rerun pip, which prefers that wheel to the same release's source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::pip::{Pip, Selection};
use super::source::{Source, Wheel};
use crate::Error;
use crate::host::files;

/// Each costs a VM and another run of pip.
const MAX_SOURCE_BUILDS: usize = 12;

pub(super) struct Resolver<'a> {
    pub(super) pip: Pip<'a>,
    /// By the source's file name. `None` while its build is under way.
    built: BTreeMap<String, Option<Wheel>>,
}

impl<'a> Resolver<'a> {
    pub(super) fn new(pip: Pip<'a>) -> Self {
        Self { pip, built: BTreeMap::new() }
    }

    /// Unpacks `wanted` and their dependencies into `target`. Errors name `client` as what failed.
    pub(super) fn install(
        &mut self,
        mut wanted: Selection,
        target: &Path,
        client: &str,
    ) -> Result<(), Error> {
        let (staging, mut offered) = (self.pip.staging, BTreeSet::new());
        loop {
            let dir = staging.dir(&format!("source-{}", self.built.len()))?;
            let outcome = self.pip.install(&wanted, &self.links(), &dir, target)?;
            if !outcome.succeeded {
                return Err(staging.failure(client, &outcome));
            }
            let Some(source) = Source::read_from(&dir) else { return Ok(()) };
            let wheel = self.wheel_of(&source)?;
            files::remove(&dir)?;
            if !offered.insert(source.file.clone()) {
                let problem =
                    format!("its wheel, {}, is for another release or machine", wheel.file);
                return Err(source.request_error(staging, &problem));
            }
            // The source matched the requester's hashes, so the wheel built from it is accepted
            // too.
            for requirement in wanted.requirements.iter_mut().chain(&mut wanted.constraints) {
                if requirement.name == source.project && !requirement.hashes.is_empty() {
                    requirement.hashes.insert(format!("sha256:{}", wheel.sha256));
                }
            }
        }
    }

    fn wheel_of(&mut self, source: &Source) -> Result<Wheel, Error> {
        let staging = self.pip.staging;
        match self.built.get(&source.file) {
            Some(Some(wheel)) => return Ok(wheel.clone()),
            Some(None) => {
                return Err(
                    source.request_error(staging, "it is one of its own build dependencies")
                );
            }
            None if self.built.len() >= MAX_SOURCE_BUILDS => {
                let problem = format!("{MAX_SOURCE_BUILDS} others have been built from source");
                return Err(source.request_error(staging, &problem));
            }
            None => self.built.insert(source.file.clone(), None),
        };
        let wheel = source.build(staging, &mut |requirements, target, client| {
            self.install(Selection { requirements, ..Selection::default() }, target, client)
        })?;
        self.built.insert(source.file.clone(), Some(wheel.clone()));
        Ok(wheel)
    }

    /// In hash-checking mode pip prefers links that carry a hash, so a plain directory won't do.
    fn links(&self) -> String {
        let link = |Wheel { file, sha256 }: &Wheel| {
            format!("<a href=\"../wheels/{file}#sha256={sha256}\">{file}</a>\n")
        };
        format!("<!DOCTYPE html>\n{}", String::from_iter(self.built.values().flatten().map(link)))
    }
}
