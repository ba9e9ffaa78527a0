//! Go modules: a module cache for `go`, and compiled packages for the image's own compile step.

mod request;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub(super) use request::Wanted;

use super::guest::{Step, command};
use super::staging::{MOUNT_POINT, Staging, Usage, name_of};
use crate::Error;
use crate::error::Context;
use crate::host::files;
use crate::recipe::version_numbers;

const COMPILER: &str = include_str!("../../../installers/guest_go.sh");
const HOST_GO: &str = "go";
/// Go 1.17 is the first version that prunes the module graph. Any later `go` can read this.
const HEADER: &str = "module oncevm.invalid/packages\ngo 1.17\n";
/// Only a proxy is contacted, so a module path is never used as an address, and no module can
/// start another toolchain, a version control program or a C compiler.
const SETTINGS: [(&str, &str); 10] = [
    ("GONOPROXY", "none"),
    ("GOVCS", "*:off"),
    ("GOTOOLCHAIN", "local"),
    ("GOWORK", "off"),
    ("GO111MODULE", "on"),
    ("GOFLAGS", "-mod=mod -modcacherw"),
    ("GOCACHEPROG", ""),
    ("CGO_ENABLED", "0"),
    ("GOOS", "linux"),
    ("GOARCH", "amd64"),
];

pub(super) fn install(wanted: &Wanted, version: &str, staging: &Staging) -> Result<Usage, Error> {
    let patterns: Vec<_> = wanted.direct.iter().map(|path| format!("{path}/...")).collect();
    download(wanted, &patterns, version, staging)?;
    trim_cache(staging)?;
    let module = staging.volume.create_dir("module")?;
    for file in ["go.mod", "go.sum"] {
        let path = staging.dir("client")?.join(file);
        if path.exists() {
            fs::rename(&path, module.join(file)).context("move", &path)?;
        }
    }
    if !patterns.is_empty() {
        let step = command(&["sh", "-c", COMPILER, "sh", MOUNT_POINT, version], patterns);
        staging.run_in_guest(Step {
            label: "Compiling the modules",
            input: staging.volume.path(),
            command: step,
            needs_compiler: false,
        })?;
    }
    // The host has asked the checksum database, which a guest cannot reach.
    let env = [("GOMODCACHE", format!("{MOUNT_POINT}/mod")), ("GOSUMDB", "off".into())];
    Ok(Usage { env: env.map(|(name, value)| (name.into(), value)).into(), ..Usage::default() })
}

fn download(
    wanted: &Wanted,
    patterns: &[String],
    version: &str,
    staging: &Staging,
) -> Result<(), Error> {
    let lines: String = wanted.directives.iter().map(|line| format!("{line}\n")).collect();
    staging.write("go.mod", &format!("{HEADER}{lines}"))?;
    let setting =
        staging.download("go", client(HOST_GO.as_ref(), staging)?.args(["env", "GOPROXY"]))?;
    let Some(proxies) = proxies(setting.last().map_or("", String::as_str)) else {
        let problem = "Go modules come only from a module proxy, and GOPROXY names none".into();
        return Err(Error::Host { problem });
    };
    let program = newer_go(version, &proxies, staging)?;
    let go = |words: &[&str], arguments: &[String]| {
        let mut go = client(&program, staging)?;
        staging.download("go", go.env("GOPROXY", &proxies).args(words).args(arguments)).map(drop)
    };
    if !wanted.named.is_empty() {
        let named = wanted.named.iter().map(|(path, version)| format!("{path}@{version}"));
        go(&["get", "--"], &Vec::from_iter(named))?;
    }
    go(&["mod", "download"], &[])?;
    if !patterns.is_empty() {
        // This adds the modules that packages below the named ones import. The tags make an older
        // `go` read the files that are for the image's.
        let tags =
            Vec::from_iter((1..=version_numbers(version)[1]).map(|minor| format!("go1.{minor}")));
        go(&["list", "-e", "-deps", "-tags", &tags.join(","), "-f={{\"\"}}", "--"], patterns)?;
    }
    Ok(())
}

/// From 1.21 on, a `go` refuses modules for a later one. It can fetch the image's own release from
/// the proxy, checked against Go's checksum database. If it cannot, many modules still work with it.
fn newer_go(version: &str, proxies: &str, staging: &Staging) -> Result<PathBuf, Error> {
    let mut go = client(HOST_GO.as_ref(), staging)?;
    go.env("GOTOOLCHAIN", format!("go{version}")).env("GOPROXY", proxies);
    go.env("GOMODCACHE", staging.dir("toolchain")?).args(["env", "GOROOT"]);
    let own =
        staging.download("go", client(HOST_GO.as_ref(), staging)?.args(["env", "GOVERSION"]))?;
    let own = version_numbers(own.last().map_or("", |it| it.trim_start_matches("go")));
    let is_too_old = own >= vec![1, 21] && own < version_numbers(version);
    let outcome = is_too_old.then(|| staging.try_client("go", &mut go).ok()).flatten();
    let root = outcome.filter(|it| it.succeeded).and_then(|mut it| it.lines.pop());
    Ok(root.map_or(HOST_GO.into(), |root| Path::new(&root).join("bin/go")))
}

fn client(program: &Path, staging: &Staging) -> Result<Command, Error> {
    let mut go = staging.client_at(HOST_GO, program)?;
    go.envs(SETTINGS).env("GOCACHE", staging.dir("go-cache")?);
    go.env("GOMODCACHE", staging.volume.create_dir("mod")?);
    Ok(go)
}

/// A GOPROXY without `direct`, if anything is left.
pub(super) fn proxies(setting: &str) -> Option<String> {
    let entries = setting.split_inclusive([',', '|']);
    let is_proxy = |entry: &&str| entry.trim_matches([',', '|', ' ']) != "direct";
    let kept: String = entries.filter(is_proxy).collect();
    let kept = kept.trim_end_matches([',', '|']);
    (!kept.is_empty() && kept != "off").then(|| kept.into())
}

/// Removes archives, which are already unpacked, and files that differ between downloads.
fn trim_cache(staging: &Staging) -> Result<(), Error> {
    let downloads = staging.volume.create_dir("mod/cache/download")?;
    files::remove(&downloads.join("sumdb"))?;
    let mut unneeded = Vec::new();
    files::walk(&downloads, &mut |path, metadata| {
        if metadata.is_file() && [".zip", ".lock"].iter().any(|it| name_of(path).ends_with(it)) {
            unneeded.push(path.to_owned());
        }
        Ok(())
    })?;
    unneeded.iter().try_for_each(|path| files::remove(path))
}
