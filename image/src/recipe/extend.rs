//! `extends`: merges a recipe's table over its parent's.

use toml::{Table, Value};

use super::unversioned;

/// A child adds to these lists, and replaces any other.
const APPENDED: [&str; 10] = [
    ".language.build_packages",
    ".language.runner.helper_sources",
    ".language.runner.helpers",
    ".machine.cached",
    ".root.conda",
    ".root.directories",
    ".root.packages",
    ".root.prepare",
    ".root.steps",
    ".root.without",
];
/// The keys of these tables make sense only together.
const REPLACED: [&str; 2] = [".language.packages", ".root.from"];
/// Tables in `root` whose keys are paths. A path can be in only one.
const BY_PATH: [&str; 3] = ["binaries", "files", "symlinks"];

pub(super) fn extend(mut parent: Table, child: Table) -> Table {
    parent.remove("description");
    let name = |table: &Table| Some(unversioned(table.get("name")?.as_str()?).to_owned());
    // Only another version of an image may answer to its other names.
    if name(&parent) != name(&child)
        && let Some(Value::Table(language)) = parent.get_mut("language")
    {
        language.retain(|key, _| key != "aliases" && key != "interpreters");
    }
    let own_paths = BY_PATH.iter().filter_map(|key| child.get("root")?.get(key)?.as_table());
    for path in own_paths.flat_map(Table::keys) {
        for key in BY_PATH {
            if let Some(Value::Table(paths)) = parent.get_mut("root").and_then(|it| it.get_mut(key))
            {
                paths.remove(path);
            }
        }
    }
    merge(&mut parent, child, "");
    parent
}

fn merge(parent: &mut Table, child: Table, prefix: &str) {
    for (key, value) in child {
        let field = format!("{prefix}.{key}");
        match (parent.get_mut(&key), value) {
            (Some(Value::Table(old)), Value::Table(new)) if !REPLACED.contains(&&*field) => {
                merge(old, new, &field);
            }
            (Some(Value::Array(old)), Value::Array(new)) if APPENDED.contains(&&*field) => {
                old.extend(new);
            }
            (_, value) => _ = parent.insert(key, value),
        }
    }
}
