//! What the ecosystems' parsers share.

use std::path::Path;

const MAX_WORD_BYTES: usize = 256;
const MAX_QUOTED_CHARS: usize = 80;

/// Whether `text` is one short word of ASCII letters, digits and `punctuation`.
pub(super) fn is_made_of(text: &str, punctuation: &str) -> bool {
    (1..=MAX_WORD_BYTES).contains(&text.len())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it))
}

/// Like [`is_made_of`], but it must start with a letter or digit, so it cannot be a flag.
pub(super) fn is_name(text: &str, punctuation: &str) -> bool {
    is_made_of(text, punctuation) && text.starts_with(|it: char| it.is_ascii_alphanumeric())
}

/// Quotes and truncates untrusted text for an error message.
pub(super) fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(MAX_QUOTED_CHARS).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}

/// Prefixes an error with its line number. `index` counts from 0.
pub(super) fn at_line(index: usize) -> impl Fn(String) -> String {
    move |problem| format!("line {}: {problem}", index + 1)
}

pub(super) fn not_from_a_registry(spec: &str) -> String {
    format!(
        "{} is a path, a URL or a repository; only a registry's packages can be used",
        quoted(spec)
    )
}

/// Gives the text of a file that requirements include, by its path relative to them.
pub(crate) type ReadFile<'a> = &'a dyn Fn(&Path) -> Result<String, String>;

/// An ecosystem's request parser. Errors are messages for the requester.
pub(super) trait Request: Default + PartialEq {
    /// Takes one entry of `packages`.
    fn add_name(&mut self, spec: &str) -> Result<(), String>;
    /// Takes the text of a requirements or lock file. It comes before any name.
    fn add_file(&mut self, text: &str, read: ReadFile) -> Result<(), String>;
}
