//! Modules as `go get` takes them, and go.mod.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::packages::syntax::{
    ReadFile, Request, at_line, is_made_of, is_name, not_from_a_registry, quoted,
};

/// Directives that do not affect which modules a program gets.
const IGNORED_DIRECTIVES: [&str; 7] =
    ["module", "go", "toolchain", "godebug", "retract", "tool", "ignore"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub(in crate::packages) struct Wanted {
    /// From a module's or a package's path to its version.
    pub(super) named: BTreeMap<String, String>,
    /// Whole lines of a go.mod.
    pub(super) directives: BTreeSet<String>,
    /// The paths whose packages a program may import.
    pub(super) direct: BTreeSet<String>,
}

impl Request for Wanted {
    fn add_name(&mut self, spec: &str) -> Result<(), String> {
        let (path, version) = spec.split_once('@').unwrap_or((spec, "latest"));
        let path = path.strip_suffix("/...").unwrap_or(path);
        check(&[path, version])?;
        self.direct.insert(path.into());
        match self.named.insert(path.into(), version.into()) {
            Some(other) if other != version => {
                Err(format!("{path} is asked for as both {other} and {version}"))
            }
            _ => Ok(()),
        }
    }

    fn add_file(&mut self, text: &str, _: ReadFile) -> Result<(), String> {
        let mut block = None;
        for (index, line) in text.lines().enumerate() {
            let (code, comment) = line.split_once("//").unwrap_or((line, ""));
            let is_direct = !comment.trim_start().starts_with("indirect");
            let code = code.replace('(', " ( ").replace(')', " ) ").replace("=>", " => ");
            let words: Vec<_> = code.split_whitespace().map(|it| it.trim_matches('"')).collect();
            match (&block, &words[..]) {
                (_, []) | (None, [_, "(", ")"]) => Ok(()),
                (None, [verb, "("]) => {
                    block = Some((*verb).to_owned());
                    Ok(())
                }
                (Some(_), [")"]) => {
                    block = None;
                    Ok(())
                }
                (Some(verb), words) => self.add_directive(verb, words, is_direct),
                (None, [verb, words @ ..]) => self.add_directive(verb, words, is_direct),
            }
            .map_err(at_line(index))?;
        }
        block.map_or(Ok(()), |verb| Err(format!("the block {} is not closed", quoted(&verb))))
    }
}

impl Wanted {
    fn add_directive(&mut self, verb: &str, words: &[&str], is_direct: bool) -> Result<(), String> {
        match (verb, words) {
            ("require" | "exclude", [_, _]) => check(words)?,
            ("replace", [.., "=>", dir]) => return Err(not_from_a_registry(dir)),
            ("replace", [old @ .., "=>", path, version]) if matches!(old.len(), 1 | 2) => {
                check(old).and(check(&[path, version]))?;
            }
            _ if IGNORED_DIRECTIVES.contains(&verb) => return Ok(()),
            _ => {
                let line = [&[verb], words].concat().join(" ");
                return Err(format!("{} is not a line of a go.mod", quoted(&line)));
            }
        }
        if verb == "require" && is_direct {
            self.direct.insert(words[0].into());
        }
        self.directives.insert(format!("{verb} {}", words.join(" ")));
        Ok(())
    }
}

/// Checks a module path and an optional version.
fn check(words: &[&str]) -> Result<(), String> {
    let (path, versions) = (words[0], &words[1..]);
    if path.starts_with(['.', '/']) || path.contains([':', '\\']) {
        return Err(not_from_a_registry(path));
    }
    let host = path.split('/').next().unwrap_or(path);
    let is_element = |it: &str| is_made_of(it, "-._~+") && !it.contains("..") && !it.ends_with('.');
    if !(is_name(host, "-.") && host.contains('.') && path.split('/').all(is_element)) {
        let example = "\"example.com/name\" or \"example.com/name@v1.2.3\"";
        return Err(format!("{} is not a module such as {example}", quoted(path)));
    }
    match versions.iter().find(|version| !is_name(version, ".+-_")) {
        Some(version) => Err(format!("{} is not a version of {path}", quoted(version))),
        None => Ok(()),
    }
}
