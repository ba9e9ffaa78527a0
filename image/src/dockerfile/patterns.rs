//! The wildcards of `.dockerignore`, of `--exclude`, and of the sources of `COPY`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use regex::Regex;

/// A pattern for a whole relative path. Only `**` crosses a slash.
#[derive(Debug)]
pub(crate) struct Pattern(Regex);

impl Pattern {
    pub(crate) fn new(pattern: &str) -> Result<Pattern, String> {
        let malformed = || format!("the pattern {pattern:?} is malformed");
        let literal = |character: char| regex::escape(&character.to_string());
        let (mut rest, mut regex) = (pattern.chars().peekable(), String::from("(?s)^"));
        while let Some(character) = rest.next() {
            match character {
                '*' if rest.next_if_eq(&'*').is_some() => match rest.next_if_eq(&'/') {
                    Some(_) => regex += "(?:.*/)?",
                    None if rest.peek().is_none() || regex.ends_with('^') => regex += ".*",
                    None => regex += "(?:.*/)?",
                },
                '*' => regex += "[^/]*",
                '?' => regex += "[^/]",
                '\\' => regex += &literal(rest.next().ok_or_else(malformed)?),
                '[' => {
                    regex += if rest.next_if_eq(&'^').is_some() { "[^/" } else { "[" };
                    loop {
                        match rest.next().ok_or_else(malformed)? {
                            ']' => break regex.push(']'),
                            '-' => regex.push('-'),
                            '\\' => regex += &literal(rest.next().ok_or_else(malformed)?),
                            member => regex += &literal(member),
                        }
                    }
                }
                _ => regex += &literal(character),
            }
        }
        Regex::new(&(regex + "$")).map(Pattern).map_err(|_| malformed())
    }

    pub(crate) fn matches(&self, path: &Path) -> bool {
        self.0.is_match(&String::from_utf8_lossy(path.as_os_str().as_bytes()))
    }
}

pub(crate) fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Resolves `.` and `..` as text, without leaving the root. The result is relative to the root.
pub(crate) fn cleaned(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// A list of patterns, of which the last that matches a path or one of its parents decides.
#[derive(Debug, Default)]
pub(crate) struct Ignored(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    pattern: Pattern,
    /// It starts with `!`.
    is_exception: bool,
    /// The directory in which all of its matches are.
    literal_prefix: String,
}

impl Ignored {
    /// Adds a line of a `.dockerignore` file.
    pub(crate) fn add(&mut self, line: &str) -> Result<(), String> {
        let (pattern, is_exception) = match line.trim().strip_prefix('!') {
            Some("") => return Err("a pattern must follow \"!\"".into()),
            Some(pattern) => (pattern.trim(), true),
            None => (line.trim(), false),
        };
        let is_outside = pattern == ".." || pattern.starts_with("../");
        let pattern = cleaned(pattern);
        if !line.starts_with('#') && !pattern.is_empty() && !is_outside {
            let plain = pattern.split('/').take_while(|it| !has_wildcard(it) && !it.contains('\\'));
            let literal_prefix = plain.collect::<Vec<_>>().join("/");
            self.0.push(Rule { pattern: Pattern::new(&pattern)?, is_exception, literal_prefix });
        }
        Ok(())
    }

    pub(crate) fn has(&self, path: &Path) -> bool {
        let parents = || path.ancestors().filter(|it| !it.as_os_str().is_empty());
        let last = self.0.iter().rfind(|rule| parents().any(|it| rule.pattern.matches(it)));
        last.is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception could bring back something in an ignored directory.
    pub(crate) fn may_keep_below(&self, dir: &Path) -> bool {
        self.0.iter().filter(|rule| rule.is_exception).any(|rule| {
            dir.starts_with(&rule.literal_prefix)
                || Path::new(&rule.literal_prefix).starts_with(dir)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_start_at_the_root_and_the_last_match_decides() {
        for (file, ignored, kept) in [
            ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md doc/a.md"),
            ("*/temp*\n*/*/tmp?", "a/temp.txt a/temporary/x a/b/tmp1", "temp a/b/temp a/b/tmp"),
            ("**/*.go\n**.pyc", "a.go a/b/c.go a/b.pyc", "a.gox"),
            ("/build/\n./dist\n a/../x ", "build build/a dist/b x", "src/build a"),
            ("# a\n #b\n.\n../c", "#b", "a c d"),
            ("*\n!src/keep", "a src src/other .git/x", "src/keep src/keep/deep"),
            ("docs/**\na/**/z", "docs/x docs/x/y a/z a/b/c/z", "docs a/b"),
            ("[a-c].txt\n[^x]y\nl\\[1\\]\nc++", "b.txt zy l[1] c++", "d.txt xy l1 cc"),
        ] {
            let mut rules = Ignored::default();
            file.lines().for_each(|line| rules.add(line).unwrap());
            ignored.split(' ').for_each(|it| assert!(rules.has(it.as_ref()), "{file:?} {it}"));
            kept.split(' ').for_each(|it| assert!(!rules.has(it.as_ref()), "{file:?} {it}"));
        }
        for malformed in ["[a", "a\\", "!", "[]"] {
            assert!(Ignored::default().add(malformed).is_err(), "{malformed}");
        }
    }
}
