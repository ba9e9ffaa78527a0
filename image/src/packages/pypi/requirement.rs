//! Requirements in Python's notation (PEP 508), and files of them.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use crate::packages::syntax::{Request, at_line, is_made_of, is_name, not_from_a_registry, quoted};

const OPERATORS: [&str; 8] = ["===", "==", "~=", "!=", "<=", ">=", "<", ">"];
const ARCHIVES: [&str; 5] = [".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub(in crate::packages) struct Wanted {
    pub(super) requirements: BTreeSet<Requirement>,
    /// `--prefer-binary`, and `--only-binary=` with one name.
    pub(super) options: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub(super) struct Requirement {
    pub(super) name: String,
    extras: BTreeSet<String>,
    versions: BTreeSet<String>,
    marker: Option<String>,
    pub(super) hashes: BTreeSet<String>,
}

impl Request for Wanted {
    fn add_name(&mut self, spec: &str) -> Result<(), String> {
        self.requirements.insert(Requirement::parse(spec)?);
        Ok(())
    }

    fn add_file(&mut self, text: &str) -> Result<(), String> {
        let mut lines = text.lines().map(without_comment).enumerate();
        while let Some((index, first)) = lines.next() {
            let mut line = first.to_owned();
            while line.ends_with('\\') {
                line.pop();
                line += lines.next().map_or("", |(_, next)| next);
            }
            self.add_line(line.trim()).map_err(at_line(index))?;
        }
        Ok(())
    }
}

impl Wanted {
    fn add_line(&mut self, line: &str) -> Result<(), String> {
        if line.starts_with('-') {
            return self.add_option(line);
        }
        let mut parts = line.split("--hash");
        let Some(spec) = parts.next().filter(|spec| !spec.is_empty()) else { return Ok(()) };
        let mut requirement = Requirement::parse(spec.trim())?;
        requirement.hashes = parts.map(hash).collect::<Result<_, _>>()?;
        self.requirements.insert(requirement);
        Ok(())
    }

    fn add_option(&mut self, line: &str) -> Result<(), String> {
        let (option, value) = line.split_once([' ', '\t', '=']).unwrap_or((line, ""));
        match option {
            // One hash makes pip require them all.
            "--require-hashes" => {}
            "--prefer-binary" => {
                self.options.insert(option.into());
            }
            "--only-binary" => {
                for item in value.split(',').map(|it| it.trim().trim_matches(['"', '\''])) {
                    if item == ":none:" {
                        self.options.retain(|other| !other.starts_with(option));
                        continue;
                    }
                    let project = if item == ":all:" { Some(item.into()) } else { name(item) };
                    let project = project.ok_or_else(|| {
                        format!("{option} takes projects' names or :all:, not {}", quoted(item))
                    })?;
                    self.options.insert(format!("{option}={project}"));
                }
            }
            _ => {
                return Err(format!(
                    "the option {} is not allowed: a file can only name packages, and the host's \
                     settings say where they come from",
                    quoted(option)
                ));
            }
        }
        Ok(())
    }
}

fn without_comment(line: &str) -> &str {
    let begins_word = |&at: &usize| at == 0 || line[..at].ends_with(char::is_whitespace);
    let comment = line.match_indices('#').map(|(at, _)| at).find(begins_word);
    line[..comment.unwrap_or(line.len())].trim_end()
}

fn hash(text: &str) -> Result<String, String> {
    let text = text.trim_start_matches('=').trim().to_ascii_lowercase();
    let digits = match text.split_once(':') {
        Some(("sha256", hex)) if hex.len() == 64 => hex,
        Some(("sha384", hex)) if hex.len() == 96 => hex,
        Some(("sha512", hex)) if hex.len() == 128 => hex,
        _ => "?",
    };
    if digits.chars().all(|digit| digit.is_ascii_hexdigit()) {
        return Ok(text);
    }
    Err(format!("{} is not a SHA-256, SHA-384 or SHA-512 hash", quoted(&text)))
}

/// Normalizes a project name. The result has no dot, so pip cannot mistake it for a file name.
pub(super) fn normalize(name: &str) -> String {
    let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    words.join("-").to_ascii_lowercase()
}

fn name(text: &str) -> Option<String> {
    let text = text.trim();
    let ends_well = text.ends_with(|it: char| it.is_ascii_alphanumeric());
    (is_name(text, "-_.") && ends_well).then(|| normalize(text))
}

fn version(clause: &str) -> Option<String> {
    let operator = OPERATORS.iter().find(|operator| clause.starts_with(*operator))?;
    let number = clause[operator.len()..].trim().to_ascii_lowercase();
    let number = number.strip_prefix('v').unwrap_or(&number);
    let is_number = number.starts_with(|it: char| it.is_ascii_digit());
    (is_number && is_made_of(number, ".*+!-_")).then(|| format!("{operator}{number}"))
}

/// pip checks a marker's grammar. We only reject what pip could parse as an option.
fn marker(text: &str) -> Option<String> {
    let words: Vec<_> = text.split_whitespace().collect();
    let is_safe = |word: &&str| is_made_of(word, "_.'\"()<>=!~*+-,") && !word.starts_with('-');
    (!words.is_empty() && words.iter().all(is_safe)).then(|| words.join(" ").replace('\'', "\""))
}

fn list(text: &str, item: fn(&str) -> Option<String>) -> Option<BTreeSet<String>> {
    text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(item).collect()
}

impl Requirement {
    pub(super) fn parse(spec: &str) -> Result<Self, String> {
        let head = spec.split(';').next().unwrap_or(spec).trim();
        if head.contains(['/', '\\', '@', ':'])
            || head.starts_with('.')
            || ARCHIVES.iter().any(|suffix| head.to_ascii_lowercase().ends_with(suffix))
        {
            return Err(not_from_a_registry(spec));
        }
        Self::from_parts(head, spec.split_once(';').map(|(_, marker)| marker)).ok_or_else(|| {
            format!("{} is not a requirement such as \"pandas\" or \"rich>=13,<15\"", quoted(spec))
        })
    }

    fn from_parts(head: &str, condition: Option<&str>) -> Option<Self> {
        let end = head.find(['[', '(', '<', '>', '=', '!', '~']).unwrap_or(head.len());
        let (extras, versions) = match head[end..].strip_prefix('[') {
            Some(rest) => rest.split_once(']')?,
            None => ("", &head[end..]),
        };
        let versions = versions.trim();
        let bare = versions.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        Some(Requirement {
            name: name(&head[..end])?,
            // Older pips compare extras as they are spelt, apart from case.
            extras: list(extras, |it| name(it).map(|_| it.to_ascii_lowercase()))?,
            versions: list(bare.unwrap_or(versions), version)?,
            marker: condition.map_or(Some(None), |text| marker(text).map(Some))?,
            hashes: BTreeSet::new(),
        })
    }
}

/// Formats a requirements line. The parentheses keep it from ending like a file name.
impl fmt::Display for Requirement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.name)?;
        for (open, items, close) in [("[", &self.extras, "]"), (" (", &self.versions, ")")] {
            if !items.is_empty() {
                write!(out, "{open}{}{close}", Vec::from_iter(items.iter().cloned()).join(","))?;
            }
        }
        if let Some(marker) = &self.marker {
            write!(out, " ; {marker}")?;
        }
        self.hashes.iter().try_for_each(|hash| write!(out, " --hash={hash}"))
    }
}
