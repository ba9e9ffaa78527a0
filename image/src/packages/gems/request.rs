//! Gems as `gem install` takes them, and Gemfile.lock.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::packages::syntax::{
    ReadFile, Request, at_line, is_made_of, is_name, not_from_a_registry, quoted,
};

const OPERATORS: [&str; 7] = ["~>", ">=", "<=", "!=", "=", ">", "<"];
const IGNORED_SECTIONS: [&str; 3] = ["PLATFORMS", "RUBY VERSION", "BUNDLED WITH"];
const NOT_A_LOCK: &str = "this is not a Gemfile.lock. A Gemfile is a program, and cannot be used";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub(in crate::packages) struct Wanted {
    /// Each gem's version constraints, such as `~> 2.1`.
    gems: BTreeMap<String, BTreeSet<String>>,
    /// The direct dependencies.
    pub(super) direct: BTreeSet<String>,
    /// SHA-256, by `NAME-VERSION[-PLATFORM]`.
    checksums: BTreeMap<String, String>,
}

impl Request for Wanted {
    fn add_name(&mut self, spec: &str) -> Result<(), String> {
        if spec.contains(['/', '\\']) || spec.ends_with(".gem") {
            return Err(not_from_a_registry(spec));
        }
        let end = spec.find([':', ' ', '~', '>', '<', '=', '!']).unwrap_or(spec.len());
        let (name, rest) = (&spec[..end], spec[end..].trim_start_matches(':'));
        let clauses = rest.split(',').map(str::trim).filter(|clause| !clause.is_empty());
        match clauses.map(parse_constraint).collect::<Option<Vec<_>>>() {
            Some(constraints) if is_name(name, "-_.") => {
                self.gems.entry(name.into()).or_default().extend(constraints);
                self.direct.insert(name.into());
                Ok(())
            }
            _ => Err(format!("{} is not a gem such as \"rack\" or \"rack:~>3.1\"", quoted(spec))),
        }
    }

    fn add_file(&mut self, text: &str, _: ReadFile) -> Result<(), String> {
        let (mut section, mut ranks) = ("", BTreeMap::new());
        for (index, line) in text.lines().map(str::trim_end).enumerate() {
            if line.starts_with(|it: char| it != ' ') {
                section = line;
            }
            self.add_line(section, line, &mut ranks).map_err(at_line(index))?;
        }
        // Bundler also lists itself, and gems for other platforms.
        self.direct.retain(|name| self.gems.contains_key(name));
        Ok(())
    }
}

impl Wanted {
    /// `ranks` records, for each gem, how well the chosen release's platform matches the guest.
    fn add_line<'a>(
        &mut self,
        section: &str,
        line: &'a str,
        ranks: &mut BTreeMap<&'a str, u8>,
    ) -> Result<(), String> {
        let entry = line.trim_start();
        let malformed = || format!("{} is not a gem with its version", quoted(entry));
        match (section, line.len() - entry.len()) {
            ("GEM", 4) => {
                let (name, release, _) = parse_lock_entry(entry).ok_or_else(malformed)?;
                // What follows a hyphen is a platform, and the guest's may not be listed.
                let (version, platform) = release.split_once('-').unwrap_or((release, ""));
                let version = parse_constraint(version).ok_or_else(malformed)?;
                let rank = match platform {
                    "x86_64-linux" | "x86_64-linux-gnu" => 2,
                    "" => 1,
                    _ => 0,
                };
                if ranks.get(name).is_none_or(|best| rank > *best) {
                    ranks.insert(name, rank);
                    self.gems.insert(name.into(), [version].into());
                }
            }
            ("DEPENDENCIES", 2) => {
                self.direct.extend(entry.split([' ', '!']).next().map(Into::into))
            }
            ("CHECKSUMS", 2) => {
                let (name, release, rest) = parse_lock_entry(entry).ok_or_else(malformed)?;
                if let Some(hex) = rest.split([' ', ',']).find_map(|it| it.strip_prefix("sha256="))
                {
                    self.checksums.insert(format!("{name}-{release}"), hex.to_ascii_lowercase());
                }
            }
            // A gem's own lock file lists the gem this way. Its dependencies are under GEM.
            ("PATH" | "GIT", 2) if entry != "remote: ." && entry.starts_with("remote: ") => {
                return Err(not_from_a_registry(&entry["remote: ".len()..]));
            }
            ("GEM" | "DEPENDENCIES" | "CHECKSUMS" | "PATH" | "GIT", _) => {}
            _ if IGNORED_SECTIONS.contains(&section) => {}
            _ => return Err(NOT_A_LOCK.into()),
        }
        Ok(())
    }
}

/// The three parts of `name (release) rest`.
fn parse_lock_entry(entry: &str) -> Option<(&str, &str, &str)> {
    let (name, rest) = entry.split_once(" (")?;
    let (release, rest) = rest.split_once(')')?;
    (is_name(name, "-_.") && is_name(release, "-_.")).then_some((name, release, rest))
}

fn parse_constraint(clause: &str) -> Option<String> {
    let operator = OPERATORS.iter().find(|operator| clause.starts_with(*operator));
    let version = clause[operator.map_or(0, |it| it.len())..].trim();
    let is_version = version.starts_with(|it: char| it.is_ascii_digit())
        && version.split('.').all(|part| is_made_of(part, ""));
    is_version.then(|| format!("{} {version}", operator.unwrap_or(&"=")))
}
