//! Gets packages from Debian's archive on any Linux host.
//!
//! `ferroday-cage` knows the archive's address and keys, verifies its signed lists and resolves
//! dependencies. The lists give each package's SHA-256, so no mirror or proxy need be trusted.

mod lists;
mod package;
mod sources;

use std::fs;
use std::path::{Path, PathBuf};

use ferroday_cage::provision::debian::{Debian, DebianBuilder, DebianError, Plan, Repository};

use self::lists::{LOCAL_MIRROR, Lists};
pub(crate) use self::package::unpack;
pub(super) use self::sources::sources;
use self::sources::{KEYRING_FILE, split_backports, suites};
use crate::error::{Context, Error};
use crate::host::{files, tools};
use crate::progress::Steps;
use crate::root::download::{Downloader, Registry, Wanted, setting, without_logins};
use crate::root::tree::Tree;

const DEBIAN: Registry = Registry {
    action: "fetch the Debian packages",
    advice: "Set http_proxy for a proxy, or ONCEVM_DEBIAN_MIRROR for another mirror",
};
const ARCHITECTURE: &str = "amd64";
const KEYRING_PACKAGE: &str = "debian-archive-keyring";

/// One of Debian's releases with its updates, on a mirror.
pub(crate) struct Archive {
    suite: String,
    has_backports: bool,
    mirror: String,
    keyring: PathBuf,
    dir: PathBuf,
    lists: Lists,
}

impl Archive {
    /// It keeps its files under `work`.
    pub(crate) fn open(suite: &str, work: &Path, steps: &Steps) -> Result<Self, Error> {
        tools::require(&[tools::CURL])?;
        steps.begin("Fetching Debian's package lists", None);
        let dir = work.join("debian");
        fs::create_dir(&dir).context("create", &dir)?;
        let lists = Lists::new(Downloader::new(&dir, DEBIAN));
        let (suite, has_backports) = split_backports(suite);
        let mut builder = builder(suite, &lists).include([KEYRING_PACKAGE]);
        if let Some(mirror) = setting("ONCEVM_DEBIAN_MIRROR") {
            builder = builder.mirror(mirror);
        }
        let own_keyring = setting("ONCEVM_DEBIAN_KEYRING").map(PathBuf::from);
        if let Some(keyring) = &own_keyring {
            builder = builder.keyring(keyring);
        }
        let plan = resolve(builder, &lists)?;
        let keyring = match own_keyring {
            Some(keyring) => keyring,
            // The updates need their keys in a file. This one is signed for, and always current.
            None => {
                let tree = Tree::new(dir.join("keyring"));
                for file in
                    lists.downloader.packages(&wanted(&plan, |it| it == KEYRING_PACKAGE), None)?
                {
                    unpack(&file, &tree)?;
                }
                tree.resolve(KEYRING_FILE)?
            }
        };
        let mirror = plan.archives[0].mirror.clone();
        Ok(Self { suite: suite.into(), has_backports, mirror, keyring, dir, lists })
    }

    /// Downloads `names`, the essential packages that all others may assume, and their dependencies.
    pub(super) fn download_with_essentials(
        &self,
        names: &[&str],
        step: (&str, &Steps),
    ) -> Result<Vec<PathBuf>, Error> {
        let builder = builder(&self.suite, &self.lists).mirror(&self.mirror).keyring(&self.keyring);
        let plan = self.resolve_in(&self.suites()[1..], builder, names)?;
        self.fetch(&wanted(&plan, |_| true), step)
    }

    /// Downloads those of `names` and their dependencies that `is_wanted` selects, sorted by name.
    /// The dependencies in `without` are left out, with those that only they need.
    pub(crate) fn download(
        &self,
        (names, without): (&[&str], &[String]),
        is_wanted: impl Fn(&str) -> bool,
        step: (&str, &Steps),
    ) -> Result<Vec<PathBuf>, Error> {
        // The resolver adds the essential packages of its first repository, so that one has none.
        let without = without.iter().map(String::as_str).filter(|it| !names.contains(it));
        let without = Vec::from_iter(without);
        let lists = self.lists.with_stand_ins(&without);
        let builder = builder(&self.suite, &lists).mirror(LOCAL_MIRROR).trust_unsigned(true);
        let plan = self.resolve_in(&self.suites(), builder, names)?;
        self.fetch(&wanted(&plan, |name| is_wanted(name) && !without.contains(&name)), step)
    }

    /// `suites` come after the builder's own repository.
    fn resolve_in(
        &self,
        suites: &[(String, String)],
        mut builder: DebianBuilder,
        names: &[&str],
    ) -> Result<Plan, Error> {
        builder = builder.include(names.iter().copied());
        // It also adds apt. The second would bring all of Perl, to do what we do ourselves.
        builder = builder.exclude(["apt", "usrmerge"].into_iter().filter(|it| !names.contains(it)));
        for (suite, mirror) in suites {
            let repository = Repository::builder(suite).name(suite).mirror(mirror);
            let repository = repository.keyring(&self.keyring).allow_stale_release(is_frozen());
            builder = builder.repository(repository.build().map_err(failed)?);
        }
        resolve(builder, &self.lists)
    }

    fn fetch(
        &self,
        packages: &[Wanted],
        (label, steps): (&str, &Steps),
    ) -> Result<Vec<PathBuf>, Error> {
        steps.begin(label, (packages.len() > 1).then_some(packages.len() as u64));
        self.lists.downloader.packages(packages, Some(steps))
    }

    fn suites(&self) -> Vec<(String, String)> {
        let security = setting("ONCEVM_DEBIAN_SECURITY_MIRROR");
        suites(&self.suite, self.has_backports, &self.mirror, security)
    }

    /// Removes all that it has downloaded.
    pub(crate) fn remove(self) -> Result<(), Error> {
        files::remove(&self.dir)
    }
}

/// Whether the user accepts lists that have expired, as those of a copy of some day's archive have.
fn is_frozen() -> bool {
    setting("ONCEVM_DEBIAN_FROZEN").is_some_and(|value| value == "1")
}

fn builder(suite: &str, lists: &Lists) -> DebianBuilder {
    let builder = Debian::builder(suite).architecture(ARCHITECTURE).fetcher(lists.clone());
    builder.allow_stale_release(is_frozen())
}

fn resolve(builder: DebianBuilder, lists: &Lists) -> Result<Plan, Error> {
    let plan = builder.build().and_then(|mut debian| debian.resolve());
    plan.map_err(|error| lists.take_failure().unwrap_or_else(|| failed(error)))
}

fn failed(error: DebianError) -> Error {
    let mut detail = without_logins(&ferroday_cage::ErrorChain::new(&error).to_string());
    if detail.contains("release expired") {
        detail +=
            ". Check the clock, or for a mirror that is not updated, set ONCEVM_DEBIAN_FROZEN=1";
    }
    Error::Build { action: DEBIAN.action.into(), detail }
}

fn wanted(plan: &Plan, is_wanted: impl Fn(&str) -> bool) -> Vec<Wanted> {
    let packages = plan.packages.iter().filter(|package| is_wanted(&package.name));
    Vec::from_iter(packages.map(|package| Wanted {
        url: format!("{}/{}", plan.archives[package.archive].mirror, package.filename),
        sha256: package.sha256.clone(),
    }))
}
