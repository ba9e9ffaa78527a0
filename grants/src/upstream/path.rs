//! Paths that mean the same to every server.

use percent_encoding::percent_decode_str;

/// What Unicode normalisation turns into dots or slashes.
const LOOKALIKES: [char; 8] = [
    '\u{2024}', '\u{2025}', '\u{2026}', '\u{fe30}', '\u{fe52}', '\u{ff0e}', '\u{ff0f}', '\u{ff3c}',
];

/// Whether no decoding or normalization of `path` can escape one of its directory prefixes.
pub(super) fn is_plain(path: &str) -> bool {
    let Ok(decoded) = percent_decode_str(path).decode_utf8() else { return false };
    // A percent sign that is left could be decoded once more.
    let is_suspect = |c: char| c.is_control() || "%\\?#".contains(c) || LOOKALIKES.contains(&c);
    let is_dots = |segment: &str| {
        let name = segment.split(';').next().unwrap_or_default();
        name.contains('.') && name.chars().all(|c| c == '.' || c.is_whitespace())
    };
    !decoded.contains(is_suspect) && !decoded.contains("//") && !decoded.split('/').any(is_dots)
}
