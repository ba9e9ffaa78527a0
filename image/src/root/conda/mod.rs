//! Adds packages from conda-forge to a root, on any Linux host. None of their scripts runs.
//!
//! The `rattler` crates know the channel's address and solve dependencies. The channel's index is
//! not signed, so it is trusted as far as TLS goes. It gives each package's SHA-256.

mod index;
mod package;

use std::fs;
use std::path::Path;

use rattler_conda_types::{Channel, ChannelConfig};

use super::download::{Downloader, Registry, Wanted, setting};
use super::tree::Tree;
use crate::error::{Context, Error};
use crate::host::files;
use crate::progress::Steps;

const CONDA_FORGE: Registry = Registry {
    action: "fetch the conda packages",
    advice: "Set https_proxy for a proxy, or ONCEVM_CONDA_MIRROR for a mirror of conda-forge",
};

/// `glibc` is the version of the root's C library.
pub(super) fn install(
    specs: &[String],
    glibc: &str,
    tree: &Tree,
    work: &Path,
    steps: &Steps,
) -> Result<(), Error> {
    steps.begin("Fetching conda-forge's index", None);
    let dir = work.join("conda");
    fs::create_dir(&dir).context("create", &dir)?;
    let downloader = Downloader::new(&dir, CONDA_FORGE);
    let channel = setting("ONCEVM_CONDA_MIRROR").unwrap_or_else(|| {
        let config = ChannelConfig::default_with_root_dir(dir.clone());
        Channel::from_name("conda-forge", &config).base_url.as_str().trim_end_matches('/').into()
    });
    let records = index::solve(specs, glibc, &channel, &downloader)?;

    steps.begin("Downloading conda packages", Some(records.len() as u64));
    let wanted = Vec::from_iter(records.iter().map(|record| Wanted {
        url: record.url.to_string(),
        sha256:
            record.package_record.sha256.iter().flatten().map(|it| format!("{it:02x}")).collect(),
    }));
    let archives = downloader.packages(&wanted, Some(steps))?;

    steps.begin("Unpacking conda packages", Some(records.len() as u64));
    let python =
        records.iter().map(|it| &it.package_record).find(|it| it.name.as_normalized() == "python");
    let python = python.and_then(|record| record.version.as_major_minor());
    for (done, (record, archive)) in (1..).zip(records.iter().zip(&archives)) {
        let is_zip = record.url.path().ends_with(".conda");
        let python = python.filter(|_| record.package_record.noarch.is_python());
        package::unpack(archive, is_zip, python, &dir.join("unpacked"), tree)?;
        files::remove(archive)?;
        steps.advance(done);
    }
    files::remove(&dir)
}
