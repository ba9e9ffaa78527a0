//! The file in which a runner passes a display. For each form it has a line `MIME LENGTH`, and
//! then so many bytes.

const MAX_MIME_LENGTH: usize = 100;

/// Each form's media type and content, or `None` unless the file is from one to `max` whole forms.
pub fn split_forms(mut file: &[u8], max: usize) -> Option<Vec<(&str, &[u8])>> {
    let mut forms = Vec::new();
    while forms.len() < max {
        let mut parts = file.splitn(2, |byte| *byte == b'\n');
        let (line, rest) = (parts.next()?, parts.next()?);
        let (mime, length) = str::from_utf8(line).ok()?.split_once(' ')?;
        let bytes;
        (bytes, file) = rest.split_at_checked(length.parse().ok()?)?;
        forms.push((Some(mime).filter(|it| is_mime(it))?, bytes));
        if file.is_empty() {
            return Some(forms);
        }
    }
    None
}

fn is_mime(text: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
    };
    text.len() <= MAX_MIME_LENGTH
        && text.split_once('/').is_some_and(|(kind, subtype)| is_name(kind) && is_name(subtype))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forms_are_split_by_their_lengths_up_to_a_count() {
        let longest = format!("a/{}", "b".repeat(98));
        let file = format!("image/svg+xml 2\n\n\n{longest} 0\n");
        let forms = vec![("image/svg+xml", &b"\n\n"[..]), (&longest, b"")];
        assert_eq!(split_forms(file.as_bytes(), 2), Some(forms));
        assert_eq!(split_forms(file.as_bytes(), 1), None);
    }

    #[test]
    fn a_false_length_or_an_odd_media_type_invalidates_the_file() {
        let long = format!("a/{} 0\n", "b".repeat(99));
        for file in [
            "",
            "a/b 0",
            "a/b 2\nc",
            "a/b 0\nc",
            "a/b -1\n",
            "a/b 99999999999999999999\n",
            "a/b 0\n../c 0\n",
            "a/b/c 0\n",
            "a/\x1b 0\n",
            "a 0\n",
            &long,
        ] {
            assert_eq!(split_forms(file.as_bytes(), 9), None, "{file:?}");
        }
    }
}
