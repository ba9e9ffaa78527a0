//! Parses untrusted JSON, checking its depth first.

use serde::Deserialize;

/// The deepest nesting of arrays and objects in a request, in inputs or in a result.
pub(crate) const MAX_DEPTH: usize = 128;

/// Pairs each byte with whether it belongs to a string.
fn with_quoting(text: &[u8]) -> impl Iterator<Item = (u8, bool)> {
    let (mut quoted, mut escaped) = (false, false);
    text.iter().map(move |&byte| {
        quoted ^= byte == b'"' && !escaped;
        escaped = quoted && byte == b'\\' && !escaped;
        (byte, quoted)
    })
}

/// Counts the commas outside strings.
pub(crate) fn commas(text: &[u8]) -> usize {
    with_quoting(text).filter(|byte| *byte == (b',', false)).count()
}

pub(crate) fn check_depth(text: &[u8]) -> Result<(), String> {
    let mut depth = 0usize;
    for (byte, _) in with_quoting(text).filter(|(_, quoted)| !quoted) {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
    }
    Ok(())
}

/// An error holds the path of the field at fault, which may be empty, and the problem.
pub(crate) fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T, (String, String)> {
    check_depth(text).map_err(|problem| (String::new(), problem))?;
    let mut parser = serde_json::Deserializer::from_slice(text);
    parser.disable_recursion_limit();
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| {
        let path = error.path().to_string().trim_matches(['.', '?']).to_owned();
        (path, error.into_inner().to_string())
    })?;
    parser.end().map_err(|error| (String::new(), error.to_string()))?;
    Ok(value)
}

/// Removes the whitespace from valid JSON, and leaves numbers as they were written.
pub(crate) fn compact(text: &[u8]) -> Vec<u8> {
    let kept = with_quoting(text).filter(|(byte, quoted)| *quoted || !byte.is_ascii_whitespace());
    kept.map(|(byte, _)| byte).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_is_counted_outside_strings_only() {
        let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        assert!(parse::<serde_json::Value>(nested(128).as_bytes()).is_ok());
        assert!(check_depth(nested(129).as_bytes()).is_err());
        assert!(check_depth(format!(r#"["\\", "\"{}"]"#, "[".repeat(200)).as_bytes()).is_ok());
    }

    #[test]
    fn compacting_keeps_strings_and_numbers() {
        let text = br#"{ "a \" b" : [ 1.0,
            123456789012345678901234567890 ] }"#;
        assert_eq!(compact(text), br#"{"a \" b":[1.0,123456789012345678901234567890]}"#);
    }
}
