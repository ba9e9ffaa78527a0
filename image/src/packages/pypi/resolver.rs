//! Lets pip choose among wheels and source distributions alike, as `pip install` does.
//!
//! pip must build a source to learn what it depends on. It is stopped there, a VM builds the wheel,
//! and pip starts again with that wheel on offer, which it prefers to the same release's source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::pip::Pip;
use super::requirement::Requirement;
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

    /// Unpacks `wanted` and all that they need into `target`. A failure is told as `client`'s.
    pub(super) fn install(
        &mut self,
        mut wanted: Vec<Requirement>,
        target: &Path,
        client: &str,
    ) -> Result<(), Error> {
        let (site, mut offered) = (self.pip.site, BTreeSet::new());
        loop {
            let folder = site.folder(&format!("source-{}", self.built.len()))?;
            let outcome = self.pip.install(&wanted, &self.links(), &folder, target)?;
            if !outcome.succeeded {
                return Err(site.failure(client, &outcome));
            }
            let Some(source) = Source::left_in(&folder) else { return Ok(()) };
            let wheel = self.wheel_of(&source)?;
            files::remove(&folder)?;
            if !offered.insert(source.file.clone()) {
                let problem =
                    format!("its wheel, {}, is for another release or machine", wheel.file);
                return Err(source.refusal(site, &problem));
            }
            // The source has matched the requester's hashes, and vouches for the wheel.
            for requirement in &mut wanted {
                if requirement.name == source.project && !requirement.hashes.is_empty() {
                    requirement.hashes.insert(format!("sha256:{}", wheel.sha256));
                }
            }
        }
    }

    fn wheel_of(&mut self, source: &Source) -> Result<Wheel, Error> {
        let site = self.pip.site;
        match self.built.get(&source.file) {
            Some(Some(wheel)) => return Ok(wheel.clone()),
            Some(None) => return Err(source.refusal(site, "it is among its own build tools")),
            None if self.built.len() >= MAX_SOURCE_BUILDS => {
                let problem = format!("{MAX_SOURCE_BUILDS} others have been built from source");
                return Err(source.refusal(site, &problem));
            }
            None => self.built.insert(source.file.clone(), None),
        };
        let wheel = source.build(self)?;
        self.built.insert(source.file.clone(), Some(wheel.clone()));
        Ok(wheel)
    }

    /// Given hashes, pip prefers a link that shows one of them, so a folder of wheels would not do.
    fn links(&self) -> String {
        let link = |Wheel { file, sha256 }: &Wheel| {
            format!("<a href=\"../wheels/{file}#sha256={sha256}\">{file}</a>\n")
        };
        format!("<!DOCTYPE html>\n{}", String::from_iter(self.built.values().flatten().map(link)))
    }
}
