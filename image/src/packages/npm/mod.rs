//! Node packages, as a `node_modules` that is linked from the guest's root.

mod manifest;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

pub(super) use manifest::Wanted;
use serde_json::{Value, json};

use super::guest::{Step, command};
use super::staging::{MOUNT_POINT, Staging, Usage, read_text};
use crate::Error;
use crate::error::Context;
use crate::host::files;
use manifest::{File, Package};

const GUARD: &str = include_str!("../../../installers/host_npm.js");
const SCRIPT_RUNNER: &str = include_str!("../../../installers/guest_scripts.js");
const EVENTS: [&str; 3] = ["preinstall", "install", "postinstall"];
/// These override the user's settings. npm ignores options that it does not know.
const OPTIONS: &str = "--ignore-scripts --no-audit --no-fund --no-update-notifier --no-progress \
    --loglevel=error --no-global --location=project --no-dry-run --package-lock --bin-links \
    --lockfile-version=3 --install-strategy=hoisted --include=dev --include=optional \
    --include=peer --os=linux --cpu=x64 --libc=glibc --allow-git=none --allow-file=none \
    --allow-directory=none --logs-max=0";

pub(super) fn install(wanted: &Wanted, node: &str, staging: &Staging) -> Result<Usage, Error> {
    let project = staging.dir("client")?;
    let mut root = json!(wanted.project());
    let mut options = Vec::new();
    if !wanted.locked.is_empty() {
        // If the user has set this, npm drops the lock's peers.
        options.push("--no-legacy-peer-deps");
        let mut packages = json!(wanted.locked);
        packages[""] = root.clone();
        let lock = json!({"lockfileVersion": 3, "requires": true, "packages": packages});
        staging.write("package-lock.json", &lock.to_string())?;
    }
    root["overrides"] = json!(wanted.overrides);
    staging.write("package.json", &root.to_string())?;

    // Nothing is unpacked until all of it is known to come from the registry.
    npm(&[&options[..], &["--package-lock-only", "--allow-remote=none"]].concat(), node, staging)?;
    let packages = read_lock(&project.join("package-lock.json"), staging)?;
    npm(&[&options[..], &["--no-package-lock-only"]].concat(), node, staging)?;

    let (installed, modules) = (staging.dir("client/node_modules")?, "node_modules");
    // It names the host's registry.
    files::remove(&installed.join(".package-lock.json"))?;
    fs::rename(&installed, staging.volume.path().join(modules)).context("move", &installed)?;
    run_scripts(&packages, staging)?;
    if !packages.contains_key("node_modules/oncevm") {
        // The link below takes the place of the image's own.
        staging.volume.symlink("/node_modules/oncevm", "/usr/local/lib/node_modules/oncevm")?;
    }

    let asked = wanted.root.dependencies.keys().filter(|name| !name.starts_with("@types/"));
    Ok(Usage {
        env: staging.env("node_modules/.bin", &[]),
        // Both of Node's loaders look there last, and only one of them reads NODE_PATH.
        links: vec![(format!("/{modules}"), format!("{MOUNT_POINT}/{modules}"))],
        imports: asked.cloned().collect(),
    })
}

fn npm(options: &[&str], node: &str, staging: &Staging) -> Result<(), Error> {
    let mut npm = staging.client("npm")?;
    npm.arg("install").args(OPTIONS.split_whitespace()).args(options);
    // A service may have no home, and what a tenant downloads must not stay in one.
    npm.arg("--prefix").arg(staging.dir("client")?).arg("--cache").arg(staging.dir("npm-cache")?);
    staging.write("host_npm.js", GUARD)?;
    let inherited = std::env::var("NODE_OPTIONS").unwrap_or_default();
    npm.env("NODE_OPTIONS", format!("{inherited} --require=./host_npm.js"))
        .env("ONCEVM_NODE", node);
    let mut outcome = staging.try_client("npm", &mut npm)?;
    outcome.lines.retain(|line| !line.contains("logs-max"));
    if outcome.lines.iter().any(|line| line.contains("code EALLOW")) {
        let problem = "one depends on a path, a URL or a repository; only a registry's packages \
                       can be used";
        return Err(staging.request_error(problem.into()));
    }
    if outcome.succeeded { Ok(()) } else { Err(staging.failure("npm", &outcome)) }
}

fn read_lock(path: &Path, staging: &Staging) -> Result<BTreeMap<String, Package>, Error> {
    let lock: File = serde_json::from_str(&read_text(path)).map_err(|error| {
        staging.request_error(format!("npm resolved them to a malformed lock: {error}"))
    })?;
    manifest::check_lock(&lock.packages).map_err(|problem| staging.request_error(problem))?;
    Ok(lock.packages)
}

fn run_scripts(packages: &BTreeMap<String, Package>, staging: &Staging) -> Result<(), Error> {
    let (mut scripted, mut needs_compiler) = (Vec::new(), false);
    for dir in dependency_order(packages) {
        let path = staging.volume.resolve(dir)?;
        let manifest: Value =
            serde_json::from_str(&read_text(&path.join("package.json"))).unwrap_or_default();
        if EVENTS.iter().any(|event| manifest["scripts"][event].is_string())
            || (path.join("binding.gyp").exists() && manifest["gypfile"] != false)
        {
            needs_compiler |= path.join("binding.gyp").exists();
            let mark = if packages[dir].optional { "?" } else { "" };
            scripted.push(format!("{mark}{MOUNT_POINT}/{dir}"));
        }
    }
    if scripted.is_empty() {
        return Ok(());
    }
    let step = command(&["node", "-e", SCRIPT_RUNNER], scripted);
    staging.run_in_guest(Step {
        label: "Running install scripts",
        input: staging.volume.path(),
        command: step,
        needs_compiler,
    })
}

/// The packages' directories in dependency order, apart from cycles.
fn dependency_order(packages: &BTreeMap<String, Package>) -> Vec<&str> {
    let (mut order, mut seen) = (Vec::new(), BTreeSet::new());
    let dirs = packages.keys().filter(|dir| !dir.is_empty());
    let mut stack: Vec<_> = dirs.rev().map(|dir| (dir, false)).collect();
    while let Some((dir, is_ready)) = stack.pop() {
        if is_ready {
            order.push(dir.as_str());
        } else if seen.insert(dir) {
            stack.push((dir, true));
            let package = &packages[dir];
            for name in package.dependencies.keys().chain(package.optional_dependencies.keys()) {
                let found = manifest::find(packages, dir, name);
                stack.extend(found.map(|(dir, _)| (dir, false)));
            }
        }
    }
    order
}
