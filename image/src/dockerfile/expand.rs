//! Removes a word's quotes and replaces its variables, as Docker does outside of `RUN`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use regex::{NoExpand, Regex};

pub(crate) type Variables = BTreeMap<String, String>;

/// `ENV A=$A$A` doubles a value on each line.
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: u32 = 32;

pub(super) fn word(text: &str, escape: char, variables: &Variables) -> Result<String, String> {
    Reader { rest: text.chars().peekable(), escape, has_quotes: true, variables, depth: 0 }
        .until(None, false)
        .map_err(|problem| format!("in {:.100}: {problem}", format!("{text:?}")))
}

/// In a heredoc, quotes are ordinary characters.
pub(super) fn heredoc(text: &str, variables: &Variables) -> Result<String, String> {
    Reader { rest: text.chars().peekable(), escape: '\\', has_quotes: false, variables, depth: 0 }
        .until(None, false)
        .map_err(|problem| format!("in its heredoc: {problem}"))
}

/// The word that expands to `text`, but for the characters in `except`, which keep their meaning.
pub(super) fn quoted(text: &str, except: &str) -> String {
    let escape = |c| ("\\\"'$".contains(c) && !except.contains(c)).then_some('\\');
    text.chars().flat_map(|c| escape(c).into_iter().chain([c])).collect()
}

struct Reader<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    has_quotes: bool,
    variables: &'a Variables,
    depth: u32,
}

impl Reader<'_> {
    /// A pattern keeps its escapes, since they tell a literal `*` from a wildcard.
    fn until(&mut self, end: Option<char>, is_pattern: bool) -> Result<String, String> {
        let (mut text, mut quote) = (String::new(), None);
        loop {
            if text.len() > MAX_BYTES {
                return Err("its value is larger than 1 MiB".into());
            }
            match (self.rest.next(), quote) {
                (next, None) if next == end => return Ok(text),
                (None, _) => return Err(format!("a {} is missing", quote.or(end).unwrap_or('}'))),
                (next, Some(_)) if next == quote => quote = None,
                (Some(next), Some('\'')) => text.push(next),
                (Some(next @ ('"' | '\'')), None) if self.has_quotes => quote = Some(next),
                (Some('$'), _) => text += &self.variable()?,
                (Some(next), _) if next == self.escape => {
                    let is_special = |it: &char| quote.is_none() || ['"', '$', next].contains(it);
                    let escaped = self.rest.next_if(is_special);
                    text.extend(is_pattern.then_some('\\'));
                    text.extend(escaped.or(quote.map(|_| next)));
                }
                (Some(next), _) => text.push(next),
            }
        }
    }

    fn variable(&mut self) -> Result<String, String> {
        let is_braced = self.rest.next_if_eq(&'{').is_some();
        let name = self.name();
        let value = self.variables.get(&name).map(String::as_str);
        match (is_braced, name.is_empty()) {
            (false, true) => return Ok("$".into()),
            (false, false) => return Ok(value.unwrap_or_default().into()),
            (true, true) => return Err("${ is not followed by a name".into()),
            (true, false) => self.depth += 1,
        }
        if self.depth > MAX_DEPTH {
            return Err(format!("variables are nested more than {MAX_DEPTH} deep"));
        }
        let modified = self.modified(&name, value);
        self.depth -= 1;
        modified
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.rest.next_if(|it| "@*#?-$!".contains(*it)) {
            return special.into();
        }
        let is_number = self.rest.peek().is_some_and(char::is_ascii_digit);
        let belongs =
            |it: &char| it.is_ascii_digit() || !is_number && (it.is_alphabetic() || *it == '_');
        std::iter::from_fn(|| self.rest.next_if(belongs)).collect()
    }

    /// Reads what follows the name in `${NAME…}`.
    fn modified(&mut self, name: &str, value: Option<&str>) -> Result<String, String> {
        let has_colon = self.rest.next_if_eq(&':').is_some();
        let (set, value) = (value.filter(|it| !has_colon || !it.is_empty()), value.unwrap_or(""));
        match (self.rest.next().ok_or("a } is missing")?, has_colon) {
            ('}', false) => Ok(value.into()),
            ('-', _) => self.until(Some('}'), false).map(|word| set.map_or(word, String::from)),
            ('+', _) => self.until(Some('}'), false).map(|word| set.map_or("".into(), |_| word)),
            ('?', _) => match (self.until(Some('}'), false)?, set) {
                (_, Some(value)) => Ok(value.into()),
                (message, None) if message.is_empty() => Err(format!("{name} has no value")),
                (message, None) => Err(format!("{name}: {message}")),
            },
            (side @ ('#' | '%'), false) => {
                let is_longest = self.rest.next_if_eq(&side).is_some();
                let pattern = self.until(Some('}'), true)?;
                let (removed, kept) = if is_longest { (".*", "(.*?)") } else { (".*?", "(.*)") };
                let whole = match side {
                    '#' => format!("^{}(.*)$", translate(&pattern, removed)),
                    _ => format!("^{kept}{}$", translate(&pattern, removed)),
                };
                Ok(compile(&whole)?.replace(value, "$1").into())
            }
            ('/', false) => {
                let count = if self.rest.next_if_eq(&'/').is_some() { 0 } else { 1 };
                let pattern = compile(&translate(&self.until(Some('/'), true)?, ".*"))?;
                let new = self.until(Some('}'), false)?;
                if count == 0 && pattern.find_iter(value).count() * new.len() > MAX_BYTES {
                    return Err("its value is larger than 1 MiB".into());
                }
                Ok(pattern.replacen(value, count, NoExpand(&new)).into())
            }
            (other, _) => Err(format!(
                "the modifier {}{other} is not known",
                if has_colon { ":" } else { "" }
            )),
        }
    }
}

/// Only `*` and `?` are wildcards in a modifier's pattern.
fn translate(pattern: &str, star: &str) -> String {
    let (mut characters, mut regex) = (pattern.chars(), String::new());
    while let Some(character) = characters.next() {
        regex += &match character {
            '*' => star.into(),
            '?' => ".".into(),
            '\\' => regex::escape(&String::from_iter(characters.next())),
            _ => regex::escape(&character.to_string()),
        };
    }
    regex
}

fn compile(regex: &str) -> Result<Regex, String> {
    Regex::new(&format!("(?s){regex}")).map_err(|_| "its pattern is too large".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> Result<String, String> {
        let pairs = [("A", "one two"), ("EMPTY", ""), ("P", "/usr/lib/x.tar.gz"), ("V", "v1.2.3")];
        word(text, '\\', &pairs.map(|(name, value)| (name.into(), value.into())).into())
    }

    #[test]
    fn quotes_escapes_and_modifiers_give_what_a_shell_would() {
        for (text, expected) in [
            ("$A-${A}_$A_", "one two-one two_"),
            (r#"'$A' "$A" \$A "\$A\n\"" a\ b"#, r#"$A one two $A $A\n" a b"#),
            ("5$ $1x $$", "5$ x "),
            ("${NO:-${A}} ${EMPTY:-x} ${EMPTY-x}.", "one two x ."),
            ("${A:+y} ${EMPTY:+y} ${EMPTY+y} ${NO+y}.", "y  y ."),
            ("${NO:-\"a}b\"} ${EMPTY?}", "a}b "),
            ("${P#*/} ${P##*/} ${V#v} ${V#x}", "usr/lib/x.tar.gz x.tar.gz 1.2.3 v1.2.3"),
            ("${P%.*} ${P%%.*} ${V%.?}", "/usr/lib/x.tar /usr/lib/x v1.2"),
            (r"${V/./_} ${V//./} ${P//\//-} ${V/1*/$A}", "v1_2.3 v123 -usr-lib-x.tar.gz vone two"),
        ] {
            assert_eq!(expanded(text).as_deref(), Ok(expected), "{text}");
        }
        let awkward = r#"it's "$A" \ ${"#;
        assert_eq!(expanded(&quoted(awkward, "")).unwrap(), awkward);
    }

    #[test]
    fn a_malformed_word_is_refused_with_its_cause() {
        let deep = "${A:-".repeat(100_000);
        for (text, cause) in [
            ("${A", "a } is missing"),
            ("'a", "a ' is missing"),
            ("${}", "not followed by a name"),
            ("${A:1:2}", "modifier :1 is not known"),
            ("${EMPTY:?give it}", "EMPTY: give it"),
            (&deep, "nested"),
        ] {
            assert!(expanded(text).unwrap_err().contains(cause), "{text:.20}");
        }
    }
}
