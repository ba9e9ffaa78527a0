//! npm's notation, package.json and package-lock.json.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::packages::syntax::{
    ReadFile, Request, is_made_of, is_name, not_from_a_registry, quoted,
};

/// npm treats a version with one of these suffixes as a file name.
const ARCHIVES: [&str; 3] = [".tgz", ".tar", ".tar.gz"];
/// Each dependency is looked for in every directory above its package's.
const MAX_DIR_BYTES: usize = 1024;

type Ranges = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub(in crate::packages) struct Wanted {
    pub(super) root: Package,
    pub(super) overrides: BTreeMap<String, Override>,
    /// Keyed by installation directory.
    pub(super) locked: BTreeMap<String, Package>,
    /// The locked versions of the direct dependencies, which replace their ranges.
    pins: Ranges,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Override {
    Range(String),
    Within(BTreeMap<String, Override>),
}

/// The fields of a package that say what to install. All others are dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Package {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    integrity: Option<String>,
    /// Without it, npm asks the host's registry.
    #[serde(skip_serializing)]
    resolved: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) dependencies: Ranges,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    dev_dependencies: Ranges,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) optional_dependencies: Ranges,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    peer_dependencies: Ranges,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    peer_dependencies_meta: BTreeMap<String, Peer>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "words")]
    bundle_dependencies: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "words")]
    os: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "words")]
    cpu: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "words")]
    libc: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "programs")]
    bin: BTreeMap<String, String>,
    pub(super) optional: bool,
    dev: bool,
    dev_optional: bool,
    peer: bool,
    in_bundle: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Peer {
    #[serde(default)]
    optional: bool,
}

/// Accepts a list or a single string, and ignores other values, which real packages do contain.
fn words<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let value = serde_json::Value::deserialize(input)?;
    let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
    Ok(items.iter().filter_map(|item| item.as_str().map(str::to_owned)).collect())
}

/// A lock file always has a map here. Any other form is ignored.
fn programs<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Ranges, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(input)?).unwrap_or_default())
}

/// The fields that distinguish package.json from package-lock.json.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct File {
    lockfile_version: Option<u32>,
    pub(super) packages: BTreeMap<String, Package>,
    overrides: BTreeMap<String, Override>,
    workspaces: Option<serde::de::IgnoredAny>,
}

impl Request for Wanted {
    fn add_name(&mut self, spec: &str) -> Result<(), String> {
        let (name, range) = split(spec);
        check(name, range)?;
        match self.root.dependencies.insert(name.into(), range.into()) {
            Some(other) if other != range => {
                Err(format!("{name} is asked for as both {} and {}", quoted(&other), quoted(range)))
            }
            Some(_) => Ok(()),
            None => {
                // npm would prefer a range in these sections of the file to the requested one.
                let Package { dev_dependencies, optional_dependencies, .. } = &mut self.root;
                let earlier = [dev_dependencies.remove(name), optional_dependencies.remove(name)];
                if range == "*" {
                    let kept = earlier.into_iter().flatten().next();
                    self.root.dependencies.extend(kept.map(|range| (name.into(), range)));
                } else {
                    self.pins.remove(name);
                }
                Ok(())
            }
        }
    }

    fn add_file(&mut self, text: &str, _: ReadFile) -> Result<(), String> {
        let malformed = |error| format!("it is not a package.json or package-lock.json: {error}");
        let File { lockfile_version, mut packages, overrides, workspaces } =
            serde_json::from_str(text).map_err(malformed)?;
        let root = match lockfile_version {
            None => serde_json::from_str(text).map_err(malformed)?,
            Some(2 | 3) => packages.remove("").unwrap_or_default(),
            Some(other) => {
                return Err(format!(
                    "lockfileVersion {other} is not supported; npm 7 and later write 2 or 3"
                ));
            }
        };
        if workspaces.is_some() {
            return Err("workspaces are not supported; give one workspace's package.json".into());
        }
        root.check_ranges()?;
        check_overrides(&overrides)?;
        if let Some(dir) = packages.keys().find(|dir| dir.len() > MAX_DIR_BYTES) {
            return Err(format!("{} is longer than {MAX_DIR_BYTES} bytes", quoted(dir)));
        }
        let mut packages: BTreeMap<_, _> = packages
            .iter()
            .map(|(dir, package)| (dir.clone(), package.pinned(dir, &packages)))
            .collect();
        check_lock(&packages)?;
        self.root = Package {
            dependencies: root.dependencies,
            dev_dependencies: root.dev_dependencies,
            optional_dependencies: root.optional_dependencies,
            peer_dependencies: root.peer_dependencies,
            peer_dependencies_meta: root.peer_dependencies_meta,
            ..Package::default()
        };
        if lockfile_version.is_some() {
            let pinned = self.root.pinned("", &packages);
            self.root.peer_dependencies.retain(|it, _| pinned.peer_dependencies.contains_key(it));
            self.pins = pinned.ranges().map(|(name, pin)| (name.clone(), pin.clone())).collect();
        }
        packages.values_mut().for_each(|package| package.resolved = None);
        (self.overrides, self.locked) = (overrides, packages);
        Ok(())
    }
}

impl Wanted {
    /// The package.json to give to npm.
    pub(super) fn project(&self) -> Package {
        let mut project = self.root.clone();
        for (name, range) in project.ranges_mut() {
            if let Some(pin) = self.pins.get(name) {
                range.clone_from(pin);
            }
        }
        project
    }
}

/// The directory and the package that Node finds for `name`, from the package in `dir`.
pub(super) fn find<'a>(
    packages: &'a BTreeMap<String, Package>,
    dir: &str,
    name: &str,
) -> Option<(&'a String, &'a Package)> {
    let parents = dir.rmatch_indices("/node_modules/").map(|(at, _)| &dir[..at]);
    let nested = [dir].into_iter().chain(parents).map(|it| format!("{it}/node_modules/{name}"));
    nested.chain([format!("node_modules/{name}")]).find_map(|it| packages.get_key_value(&it))
}

/// `@scope/name@range` as its name and its range.
fn split(spec: &str) -> (&str, &str) {
    match spec.match_indices('@').find(|(at, _)| *at > 0) {
        Some((at, _)) => (&spec[..at], spec[at + 1..].trim()),
        None => (spec, "*"),
    }
}

fn is_package(name: &str) -> bool {
    let is_part = |part: &str| is_made_of(part, "-_.") && !part.starts_with('.');
    match name.strip_prefix('@').and_then(|scoped| scoped.split_once('/')) {
        Some((scope, name)) => is_part(scope) && is_part(name),
        None => is_name(name, "-_.") && name != "node_modules",
    }
}

fn is_archive(text: &str) -> bool {
    ARCHIVES.iter().any(|suffix| text.trim().to_ascii_lowercase().ends_with(suffix))
}

fn is_range(range: &str) -> bool {
    let is_word = |word| is_made_of(word, ".^~<>=|*+-_");
    range.split_whitespace().all(is_word)
        && !range.trim_start().starts_with(['.', '-'])
        && !is_archive(range)
}

fn check(name: &str, range: &str) -> Result<(), String> {
    let (real_name, real_range) = range.strip_prefix("npm:").map_or((name, range), split);
    if is_package(name) && is_package(real_name) && !is_archive(real_name) && is_range(real_range) {
        return Ok(());
    }
    let spec = if range == "*" { name.to_owned() } else { format!("{name}@{range}") };
    let is_location = |text: &str| text.contains(['/', ':', '\\']) || text.starts_with('.');
    if is_location(real_range) || (is_location(name) && !name.starts_with('@')) || is_archive(&spec)
    {
        return Err(not_from_a_registry(&spec));
    }
    Err(format!("{} is not a package such as \"lodash\" or \"@scope/name@^2\"", quoted(&spec)))
}

fn check_overrides(overrides: &BTreeMap<String, Override>) -> Result<(), String> {
    overrides.iter().try_for_each(|(key, value)| {
        // "." means the enclosing package.
        let (name, range) = if key == "." { ("itself", "*") } else { split(key) };
        check(name, range)?;
        match value {
            Override::Range(range) if range.strip_prefix('$').is_some_and(is_package) => Ok(()),
            Override::Range(range) => check(name, range),
            Override::Within(inner) => check_overrides(inner),
        }
    })
}

/// The package name in a lock file key such as `node_modules/a/node_modules/b`.
fn name_in(dir: &str) -> Option<&str> {
    let mut names = dir.strip_prefix("node_modules/")?.split("/node_modules/");
    names.try_fold("", |_, name| is_package(name).then_some(name))
}

pub(super) fn check_lock(packages: &BTreeMap<String, Package>) -> Result<(), String> {
    for (dir, package) in packages.iter().filter(|(dir, _)| !dir.is_empty()) {
        let name = name_in(dir).ok_or_else(|| not_from_a_registry(dir))?;
        let problem = |problem: String| format!("{name}: {problem}");
        if let Some(location) = &package.resolved
            && !["https://", "http://"].iter().any(|scheme| location.starts_with(scheme))
        {
            return Err(problem(not_from_a_registry(location)));
        }
        // npm leaves a bare entry for an optional package that it could not find.
        let version = package.version.as_deref().or(package.optional.then_some("0"));
        let is_version = |it: &&str| is_name(it, ".+-");
        let version = version.filter(is_version).ok_or_else(|| problem("no version".into()))?;
        check(package.name.as_deref().unwrap_or(name), version)?;
        package.check_ranges().map_err(problem)?;
        let escapes = |path: &String| path.starts_with('/') || path.split('/').any(|it| it == "..");
        if package.bin.iter().any(|(name, file)| escapes(name) || escapes(file)) {
            return Err(problem("it has a program outside its own directory".into()));
        }
    }
    Ok(())
}

impl Package {
    fn ranges(&self) -> impl Iterator<Item = (&String, &String)> {
        let Self { dependencies, dev_dependencies, optional_dependencies, .. } = self;
        [dependencies, dev_dependencies, optional_dependencies, &self.peer_dependencies]
            .into_iter()
            .flatten()
    }

    fn ranges_mut(&mut self) -> impl Iterator<Item = (&String, &mut String)> {
        let Self { dependencies, dev_dependencies, optional_dependencies, .. } = self;
        [dependencies, dev_dependencies, optional_dependencies, &mut self.peer_dependencies]
            .into_iter()
            .flatten()
    }

    /// The package in `dir` of a lock, depending on exactly what the lock gives it.
    ///
    /// A lock does not record the overrides or the options that it was made with. Without them,
    /// npm would replace each release that is outside a range, and add each peer that is missing.
    fn pinned(&self, dir: &str, lock: &BTreeMap<String, Package>) -> Package {
        let mut pinned = self.clone();
        for name in self.peer_dependencies.keys() {
            let Some((location, _)) = find(lock, dir, name) else {
                pinned.peer_dependencies.remove(name);
                continue;
            };
            // npm would move a peer out of the package's own directory.
            if location.starts_with(&format!("{dir}/")) {
                pinned.dependencies.extend(pinned.peer_dependencies.remove_entry(name));
            }
        }
        for (name, range) in pinned.ranges_mut() {
            let Some((_, found)) = find(lock, dir, name) else { continue };
            match (found.name.as_ref().filter(|real| *real != name), &found.version) {
                (Some(real), Some(version)) => *range = format!("npm:{real}@{version}"),
                (None, Some(version)) => range.clone_from(version),
                (_, None) => {}
            }
        }
        pinned
    }

    fn check_ranges(&self) -> Result<(), String> {
        self.ranges().try_for_each(|(name, range)| check(name, range))
    }
}
