//! Conversions for text from users and guests.

use std::borrow::Cow;

/// Shortens a guest's text and replaces its control characters, so that it is safe to print or log.
pub(crate) fn printable(text: &str) -> String {
    text.chars().take(2000).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Drops a byte order mark, and converts UTF-16 that has one.
pub fn as_utf8(text: &[u8]) -> Result<Cow<'_, [u8]>, &'static str> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match text {
        [0xef, 0xbb, 0xbf, rest @ ..] => return Ok(rest.into()),
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        _ => return Ok(text.into()),
    };
    let (pairs, odd) = rest.as_chunks();
    match char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>() {
        Ok(text) if odd.is_empty() => Ok(text.into_bytes().into()),
        _ => Err("it starts as UTF-16 but is not valid UTF-16"),
    }
}
