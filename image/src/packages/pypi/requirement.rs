//! Requirements in Python's notation (PEP 508).

use std::collections::BTreeSet;
use std::{fmt, mem};

use serde::Serialize;

use crate::packages::syntax::{is_made_of, is_name, not_from_a_registry, quoted};

const OPERATORS: [&str; 8] = ["===", "==", "~=", "!=", "<=", ">=", "<", ">"];
const ARCHIVES: [&str; 5] = [".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub(in crate::packages) struct Wanted {
    pub(super) requirements: BTreeSet<Requirement>,
    /// A lock's releases, which need nothing beyond each other.
    pub(super) locked: BTreeSet<Requirement>,
    pub(super) constraints: BTreeSet<Requirement>,
    /// `--pre`, `--prefer-binary`, and `--only-binary=` with one name.
    pub(super) options: BTreeSet<String>,
    /// Warnings, which are taken out before requests are compared.
    #[serde(skip)]
    pub(super) passed_over: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub(super) struct Requirement {
    pub(super) name: String,
    pub(super) extras: BTreeSet<String>,
    versions: BTreeSet<String>,
    marker: Option<String>,
    pub(super) hashes: BTreeSet<String>,
}

impl Wanted {
    pub(super) fn pass_over(&mut self, what: &str, reason: &str) {
        self.passed_over.insert(format!("{what:.200} was passed over: {reason:.300}"));
    }

    pub(super) fn pass_over_local(&mut self, project: &str) {
        let reason = "a project's own code is not installed, and is imported from its files";
        self.pass_over(&quoted(project), reason);
    }

    pub(super) fn pass_over_registry(&mut self, setting: &str) {
        self.pass_over(setting, "packages come from the registries that the host is set up with");
    }

    /// Takes out the warnings, once all has been added.
    pub(in crate::packages) fn finish(&mut self) -> BTreeSet<String> {
        let has_hashes = |it: &Requirement| !it.hashes.is_empty();
        // One hash makes pip require them all.
        if self.locked.iter().any(has_hashes)
            && !self.locked.iter().chain(&self.requirements).all(has_hashes)
        {
            self.pass_over("each hash of the lock", "some of the packages have none");
            let without_hashes = |it| Requirement { hashes: BTreeSet::new(), ..it };
            self.locked = mem::take(&mut self.locked).into_iter().map(without_hashes).collect();
        }
        mem::take(&mut self.passed_over)
    }
}

pub(super) fn hash(text: &str) -> Result<String, String> {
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

pub(super) fn name(text: &str) -> Option<String> {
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
        if head.contains(['/', '\\', '@', ':']) || head.starts_with('.') || Self::is_archive(head) {
            return Err(not_from_a_registry(spec));
        }
        Self::from_parts(head, spec.split_once(';').map(|(_, marker)| marker)).ok_or_else(|| {
            format!("{} is not a requirement such as \"pandas\" or \"rich>=13,<15\"", quoted(spec))
        })
    }

    /// Parses a requirement that holds only where all of `markers` do.
    pub(super) fn parse_when(
        spec: &str,
        markers: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, String> {
        let markers = Vec::from_iter(markers.into_iter().map(|it| format!("({})", it.as_ref())));
        match markers.is_empty() {
            true => Self::parse(spec),
            false => Self::parse(&format!("{spec}; {}", markers.join(" and "))),
        }
    }

    pub(super) fn is_archive(spec: &str) -> bool {
        ARCHIVES.iter().any(|suffix| spec.to_ascii_lowercase().ends_with(suffix))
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
