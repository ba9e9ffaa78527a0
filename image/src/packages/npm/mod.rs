//! Node packages, as a `node_modules` that is linked from the guest's root.

mod manifest;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

pub(super) use manifest::Wanted;
use serde_json::{Value, json};

use super::guest::{Step, command};
use super::site::{Site, read_text};
use super::{MOUNT_POINT, Usage};
use crate::Error;
use crate::error::Context;
use crate::host::files;
use manifest::{File, Package};

const GUARD: &str = include_str!("../../../installers/host_npm.js");
const SCRIPT_RUNNER: &str = include_str!("../../../installers/guest_scripts.js");
const EVENTS: [&str; 3] = ["preinstall", "install", "postinstall"];
/// They override the user's. An npm that does not know one ignores it.
const OPTIONS: &str = "--ignore-scripts --no-audit --no-fund --no-update-notifier --no-progress \
    --loglevel=error --no-global --location=project --no-dry-run --package-lock --bin-links \
    --lockfile-version=3 --install-strategy=hoisted --include=dev --include=optional \
    --include=peer --os=linux --cpu=x64 --libc=glibc --allow-git=none --allow-file=none \
    --allow-directory=none --logs-max=0";

pub(super) fn install(wanted: &Wanted, node: &str, site: &Site) -> Result<Usage, Error> {
    let project = site.folder("client")?;
    let mut root = json!(wanted.project());
    let mut options = Vec::new();
    if !wanted.locked.is_empty() {
        // If the user has set this, npm drops the lock's peers.
        options.push("--no-legacy-peer-deps");
        let mut packages = json!(wanted.locked);
        packages[""] = root.clone();
        let lock = json!({"lockfileVersion": 3, "requires": true, "packages": packages});
        site.write("package-lock.json", &lock.to_string())?;
    }
    root["overrides"] = json!(wanted.overrides);
    site.write("package.json", &root.to_string())?;

    // Nothing is unpacked until all of it is known to come from the registry.
    npm(&[&options[..], &["--package-lock-only", "--allow-remote=none"]].concat(), node, site)?;
    let packages = read_lock(&project.join("package-lock.json"), site)?;
    npm(&[&options[..], &["--no-package-lock-only"]].concat(), node, site)?;

    let (installed, modules) = (site.folder("client/node_modules")?, "node_modules");
    // It names the host's registry.
    files::remove(&installed.join(".package-lock.json"))?;
    fs::rename(&installed, site.volume.path().join(modules)).context("move", &installed)?;
    run_scripts(&packages, site)?;
    if !packages.contains_key("node_modules/oncevm") {
        // The link below takes the place of the image's own.
        site.volume.symlink("/node_modules/oncevm", "/usr/local/lib/node_modules/oncevm")?;
    }

    let asked = wanted.root.dependencies.keys().filter(|name| !name.starts_with("@types/"));
    Ok(Usage {
        env: site.env("node_modules/.bin", &[]),
        // Both of Node's loaders look there last, and only one of them reads NODE_PATH.
        links: vec![(format!("/{modules}"), format!("{MOUNT_POINT}/{modules}"))],
        imports: asked.cloned().collect(),
    })
}

fn npm(options: &[&str], node: &str, site: &Site) -> Result<(), Error> {
    let mut npm = site.client(("npm", "npm"))?;
    npm.arg("install").args(OPTIONS.split_whitespace()).args(options);
    npm.arg("--prefix").arg(site.folder("client")?);
    site.write("host_npm.js", GUARD)?;
    let usual = std::env::var("NODE_OPTIONS").unwrap_or_default();
    npm.env("NODE_OPTIONS", format!("{usual} --require=./host_npm.js")).env("ONCEVM_NODE", node);
    let mut outcome = site.attempt("npm", &mut npm)?;
    outcome.lines.retain(|line| !line.contains("logs-max"));
    if outcome.lines.iter().any(|line| line.contains("code EALLOW")) {
        let problem = "one depends on a path, a URL or a repository; only a registry's packages \
                       can be used";
        return Err(site.refusal(problem.into()));
    }
    if outcome.succeeded { Ok(()) } else { Err(site.failure("npm", &outcome)) }
}

fn read_lock(path: &Path, site: &Site) -> Result<BTreeMap<String, Package>, Error> {
    let lock: File = serde_json::from_str(&read_text(path))
        .map_err(|error| site.refusal(format!("npm resolved them to a malformed lock: {error}")))?;
    manifest::check_lock(&lock.packages).map_err(|problem| site.refusal(problem))?;
    Ok(lock.packages)
}

fn run_scripts(packages: &BTreeMap<String, Package>, site: &Site) -> Result<(), Error> {
    let mut scripted = Vec::new();
    for folder in in_order(packages) {
        let path = site.volume.resolve(folder)?;
        let manifest: Value =
            serde_json::from_str(&read_text(&path.join("package.json"))).unwrap_or_default();
        if EVENTS.iter().any(|event| manifest["scripts"][event].is_string())
            || (path.join("binding.gyp").exists() && manifest["gypfile"] != false)
        {
            let mark = if packages[folder].optional { "?" } else { "" };
            scripted.push(format!("{mark}{MOUNT_POINT}/{folder}"));
        }
    }
    if scripted.is_empty() {
        return Ok(());
    }
    site.in_guest(Step {
        label: "Running install scripts",
        input: site.volume.path(),
        command: command(&["node", "-e", SCRIPT_RUNNER], scripted),
        output: &site.volume,
        kept: "",
    })
}

/// The packages' folders, each after those that it depends on, cycles apart.
fn in_order(packages: &BTreeMap<String, Package>) -> Vec<&str> {
    let (mut order, mut seen) = (Vec::new(), BTreeSet::new());
    let folders = packages.keys().filter(|folder| !folder.is_empty());
    let mut stack: Vec<_> = folders.rev().map(|folder| (folder, false)).collect();
    while let Some((folder, is_ready)) = stack.pop() {
        if is_ready {
            order.push(folder.as_str());
        } else if seen.insert(folder) {
            stack.push((folder, true));
            let package = &packages[folder];
            for name in package.dependencies.keys().chain(package.optional_dependencies.keys()) {
                let found = manifest::find(packages, folder, name);
                stack.extend(found.map(|(folder, _)| (folder, false)));
            }
        }
    }
    order
}
