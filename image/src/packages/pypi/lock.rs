//! The lock files of uv and Poetry, and the standard's `pylock.toml`.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use super::project::{is_optional, items, text};
use super::requirement::{Requirement, Wanted, hash};
use crate::packages::syntax::not_from_a_registry;

/// A short lock can stand for very much, since markers and hashes are repeated. This bounds the
/// bytes that are copied and compared.
const MAX_WORK: usize = 64 << 20;
/// What handling one small value counts as.
const ITEM_WORK: usize = 100;

/// Markers that must all hold.
type Condition<'a> = BTreeSet<&'a str>;
/// A package's index, and which of its lists of dependencies, if not the main one.
type Part<'a> = (usize, Option<(&'a str, &'a str)>);

pub(super) struct Lock<'a> {
    wanted: &'a mut Wanted,
    file: &'a Table,
    work: usize,
}

impl<'a> Lock<'a> {
    pub(super) fn new(wanted: &'a mut Wanted, file: &'a Table) -> Self {
        Self { wanted, file, work: 0 }
    }

    pub(super) fn add_uv(mut self) -> Result<(), String> {
        let (packages, mut registries) = (items(self.file.get("package")), BTreeSet::new());
        for ((index, part), conditions) in self.reach(packages)? {
            let package = &packages[index];
            match (
                part,
                local_path(package),
                package.get("source").and_then(|it| text(it, "registry")),
            ) {
                (Some(_), ..) | (_, Some("."), _) => {}
                (_, Some(_), _) => self.wanted.pass_over_local(name_of(package)),
                (_, _, Some(registry)) => {
                    registries.insert(registry);
                    let hashes = Vec::from_iter(files(package).filter_map(|it| text(it, "hash")));
                    conditions.iter().try_for_each(|it| self.pin(package, it, &hashes))?;
                }
                _ => return Err(not_from_a_registry(name_of(package))),
            }
        }
        if registries.len() > 1 {
            self.wanted.pass_over_registry("the lock's choice among indexes");
        }
        Ok(())
    }

    /// What `uv sync` would install: the project and its group `dev`. A uv lock has its markers on
    /// the dependencies, so a package gets a condition for each way in which it is reached.
    fn reach(
        &mut self,
        packages: &'a [Value],
    ) -> Result<BTreeMap<Part<'a>, Vec<Condition<'a>>>, String> {
        let (mut by_name, mut pending): (BTreeMap<_, Vec<_>>, _) = (BTreeMap::new(), Vec::new());
        // A workspace may have no project at its root.
        let has_root = packages.iter().any(|it| local_path(it) == Some("."));
        for (index, package) in packages.iter().enumerate() {
            by_name.entry(name_of(package)).or_default().push(index);
            if local_path(package).is_some_and(|path| path == "." || !has_root) {
                let lists = [None, Some(("dev-dependencies", "dev"))];
                pending.extend(lists.map(|list| ((index, list), Condition::new())));
            }
        }
        if pending.is_empty() {
            return Err("this uv lock is not a project's; give what `uv export` makes of it".into());
        }
        let mut reached: BTreeMap<Part, Vec<Condition>> = BTreeMap::new();
        while let Some((part @ (index, list), condition)) = pending.pop() {
            let known = reached.entry(part).or_default();
            self.spend(size(&condition) * (1 + known.len()))?;
            if known.iter().any(|other| other.is_subset(&condition)) {
                continue;
            }
            known.retain(|other| !other.is_superset(&condition));
            known.push(condition.clone());
            let package = &packages[index];
            let list = list.map_or(package.get("dependencies"), |(a, b)| package.get(a)?.get(b));
            for dependency in items(list) {
                let candidates = by_name.get(name_of(dependency)).map_or(&[][..], Vec::as_slice);
                self.spend(dependency.to_string().len() * candidates.len())?;
                let fits = |index: &&usize| {
                    let is_same = |key| {
                        dependency.get(key).is_none_or(|it| packages[**index].get(key) == Some(it))
                    };
                    is_same("version") && is_same("source")
                };
                let found = candidates.iter().find(fits).ok_or("the lock lacks a dependency")?;
                let mut condition = condition.clone();
                condition.extend(text(dependency, "marker"));
                let extras = items(dependency.get("extra")).iter().filter_map(Value::as_str);
                for list in extras.map(|extra| Some(("optional-dependencies", extra))).chain([None])
                {
                    self.spend(size(&condition))?;
                    pending.push(((*found, list), condition.clone()));
                }
            }
        }
        Ok(reached)
    }

    /// Before Poetry 2, a lock did not say on which machines each package is needed.
    pub(super) fn is_from_old_poetry(file: &Table) -> bool {
        items(file.get("package")).iter().any(|package| package.get("groups").is_none())
    }

    /// An old lock's releases become constraints, for the dependencies of its `pyproject.toml`.
    pub(super) fn add_poetry(mut self) -> Result<(), String> {
        let (is_old, mut versions) = (Self::is_from_old_poetry(self.file), BTreeMap::new());
        for package in items(self.file.get("package")).iter().filter(|it| !is_optional(it)) {
            let name = name_of(package);
            match package.get("source").and_then(|source| text(source, "type")) {
                None => {}
                Some("legacy") => {
                    self.wanted.pass_over_registry(&format!("the index of {name:.80}"))
                }
                Some("directory") => {
                    self.wanted.pass_over_local(name);
                    continue;
                }
                Some(_) => return Err(not_from_a_registry(name)),
            }
            if is_old {
                versions
                    .entry(name)
                    .and_modify(|it| *it = None)
                    .or_insert(text(package, "version"));
                continue;
            }
            let files = items(package.get("files")).iter();
            let hashes = Vec::from_iter(files.filter_map(|file| text(file, "hash")));
            for group in items(package.get("groups")).iter().filter_map(Value::as_str) {
                let marker = package.get("markers").and_then(|it| it.as_str().or(text(it, group)));
                self.pin(package, &marker.into_iter().collect(), &hashes)?;
            }
        }
        for (name, version) in versions {
            match version {
                Some(it) => {
                    _ = self
                        .wanted
                        .constraints
                        .insert(Requirement::parse(&format!("{name}=={it}"))?)
                }
                None => {
                    self.wanted.pass_over(&format!("the pin of {name}"), "the lock has several")
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_standard(mut self) -> Result<(), String> {
        let groups = items(self.file.get("default-groups")).iter().filter_map(Value::as_str);
        let groups = BTreeSet::from_iter(groups.chain(["dev"]));
        for package in items(self.file.get("packages")) {
            if package.get("directory").is_some() {
                self.wanted.pass_over_local(name_of(package));
                continue;
            } else if package.get("vcs").or(package.get("archive")).is_some() {
                return Err(not_from_a_registry(name_of(package)));
            }
            let digests = files(package).filter_map(|file| text(file.get("hashes")?, "sha256"));
            let hashes = Vec::from_iter(digests.map(|hex| format!("sha256:{hex}")));
            let marker = text(package, "marker").map(|marker| decide_groups(marker, &groups));
            self.pin(package, &marker.as_deref().into_iter().collect(), &hashes)?;
        }
        Ok(())
    }

    fn pin(
        &mut self,
        package: &Value,
        condition: &Condition,
        hashes: &[impl AsRef<str>],
    ) -> Result<(), String> {
        let spec =
            format!("{}=={}", name_of(package), text(package, "version").unwrap_or_default());
        let hash_bytes: usize = hashes.iter().map(|it| it.as_ref().len() + ITEM_WORK).sum();
        self.spend(spec.len() + size(condition) + hash_bytes)?;
        let mut requirement = Requirement::parse_when(&spec, condition)?;
        // Some registries give only MD5, which pip does not accept.
        requirement.hashes = hashes.iter().filter_map(|it| hash(it.as_ref()).ok()).collect();
        self.wanted.locked.insert(requirement);
        Ok(())
    }

    fn spend(&mut self, work: usize) -> Result<(), String> {
        self.work += work;
        match self.work > MAX_WORK {
            true => {
                Err("the lock has too many conditions; export it as a requirements file".into())
            }
            false => Ok(()),
        }
    }
}

fn size(condition: &Condition) -> usize {
    condition.iter().map(|marker| marker.len() + ITEM_WORK).sum::<usize>() + ITEM_WORK
}

fn name_of(package: &Value) -> &str {
    text(package, "name").unwrap_or_default()
}

fn local_path(package: &Value) -> Option<&str> {
    let source = package.get("source")?;
    ["editable", "virtual", "directory"].iter().find_map(|kind| text(source, kind))
}

fn files(package: &Value) -> impl Iterator<Item = &Value> {
    items(package.get("sdist")).iter().chain(items(package.get("wheels")))
}

/// pip knows neither `"a" in dependency_groups` nor `"a" in extras`, so each becomes a test that
/// always holds or never does.
fn decide_groups(marker: &str, groups: &BTreeSet<&str>) -> String {
    let spaced = marker.replace('(', " ( ").replace(')', " ) ");
    let mut words = Vec::new();
    for word in spaced.split_whitespace() {
        words.push(word);
        let (length, name, is_negated) = match words[..] {
            [.., name, "not", "in", "dependency_groups" | "extras"] => (4, name, true),
            [.., name, "in", "dependency_groups" | "extras"] => (3, name, false),
            _ => continue,
        };
        let is_chosen = word != "extras" && groups.contains(name.trim_matches(['"', '\'']));
        words.truncate(words.len() - length);
        words.push(if is_chosen == is_negated {
            "os_name != 'posix'"
        } else {
            "os_name == 'posix'"
        });
    }
    words.join(" ")
}
