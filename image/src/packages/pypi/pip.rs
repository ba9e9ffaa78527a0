//! Runs the host's pip, targeting the guest's Python.

use std::collections::BTreeSet;
use std::path::Path;

use super::requirement::Requirement;
use crate::Error;
use crate::host::files;
use crate::host::tools::{self, Tool};
use crate::packages::client::Outcome;
use crate::packages::staging::Staging;
use crate::recipe::version_numbers;

const DRIVER: &str = include_str!("../../../installers/host_pip.py");
const PYTHON: Tool = "python3";
const OPTIONS: &str = "install --quiet --no-input --no-cache-dir --disable-pip-version-check \
    --implementation=cp --no-binary=:none: --no-compile --no-user --ignore-installed \
    --no-warn-script-location --no-warn-conflicts";
/// The legacy aliases of the `manylinux_2_N` tags.
const OLD_TAGS: [(u8, &str); 3] = [(17, "manylinux2014"), (12, "manylinux2010"), (5, "manylinux1")];

/// What one run of pip installs.
#[derive(Default)]
pub(super) struct Selection {
    pub(super) requirements: Vec<Requirement>,
    pub(super) constraints: Vec<Requirement>,
    /// Whether they come from a lock, which may have overridden what a package depends on.
    pub(super) is_complete: bool,
}

pub(super) struct Pip<'a> {
    pub(super) staging: &'a Staging<'a>,
    pub(super) python: &'a str,
    pub(super) glibc: &'a str,
    /// The requester's options for preferring wheels to newer source distributions.
    pub(super) options: &'a BTreeSet<String>,
}

impl Pip<'_> {
    /// Unpacks wheels into `target`. `links` is an HTML index of the wheels that we built. If pip
    /// selects a source distribution, it leaves that in `source` and succeeds without installing.
    pub(super) fn install(
        &self,
        wanted: &Selection,
        links: &str,
        source: &Path,
        target: &Path,
    ) -> Result<Outcome, Error> {
        let staging = self.staging;
        let write = |name, list: &[Requirement]| {
            staging.write(name, &String::from_iter(list.iter().map(|it| format!("{it}\n"))))
        };
        let mut pip = staging.client(PYTHON)?;
        pip.arg(staging.write("host_pip.py", DRIVER)?);
        pip.arg(&staging.work).arg(self.python).arg(source);
        pip.args(OPTIONS.split_whitespace()).args(self.options);
        pip.args(["--python-version", self.python]);
        pip.args(platforms(self.glibc).iter().map(|tag| format!("--platform={tag}_x86_64")));
        pip.arg("--requirement").arg(write("requirements.txt", &wanted.requirements)?);
        pip.arg("--constraint").arg(write("constraints.txt", &wanted.constraints)?);
        pip.args(wanted.is_complete.then_some("--no-deps"));
        pip.arg("--find-links").arg(staging.write("built.html", links)?);
        pip.arg("--target").arg(target);
        pip.env("PIP_REQUIRE_VIRTUALENV", "0").env("PIP_ROOT_USER_ACTION", "ignore");

        let outcome = staging.try_client("pip", &mut pip)?;
        if outcome.lines.last().is_some_and(|line| line.ends_with("No module named 'pip'")) {
            return Err(tools::lacking(vec!["py:pip"]));
        }
        // A pip that stopped at a source has left its downloads there.
        files::remove(&staging.dir("tmp")?)?;
        Ok(outcome)
    }
}

/// Platform tags, most preferred first. pip does not derive the older compatible tags itself.
fn platforms(glibc: &str) -> Vec<String> {
    let mut tags = Vec::new();
    for minor in (5..=version_numbers(glibc)[1]).rev() {
        tags.push(format!("manylinux_2_{minor}"));
        tags.extend(OLD_TAGS.iter().filter(|old| old.0 == minor).map(|old| old.1.to_owned()));
    }
    tags.push("linux".into());
    tags
}
