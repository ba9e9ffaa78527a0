//! What the ecosystems' parsers share.

const MAX_WORD_BYTES: usize = 256;
const MAX_QUOTED_CHARS: usize = 80;

/// Whether `text` is one short word of ASCII letters, digits and `punctuation`.
pub(super) fn is_made_of(text: &str, punctuation: &str) -> bool {
    (1..=MAX_WORD_BYTES).contains(&text.len())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it))
}

/// As [`is_made_of`], and it begins with a letter or a digit, which no flag or path of concern does.
pub(super) fn is_name(text: &str, punctuation: &str) -> bool {
    is_made_of(text, punctuation) && text.starts_with(|it: char| it.is_ascii_alphanumeric())
}

/// A requester's text, made fit for a message.
pub(super) fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(MAX_QUOTED_CHARS).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "…" } else { "" })
}

/// Puts a line's number, counted from 0, before a problem.
pub(super) fn at_line(index: usize) -> impl Fn(String) -> String {
    move |problem| format!("line {}: {problem}", index + 1)
}

pub(super) fn not_from_a_registry(spec: &str) -> String {
    format!(
        "{} is a path, a URL or a repository; only a registry's packages can be used",
        quoted(spec)
    )
}
