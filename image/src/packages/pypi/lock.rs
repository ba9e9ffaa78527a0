//! The lock files of uv and Poetry, and the standard's `pylock.toml`.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use super::project::{is_optional, items, python_marker, text};
use super::requirement::{Requirement, Wanted, hash};
use crate::packages::syntax::not_from_a_registry;

/// A uv lock gives conditions to dependencies, and a package may be reached in this many ways.
const MAX_CONDITIONS: usize = 64;
const MAX_STEPS: usize = 200_000;

/// Markers that must all hold.
type Condition<'a> = BTreeSet<&'a str>;

pub(super) fn add_uv_lock(wanted: &mut Wanted, lock: &Table) -> Result<(), String> {
    let packages = items(lock.get("package"));
    let mut by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (index, package) in packages.iter().enumerate() {
        by_name.entry(text(package, "name")).or_default().push(index);
    }
    let local_path = |package| {
        let source = Value::get(package, "source")?;
        ["editable", "virtual", "directory"].iter().find_map(|kind| text(source, kind))
    };
    // As `uv sync` does, start from the project and its group `dev`. A workspace may have none.
    let has_root = packages.iter().any(|it| local_path(it) == Some("."));
    let mut pending = Vec::new();
    for (index, package) in packages.iter().enumerate() {
        if local_path(package).is_some_and(|path| path == "." || !has_root) {
            pending.push((index, None, Condition::new()));
            pending.push((index, Some(("dev-dependencies", "dev")), Condition::new()));
        }
    }
    if pending.is_empty() {
        return Err("this uv lock is not a project's; give what `uv export` makes of it".into());
    }
    let (mut reached, mut steps): (BTreeMap<_, Vec<Condition>>, _) = (BTreeMap::new(), 0);
    while let Some((index, part, condition)) = pending.pop() {
        let known = reached.entry((index, part)).or_default();
        if known.iter().any(|other| other.is_subset(&condition)) {
            continue;
        }
        known.retain(|other| !other.is_superset(&condition));
        known.push(condition.clone());
        let package = &packages[index];
        let list = part.map_or(package.get("dependencies"), |(a, b)| package.get(a)?.get(b));
        for dependency in items(list) {
            let mut condition = condition.clone();
            condition.extend(text(dependency, "marker"));
            let extras = items(dependency.get("extra")).iter().filter_map(Value::as_str);
            let parts = extras.map(|extra| Some(("optional-dependencies", extra))).chain([None]);
            let fits = |index: &&usize| {
                let is_same = |key| {
                    dependency.get(key).is_none_or(|it| packages[**index].get(key) == Some(it))
                };
                is_same("version") && is_same("source")
            };
            let found = by_name.get(&text(dependency, "name")).and_then(|it| it.iter().find(fits));
            let found = *found.ok_or("the lock lacks a package that it depends on")?;
            for part in parts {
                steps += 1 + condition.len();
                if steps > MAX_STEPS || known.len() > MAX_CONDITIONS {
                    return Err(
                        "it has too many conditions; give what `uv export` makes of it".into()
                    );
                }
                pending.push((found, part, condition.clone()));
            }
        }
    }
    for ((index, _), conditions) in reached.iter().filter(|((_, part), _)| part.is_none()) {
        let package = &packages[*index];
        let name = text(package, "name").unwrap_or_default();
        if let Some(path) = local_path(package) {
            if path != "." {
                wanted.pass_over_local(name);
            }
        } else if package.get("source").is_some_and(|it| it.get("registry").is_some()) {
            let files = items(package.get("sdist")).iter().chain(items(package.get("wheels")));
            let hashes = Vec::from_iter(files.filter_map(|file| text(file, "hash")));
            conditions.iter().try_for_each(|it| pin(wanted, package, it, &hashes))?;
        } else {
            return Err(not_from_a_registry(name));
        }
    }
    Ok(())
}

pub(super) fn add_poetry_lock(wanted: &mut Wanted, lock: &Table) -> Result<(), String> {
    for package in items(lock.get("package")).iter().filter(|it| !is_optional(it)) {
        let name = text(package, "name").unwrap_or_default();
        match package.get("source").and_then(|source| text(source, "type")) {
            None => {}
            Some("legacy") => wanted.pass_over_registry(&format!("the index of {name}")),
            Some("directory") => {
                wanted.pass_over_local(name);
                continue;
            }
            Some(_) => return Err(not_from_a_registry(name)),
        }
        let in_metadata = || lock.get("metadata")?.get("files")?.get(name);
        let files = items(package.get("files").or_else(in_metadata));
        let hashes = Vec::from_iter(files.iter().filter_map(|file| text(file, "hash")));
        for marker in poetry_markers(package, files) {
            pin(wanted, package, marker, &hashes)?;
        }
    }
    Ok(())
}

/// The package is needed if any of these holds. `None` always does.
fn poetry_markers(package: &Value, files: &[Value]) -> Vec<Option<String>> {
    let groups = items(package.get("groups")).iter().filter_map(Value::as_str);
    match package.get("markers") {
        Some(Value::String(marker)) => vec![Some(marker.clone())],
        Some(by_group) => groups.map(|group| text(by_group, group).map(Into::into)).collect(),
        None if package.get("groups").is_some() => vec![None],
        // Before Poetry 2, a lock did not say. So take whatever the guest can install.
        None => {
            let names = files.iter().filter_map(|file| text(file, "file"));
            let mut wheels = names.filter(|name| name.ends_with(".whl")).peekable();
            let is_foreign = |name: &str| name.contains("-win") || name.contains("-macosx");
            match wheels.peek().is_some() && wheels.all(is_foreign) {
                true => Vec::new(),
                false => vec![text(package, "python-versions").and_then(python_marker)],
            }
        }
    }
}

pub(super) fn add_standard_lock(wanted: &mut Wanted, lock: &Table) -> Result<(), String> {
    for package in items(lock.get("packages")) {
        let name = text(package, "name").unwrap_or_default();
        if package.get("directory").is_some() {
            wanted.pass_over_local(name);
            continue;
        } else if package.get("vcs").or(package.get("archive")).is_some() {
            return Err(not_from_a_registry(name));
        }
        let files = items(package.get("sdist")).iter().chain(items(package.get("wheels")));
        let digests = files.filter_map(|file| text(file.get("hashes")?, "sha256"));
        let hashes = Vec::from_iter(digests.map(|hex| format!("sha256:{hex}")));
        pin(wanted, package, text(package, "marker"), &hashes)?;
    }
    Ok(())
}

fn pin(
    wanted: &mut Wanted,
    package: &Value,
    markers: impl IntoIterator<Item: AsRef<str>>,
    hashes: &[impl AsRef<str>],
) -> Result<(), String> {
    let [name, version] = ["name", "version"].map(|key| text(package, key).unwrap_or_default());
    let mut requirement = Requirement::parse_when(&format!("{name}=={version}"), markers)?;
    // Some registries give only MD5, which pip does not accept.
    requirement.hashes = hashes.iter().filter_map(|it| hash(it.as_ref()).ok()).collect();
    wanted.locked.insert(requirement);
    Ok(())
}
