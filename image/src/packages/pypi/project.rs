//! The dependencies that a `pyproject.toml` declares, in the standard's tables or in Poetry's.

use std::collections::{BTreeMap, BTreeSet};

use toml::{Table, Value};

use super::requirement::{Requirement, Wanted, normalize};
use crate::packages::syntax::{not_from_a_registry, quoted};

const MAX_LISTS: usize = 64;

/// The project's own dependencies with these extras, and with `has_dev` those for developing it.
pub(super) fn add_project(
    wanted: &mut Wanted,
    file: &Table,
    extras: &[&str],
    has_dev: bool,
) -> Result<(), String> {
    let (name, sources, seen) = Default::default();
    let mut project = Project { file, wanted, name, sources, seen };
    project.name = project.get(&["project", "name"]).and_then(Value::as_str).map(normalize);
    let sources = project.get(&["tool", "uv", "sources"]).and_then(Value::as_table);
    project.sources.extend(sources.into_iter().flatten().map(|(key, it)| (normalize(key), it)));
    let poetry = project.get(&["tool", "poetry", "dependencies"]);
    match project.get(&["project", "dependencies"]) {
        Some(list) => project.add_list(list)?,
        None if poetry.is_some() => project.add_poetry(poetry)?,
        None if items(project.get(&["project", "dynamic"])).contains(&"dependencies".into()) => {
            return Err("its dependencies are dynamic; give the file that lists them".into());
        }
        None if !has_dev && project.name.is_none() => return Err("it has no [project]".into()),
        None => {}
    }
    extras.iter().try_for_each(|extra| project.add_named("optional-dependencies", extra))?;
    if has_dev {
        if project.get(&["dependency-groups", "dev"]).is_some() {
            project.add_named("dependency-groups", "dev")?;
        }
        project
            .get(&["tool", "uv", "dev-dependencies"])
            .map_or(Ok(()), |it| project.add_list(it))?;
        project.add_poetry(project.get(&["tool", "poetry", "dev-dependencies"]))?;
        let groups = project.get(&["tool", "poetry", "group"]).and_then(Value::as_table);
        for group in groups.into_iter().flat_map(Table::values).filter(|it| !is_optional(it)) {
            project.add_poetry(group.get("dependencies"))?;
        }
    }
    Ok(())
}

/// A list's items, or a lone value as the only one.
pub(super) fn items(value: Option<&Value>) -> &[Value] {
    match value {
        Some(Value::Array(items)) => items,
        other => other.map_or(&[], std::slice::from_ref),
    }
}

pub(super) fn text<'a>(table: &'a Value, key: &str) -> Option<&'a str> {
    table.get(key)?.as_str()
}

pub(super) fn is_optional(table: &Value) -> bool {
    table.get("optional").and_then(Value::as_bool) == Some(true)
}

struct Project<'a> {
    file: &'a Table,
    wanted: &'a mut Wanted,
    name: Option<String>,
    sources: BTreeMap<String, &'a Value>,
    /// The extras and groups that have been added, since they may include each other.
    seen: BTreeSet<String>,
}

impl<'a> Project<'a> {
    fn get(&self, keys: &[&str]) -> Option<&'a Value> {
        let first = self.file.get(keys[0])?;
        keys[1..].iter().try_fold(first, |table, key| table.get(key))
    }

    /// Names of projects, extras and groups are all compared in their normal form.
    fn find(&self, keys: &[&str], name: &str) -> Option<&'a Value> {
        let (mut entries, name) = (self.get(keys)?.as_table()?.iter(), normalize(name));
        entries.find(|(key, _)| normalize(key) == name).map(|(_, value)| value)
    }

    fn add_named(&mut self, table: &str, name: &str) -> Result<(), String> {
        if self.seen.len() == MAX_LISTS {
            return Err(format!("it includes more than {MAX_LISTS} extras and groups"));
        } else if !self.seen.insert(format!("{table} {}", normalize(name))) {
            return Ok(());
        }
        let list = self.find(&[table], name).or(self.find(&["project", table], name));
        self.add_list(list.ok_or_else(|| format!("its {table} have no {}", quoted(name)))?)
    }

    fn add_list(&mut self, list: &Value) -> Result<(), String> {
        items(Some(list)).iter().try_for_each(|item| match (item, text(item, "include-group")) {
            (Value::String(spec), _) => self.add(Requirement::parse(spec)?),
            (_, Some(group)) => self.add_named("dependency-groups", group),
            _ => Err(format!("{} is not a requirement", quoted(&item.to_string()))),
        })
    }

    fn add(&mut self, requirement: Requirement) -> Result<(), String> {
        if self.name.as_ref() == Some(&requirement.name) {
            let mut extras = requirement.extras.iter();
            return extras.try_for_each(|extra| self.add_named("optional-dependencies", extra));
        }
        let sources = items(self.sources.get(&requirement.name).copied());
        self.add_from(requirement, sources.first())
    }

    fn add_from(&mut self, requirement: Requirement, source: Option<&Value>) -> Result<(), String> {
        let has =
            |keys: [&str; 2]| keys.iter().any(|key| source.is_some_and(|it| it.get(key).is_some()));
        let path = source.and_then(|source| text(source, "path"));
        if has(["git", "url"]) || path.is_some_and(Requirement::is_archive) {
            return Err(not_from_a_registry(&requirement.name));
        } else if has(["path", "workspace"]) {
            let reason = "it is a local project, and only a lock says what that depends on";
            self.wanted.pass_over(&quoted(&requirement.name), reason);
            return Ok(());
        } else if has(["index", "source"]) {
            self.wanted.pass_over_registry(&format!("the index of {}", requirement.name));
        }
        self.wanted.requirements.insert(requirement);
        Ok(())
    }

    fn add_poetry(&mut self, dependencies: Option<&Value>) -> Result<(), String> {
        let all = dependencies.and_then(Value::as_table).into_iter().flatten();
        for (name, entry) in all.filter(|(name, _)| *name != "python") {
            let name = &Requirement::parse(name)?.name;
            for choice in items(Some(entry)).iter().filter(|it| !is_optional(it)) {
                self.add_from(poetry_requirement(name, choice)?, Some(choice))?;
            }
        }
        Ok(())
    }
}

fn poetry_requirement(name: &str, choice: &Value) -> Result<Requirement, String> {
    let constraint = choice.as_str().or(text(choice, "version")).unwrap_or("*");
    // The standard has no alternatives, and a resolver would take the last, which is the newest.
    let newest = constraint.rsplit('|').next().unwrap_or_default();
    let versions = String::from_iter(clauses(newest).iter().map(|(a, b)| format!("{a}{b},")));
    let extras = Vec::from_iter(items(choice.get("extras")).iter().filter_map(Value::as_str));
    let markers = [
        text(choice, "markers").map(str::to_owned),
        text(choice, "python").and_then(python_marker),
        text(choice, "platform").map(|platform| format!("sys_platform == '{platform}'")),
    ];
    let spec = format!("{name}[{}]{versions}", extras.join(","));
    Requirement::parse_when(&spec, markers.iter().flatten())
}

/// The marker for one of Poetry's constraints on Python's version, unless that allows any.
fn python_marker(constraint: &str) -> Option<String> {
    let alternatives = constraint.split('|').filter(|it| !it.trim().is_empty()).map(|it| {
        let clause = |(operator, version): (&str, String)| match version.matches('.').count() {
            0 | 1 => format!("python_version {operator} '{version}'"),
            _ => format!("python_full_version {operator} '{version}'"),
        };
        let all = Vec::from_iter(clauses(it).into_iter().map(clause));
        (!all.is_empty()).then(|| all.join(" and "))
    });
    Some(alternatives.collect::<Option<Vec<_>>>()?.join(" or ")).filter(|it| !it.is_empty())
}

/// Turns Poetry's `^1.2`, `~1.2`, `1.2` and `>=1 <2` into standard operators and versions.
fn clauses(constraint: &str) -> Vec<(&str, String)> {
    let (mut found, mut operator) = (Vec::new(), "");
    for word in constraint.split([',', ' ']).filter(|word| !matches!(*word, "" | "*")) {
        let (prefix, version) =
            word.split_at(word.find(char::is_alphanumeric).unwrap_or(word.len()));
        operator = if prefix.is_empty() { operator } else { prefix };
        if version.is_empty() {
            continue;
        }
        let numbers: Vec<u64> = version.split('.').map_while(leading_number).collect();
        let last = numbers.len().saturating_sub(1);
        let raised = match std::mem::take(&mut operator) {
            "^" => numbers.iter().position(|number| *number > 0).unwrap_or(last),
            "~" => last.min(1),
            other => {
                found.push((if matches!(other, "" | "=") { "==" } else { other }, version.into()));
                continue;
            }
        };
        let limit = numbers.iter().take(raised + 1).enumerate();
        let limit =
            limit.map(|(at, number)| number.saturating_add((at == raised).into()).to_string());
        found.extend([(">=", version.into()), ("<", Vec::from_iter(limit).join("."))]);
    }
    found
}

fn leading_number(part: &str) -> Option<u64> {
    part.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}
