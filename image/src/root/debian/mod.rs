//! Gets packages from Debian's archive on any Linux host.
//!
//! `ferroday-cage` knows the archive's address and keys, verifies its signed lists and resolves
//! dependencies. The lists give each package's SHA-256, so no mirror or proxy need be trusted.

mod lists;
mod package;

use std::fs;
use std::path::{Path, PathBuf};

use ferroday_cage::provision::debian::{Debian, DebianBuilder, DebianError, Plan, Repository};

use self::lists::{LOCAL_MIRROR, Lists};
pub(crate) use self::package::unpack;
use crate::error::{Context, Error};
use crate::host::{files, tools};
use crate::progress::Steps;
use crate::root::download::{Downloader, Registry, Wanted, setting, without_logins};
use crate::root::tree::Tree;

const DEBIAN: Registry = Registry {
    action: "fetch the Debian packages",
    advice: "Set http_proxy for a proxy, or ONCEVM_DEBIAN_MIRROR for another mirror",
};
const BACKPORTS: &str = "-backports";
const ARCHITECTURE: &str = "amd64";
const KEYRING_PACKAGE: &str = "debian-archive-keyring";
const KEYRING_FILE: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
/// These get their fixes directly, and have no suites of updates.
const ROLLING_SUITES: [&str; 2] = ["sid", "unstable"];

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
        let (suite, has_backports) =
            (suite.trim_end_matches(BACKPORTS), suite.ends_with(BACKPORTS));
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

    /// Downloads those of `names` and their dependencies that `is_wanted` selects, sorted by name.
    /// The dependencies in `without` are left out, with those that only they need.
    pub(crate) fn download(
        &self,
        (names, without): (&[&str], &[String]),
        is_wanted: impl Fn(&str) -> bool,
        (label, steps): (&str, &Steps),
    ) -> Result<Vec<PathBuf>, Error> {
        // The resolver adds the essential packages of its first repository, so that one has none.
        let without = without.iter().map(String::as_str).filter(|it| !names.contains(it));
        let without = Vec::from_iter(without);
        let lists = self.lists.with_stand_ins(&without);
        let mut builder = builder(&self.suite, &lists).include(names.iter().copied());
        builder = builder.mirror(LOCAL_MIRROR).trust_unsigned(true);
        // It also adds apt. The second would bring all of Perl, to do what we do ourselves.
        builder = builder.exclude(["apt", "usrmerge"].into_iter().filter(|it| !names.contains(it)));
        for (suite, mirror) in self.suites() {
            let repository = Repository::builder(&suite).name(&suite).mirror(mirror);
            let repository = repository.keyring(&self.keyring).allow_stale_release(is_frozen());
            builder = builder.repository(repository.build().map_err(failed)?);
        }
        let plan = resolve(builder, &lists)?;
        let packages = wanted(&plan, |name| is_wanted(name) && !without.contains(&name));
        steps.begin(label, (packages.len() > 1).then_some(packages.len() as u64));
        self.lists.downloader.packages(&packages, Some(steps))
    }

    /// Removes all that it has downloaded.
    pub(crate) fn remove(self) -> Result<(), Error> {
        files::remove(&self.dir)
    }

    fn suites(&self) -> Vec<(String, String)> {
        let Self { suite, mirror, .. } = self;
        let mut suites = vec![(suite.clone(), mirror.clone())];
        if !ROLLING_SUITES.contains(&suite.as_str()) {
            let security = setting("ONCEVM_DEBIAN_SECURITY_MIRROR");
            let security = security.unwrap_or_else(|| format!("{mirror}-security"));
            suites.push((format!("{suite}-updates"), mirror.clone()));
            suites.push((format!("{suite}-security"), security));
        }
        suites.extend(self.has_backports.then(|| (format!("{suite}{BACKPORTS}"), mirror.clone())));
        suites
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
