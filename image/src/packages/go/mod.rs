//! Go modules: a module cache for `go`, and compiled packages for the image's own compile step.

mod request;

use std::fs;
use std::process::Command;

pub(super) use request::Wanted;

use super::ecosystem::numbers;
use super::guest::{Step, command};
use super::site::{Site, name_of};
use super::{MOUNT_POINT, Usage};
use crate::Error;
use crate::error::Context;
use crate::host::files;

const COMPILER: &str = include_str!("../../../installers/guest_go.sh");
/// The first release that leaves out what no package needs. Any `go` since can read this.
const HEADER: &str = "module oncevm.invalid/packages\ngo 1.17\n";
/// Nothing but a proxy is asked, so a module's name is never an address, and no other toolchain,
/// version control program or C compiler is started.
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

pub(super) fn install(wanted: &Wanted, version: &str, site: &Site) -> Result<Usage, Error> {
    let patterns: Vec<_> = wanted.direct.iter().map(|path| format!("{path}/...")).collect();
    download(wanted, &patterns, version, site)?;
    trim_cache(site)?;
    let module = site.volume.create_folder("module")?;
    for file in ["go.mod", "go.sum"] {
        let path = site.folder("client")?.join(file);
        if path.exists() {
            fs::rename(&path, module.join(file)).context("move", &path)?;
        }
    }
    if !patterns.is_empty() {
        site.in_guest(Step {
            label: "Compiling the modules",
            input: site.volume.path(),
            command: command(&["sh", "-c", COMPILER, "sh", MOUNT_POINT, version], patterns),
            output: &site.volume,
            kept: "",
        })?;
    }
    // The host has asked the checksum database, which a guest cannot reach.
    let env = [("GOMODCACHE", format!("{MOUNT_POINT}/mod")), ("GOSUMDB", "off".into())];
    Ok(Usage { env: env.map(|(name, value)| (name.into(), value)).into(), ..Usage::default() })
}

fn download(wanted: &Wanted, patterns: &[String], version: &str, site: &Site) -> Result<(), Error> {
    let lines: String = wanted.directives.iter().map(|line| format!("{line}\n")).collect();
    site.write("go.mod", &format!("{HEADER}{lines}"))?;
    let setting = site.download("go", client(site)?.args(["env", "GOPROXY"]))?;
    let Some(proxies) = proxies(setting.last().map_or("", String::as_str)) else {
        let problem = "Go modules come only from a module proxy, and GOPROXY names none".into();
        return Err(Error::Host { problem });
    };
    let go = |words: &[&str], arguments: &[String]| {
        let mut go = client(site)?;
        site.download("go", go.env("GOPROXY", &proxies).args(words).args(arguments)).map(drop)
    };
    if !wanted.named.is_empty() {
        let named = wanted.named.iter().map(|(path, version)| format!("{path}@{version}"));
        go(&["get", "--"], &Vec::from_iter(named))?;
    }
    go(&["mod", "download"], &[])?;
    if !patterns.is_empty() {
        // This adds the modules that packages below the named ones import. The tags make an older
        // `go` read the files that are for the image's.
        let tags = Vec::from_iter((1..=numbers(version)[1]).map(|minor| format!("go1.{minor}")));
        go(&["list", "-e", "-deps", "-tags", &tags.join(","), "-f={{\"\"}}", "--"], patterns)?;
    }
    Ok(())
}

fn client(site: &Site) -> Result<Command, Error> {
    let mut go = site.client(("go", "golang-go"))?;
    go.envs(SETTINGS).env("GOCACHE", site.folder("go-cache")?);
    go.env("GOMODCACHE", site.volume.create_folder("mod")?);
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

/// The archives are unpacked beside them, and the rest differs from one download to the next.
fn trim_cache(site: &Site) -> Result<(), Error> {
    let downloads = site.volume.create_folder("mod/cache/download")?;
    files::remove(&downloads.join("sumdb"))?;
    let mut spare = Vec::new();
    files::walk(&downloads, &mut |path, metadata| {
        if metadata.is_file() && [".zip", ".lock"].iter().any(|it| name_of(path).ends_with(it)) {
            spare.push(path.to_owned());
        }
        Ok(())
    })?;
    spare.iter().try_for_each(|path| files::remove(path))
}
