//! Reads Python's `requirements`: a requirements file, a `pyproject.toml` or a lock.

use std::path::{Component, Path, PathBuf};

use toml::Table;

use super::lock::Lock;
use super::project;
use super::requirement::{Requirement, Wanted, hash, name};
use crate::packages::syntax::{ReadFile, Request, at_line, not_from_a_registry, quoted};

const PROJECT_FILE: &str = "pyproject.toml";
const MAX_INCLUDES: usize = 32;
const REGISTRY_OPTIONS: [&str; 7] = [
    "-i",
    "--index-url",
    "--extra-index-url",
    "--no-index",
    "--trusted-host",
    "-f",
    "--find-links",
];

impl Request for Wanted {
    fn add_name(&mut self, spec: &str) -> Result<(), String> {
        self.requirements.insert(Requirement::parse(spec)?);
        Ok(())
    }

    fn add_file(&mut self, text: &str, read: ReadFile) -> Result<(), String> {
        // No line of a requirements file starts like a table.
        if text.lines().any(|line| line.starts_with('[')) {
            return self.add_toml(&parse_toml(text)?, read);
        }
        let mut reader = Reader { wanted: self, read, included: Vec::new(), local: Vec::new() };
        reader.add_lines(text, Path::new(""), false)?;
        reader.add_local_projects()
    }
}

impl Wanted {
    fn add_toml(&mut self, file: &Table, read: ReadFile) -> Result<(), String> {
        let has = |key| file.contains_key(key);
        if has("lock-version") {
            Lock::new(self, file).add_standard()
        } else if has("metadata") && has("package") {
            if Lock::is_from_old_poetry(file) {
                let project = read(PROJECT_FILE.as_ref()).and_then(|text| parse_toml(&text));
                project.and_then(|it| project::add_project(self, &it, &[], true)).map_err(
                    |cause| {
                        format!("a lock from before Poetry 2 needs its {PROJECT_FILE}: {cause}")
                    },
                )?;
                self.pass_over("each hash of the lock", "it is from before Poetry 2");
            }
            Lock::new(self, file).add_poetry()
        } else if has("version") && has("package") {
            Lock::new(self, file).add_uv()
        } else if ["project", "tool", "dependency-groups", "build-system"].into_iter().any(has) {
            project::add_project(self, file, &[], true)
        } else {
            Err("this is not a pyproject.toml, uv.lock, poetry.lock or pylock.toml".into())
        }
    }
}

fn parse_toml(text: &str) -> Result<Table, String> {
    toml::from_str(text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        at_line(before.filter(|byte| *byte == b'\n').count())(error.message().into())
    })
}

struct Reader<'a> {
    wanted: &'a mut Wanted,
    read: ReadFile<'a>,
    included: Vec<(PathBuf, bool)>,
    /// Lines such as `-e .[test]`, without the option.
    local: Vec<String>,
}

impl Reader<'_> {
    /// `dir` is where the text is, relative to the first file.
    fn add_lines(&mut self, text: &str, dir: &Path, is_constraints: bool) -> Result<(), String> {
        let mut lines =
            text.trim_start_matches('\u{feff}').lines().map(without_comment).enumerate();
        while let Some((index, first)) = lines.next() {
            let mut line = first.to_owned();
            while line.ends_with('\\') {
                line.pop();
                line += lines.next().map_or("", |(_, next)| next);
            }
            match line.trim() {
                "" => Ok(()),
                line if line.starts_with('-') => self.add_option(line, dir),
                line if is_local(line) => self.add_editable(line),
                line => self.add_requirement(line, is_constraints),
            }
            .map_err(at_line(index))?;
        }
        Ok(())
    }

    fn add_requirement(&mut self, line: &str, is_constraint: bool) -> Result<(), String> {
        let mut parts = line.split("--hash");
        let mut requirement = Requirement::parse(parts.next().unwrap_or_default().trim())?;
        requirement.hashes = parts.map(hash).collect::<Result<_, _>>()?;
        let Wanted { constraints, requirements, .. } = self.wanted;
        if is_constraint { constraints } else { requirements }.insert(requirement);
        Ok(())
    }

    fn add_option(&mut self, line: &str, dir: &Path) -> Result<(), String> {
        let (option, value) = match line.split_at_checked(2).filter(|it| it.0 != "--") {
            Some(short) => short,
            None => line.split_once([' ', '\t', '=']).unwrap_or((line, "")),
        };
        let value = value.trim().trim_matches(['"', '\'']);
        match option {
            // One hash makes pip require them all.
            "--require-hashes" => {}
            "--prefer-binary" | "--pre" => _ = self.wanted.options.insert(option.into()),
            "--only-binary" | "--no-binary" => self.add_format_option(option, value)?,
            "-r" | "--requirement" => self.include(&dir.join(value), false)?,
            "-c" | "--constraint" => self.include(&dir.join(value), true)?,
            "-e" | "--editable" => self.add_editable(value)?,
            // Its value may have a password.
            _ if REGISTRY_OPTIONS.contains(&option) => self.wanted.pass_over_registry(option),
            _ => return Err(format!("the option {} is not supported", quoted(option))),
        }
        Ok(())
    }

    fn add_format_option(&mut self, option: &str, value: &str) -> Result<(), String> {
        if option == "--no-binary" {
            self.wanted.pass_over(option, "a wheel is preferred");
            return Ok(());
        }
        for item in value.split(',').map(|it| it.trim().trim_matches(['"', '\''])) {
            if item == ":none:" {
                self.wanted.options.retain(|other| !other.starts_with(option));
                continue;
            }
            let project = if item == ":all:" { Some(item.into()) } else { name(item) };
            let project = project.ok_or_else(|| {
                format!("{option} takes projects' names or :all:, not {}", quoted(item))
            })?;
            self.wanted.options.insert(format!("{option}={project}"));
        }
        Ok(())
    }

    fn include(&mut self, path: &Path, is_constraints: bool) -> Result<(), String> {
        let (path, shown) = (without_dots(path), quoted(&path.to_string_lossy()));
        if self.included.contains(&(path.clone(), is_constraints)) {
            return Ok(());
        } else if self.included.len() == MAX_INCLUDES {
            return Err(format!("it includes more than {MAX_INCLUDES} files"));
        }
        self.included.push((path.clone(), is_constraints));
        let text =
            (self.read)(&path).map_err(|cause| format!("cannot include {shown}: {cause}"))?;
        self.add_lines(&text, path.parent().unwrap_or(&path), is_constraints)
            .map_err(|problem| format!("in {shown}, {problem}"))
    }

    fn add_editable(&mut self, value: &str) -> Result<(), String> {
        if value.contains(':') && !value.starts_with("file:.") {
            return Err(not_from_a_registry(value));
        }
        let path = value.split(';').next().unwrap_or_default().trim();
        self.local.push(path.trim_start_matches("file:").into());
        Ok(())
    }

    /// A file with hashes already lists all that its local projects need.
    fn add_local_projects(self) -> Result<(), String> {
        let is_complete = self.wanted.requirements.iter().any(|it| !it.hashes.is_empty());
        if self.local.len() > MAX_INCLUDES {
            return Err(format!("it names more than {MAX_INCLUDES} local projects"));
        }
        for line in &self.local {
            self.wanted.pass_over_local(line);
            let (dir, extras) = line.trim_end_matches(']').split_once('[').unwrap_or((line, ""));
            let extras = Vec::from_iter(extras.split([',', ' ']).filter(|it| !it.is_empty()));
            let path = without_dots(&Path::new(dir).join(PROJECT_FILE));
            let mut add = || {
                let file = parse_toml(&(self.read)(&path)?)?;
                project::add_project(self.wanted, &file, &extras, false)
            };
            // The other lines may well list them.
            if !is_complete && let Err(cause) = add() {
                let what = format!("what {} depends on", quoted(line));
                self.wanted.pass_over(&what, &format!("{PROJECT_FILE}: {cause}"));
            }
        }
        Ok(())
    }
}

/// Whether a line names a directory. An archive is a package, and is refused.
fn is_local(line: &str) -> bool {
    line.starts_with('.') && !Requirement::is_archive(line)
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components().filter(|part| *part != Component::CurDir) {
        match part {
            Component::ParentDir if plain.file_name().is_some() => _ = plain.pop(),
            other => plain.push(other),
        }
    }
    plain
}

fn without_comment(line: &str) -> &str {
    let begins_word = |&at: &usize| at == 0 || line[..at].ends_with(char::is_whitespace);
    let comment = line.match_indices('#').map(|(at, _)| at).find(begins_word);
    line[..comment.unwrap_or(line.len())].trim_end()
}
