//! Reads a channel's index, and chooses the packages.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Display;
use std::io::Read;

use rattler_conda_types::{
    GenericVirtualPackage, MatchSpec, PackageRecord, ParseStrictness, RepoDataRecord,
};
use rattler_solve::resolvo::Solver;
use rattler_solve::{SolverImpl, SolverTask};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::CONDA_FORGE;
use crate::Error;
use crate::root::download::{Downloader, without_logins};
use crate::root::foreign::compression::decoded;

const SUBDIRS: [&str; 2] = ["linux-64", "noarch"];
const MAX_INDEX_BYTES: u64 = 2 << 30;

/// Records by file name. There are over a million, so only those that may be needed are parsed.
#[derive(Deserialize)]
struct Index<'a> {
    #[serde(borrow, default)]
    packages: HashMap<Cow<'a, str>, &'a RawValue>,
    #[serde(borrow, default, rename = "packages.conda")]
    conda_packages: HashMap<Cow<'a, str>, &'a RawValue>,
}

/// The packages that satisfy `specs`, each after its dependencies.
pub(super) fn solve(
    specs: &[String],
    glibc: &str,
    channel: &str,
    downloader: &Downloader,
) -> Result<Vec<RepoDataRecord>, Error> {
    let available = reachable_records(specs, channel, downloader)?;
    let mut task = SolverTask::from_iter([&available]);
    for spec in specs {
        task.specs.push(parse_spec(spec).map_err(failed)?);
    }
    for (name, version) in [("__unix", "0"), ("__linux", "6.12"), ("__glibc", glibc)] {
        task.virtual_packages.push(GenericVirtualPackage {
            name: name.parse().map_err(failed)?,
            version: version.parse().map_err(failed)?,
            build_string: "0".parse().map_err(failed)?,
        });
    }
    let mut records = Solver.solve(task).map_err(failed)?.records;
    // The order decides which of two packages' files stays, so it must not vary.
    records.sort_by(|a, b| a.url.cmp(&b.url));
    Ok(PackageRecord::sort_topologically(records))
}

fn parse_spec(spec: &str) -> Result<MatchSpec, String> {
    MatchSpec::from_str(spec, ParseStrictness::Lenient)
        .map_err(|error| format!("{spec:?}: {error}"))
}

/// Every release of the packages that `specs` name, and of all that those may depend on.
fn reachable_records(
    specs: &[String],
    channel: &str,
    downloader: &Downloader,
) -> Result<Vec<RepoDataRecord>, Error> {
    let texts = SUBDIRS.iter().map(|subdir| download(&format!("{channel}/{subdir}"), downloader));
    let texts = texts.collect::<Result<Vec<_>, _>>()?;
    let mut by_name: HashMap<String, Vec<_>> = HashMap::new();
    for (subdir, text) in SUBDIRS.iter().zip(&texts) {
        let Index { packages, conda_packages } = serde_json::from_slice(text).map_err(failed)?;
        for (file, record) in packages.into_iter().chain(conda_packages) {
            // A file is named NAME-VERSION-BUILD.
            let name = file.rsplitn(3, '-').last().unwrap_or_default().to_owned();
            by_name.entry(name).or_default().push((subdir, file, record));
        }
    }
    let (mut pending, mut records) =
        (Vec::from_iter(specs.iter().map(|it| name_in(it))), Vec::new());
    while let Some(name) = pending.pop() {
        for (subdir, file, record) in by_name.remove(&name).unwrap_or_default() {
            let package_record = serde_json::from_str::<PackageRecord>(record.get()).ok();
            // A few old records are malformed, or cannot be verified.
            let Some(package_record) = package_record.filter(|it| it.sha256.is_some()) else {
                continue;
            };
            let names = package_record.depends.iter().map(|it| name_in(it));
            pending.extend(names.filter(|name| by_name.contains_key(name)));
            records.push(RepoDataRecord {
                package_record,
                identifier: file.parse().map_err(failed)?,
                url: format!("{channel}/{subdir}/{file}").parse().map_err(failed)?,
                channel: None,
            });
        }
    }
    records.sort_by(|a, b| a.url.cmp(&b.url));
    Ok(records)
}

fn download(dir: &str, downloader: &Downloader) -> Result<Vec<u8>, Error> {
    let url = format!("{dir}/repodata.json.zst");
    let missing = || failed(format!("{url} is missing. {}", CONDA_FORGE.advice));
    let (file, mut text) = (downloader.list(&url)?.ok_or_else(missing)?, Vec::new());
    decoded(file).and_then(|it| it.take(MAX_INDEX_BYTES).read_to_end(&mut text)).map_err(failed)?;
    Ok(text)
}

fn name_in(spec: &str) -> String {
    let is_in_name = |it: &char| it.is_ascii_alphanumeric() || "-_.".contains(*it);
    spec.trim_start().chars().take_while(is_in_name).collect::<String>().to_ascii_lowercase()
}

fn failed(cause: impl Display) -> Error {
    Error::Build { action: CONDA_FORGE.action.into(), detail: without_logins(&cause.to_string()) }
}
