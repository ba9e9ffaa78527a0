//! Rewrites a line of an ignore file for the `ignore` crate, whose patterns are not quite Git's.

use std::str::Chars;

use ignore::gitignore::GitignoreBuilder;

use crate::text::as_utf8;

/// Adds the rules of an ignore file, in any of the encodings that editors save.
pub(crate) fn add_patterns(builder: &mut GitignoreBuilder, file: &[u8]) {
    let text = as_utf8(file).unwrap_or(file.into());
    for pattern in String::from_utf8_lossy(&text).lines().filter_map(translate) {
        // An invalid pattern matches nothing.
        let _ = builder.add_line(None, &pattern);
    }
}

/// Returns `None` for a line that Git would match nothing with.
fn translate(line: &str) -> Option<String> {
    let (mut rest, mut pattern) = (line.chars(), String::new());
    while let Some(character) = rest.next() {
        match character {
            '\\' => pattern.extend(['\\', rest.next()?]),
            // Git has no brace expansion.
            '{' | '}' => pattern.extend(['\\', character]),
            '[' => pattern += &class(&mut rest)?,
            _ => pattern.push(character),
        }
    }
    Some(pattern)
}

/// Translates a character class, starting after its `[`. The crate supports neither escapes nor
/// names such as `[:digit:]` in one.
fn class(rest: &mut Chars) -> Option<String> {
    let is_negated = rest.as_str().starts_with(['!', '^']);
    if is_negated {
        rest.next();
    }
    let (mut members, mut range_start, mut is_first) = (Vec::new(), None, true);
    loop {
        let character = rest.next()?;
        let after = rest.as_str();
        let name = after.strip_prefix(':').and_then(|it| it.split_once(']'));
        let name = name.and_then(|(name, after)| Some((name.strip_suffix(':')?, after)));
        match (character, range_start.take(), name) {
            (']', ..) if !is_first => break,
            ('[', _, Some((name, after))) => {
                let is_member = named_class(name)?;
                members.extend(('\x01'..='\x7f').filter(is_member).map(|it| (it, it)));
                *rest = after.chars();
            }
            ('-', Some(start), _) if !after.starts_with(']') => {
                let end = rest.next().and_then(|it| unescape(it, rest))?;
                members.extend((start <= end).then_some((start, end)));
            }
            _ => {
                let member = unescape(character, rest)?;
                members.push((member, member));
                range_start = Some(member);
            }
        }
        is_first = false;
    }
    let has = |it: &char| members.iter().any(|(start, end)| (start..=end).contains(&it));
    // `]`, `-`, `!` and `^` are special in some positions, so each is placed separately. No name
    // contains a slash.
    let plain = ('\x01'..='\x7f').filter(|it| has(it) && !"]-!^/".contains(*it));
    let mut text: String = [']'].into_iter().filter(has).chain(plain).collect();
    for (start, end) in members.iter().filter(|(_, end)| !end.is_ascii()) {
        text.extend([(*start).max('\u{80}'), '-', *end]);
    }
    // A NUL matches no name, and keeps the next characters out of the first position.
    text.push('\0');
    text.extend(['!', '^', '-'].into_iter().filter(has));
    Some(format!("[{}{text}]", if is_negated { "!" } else { "" }))
}

fn unescape(character: char, rest: &mut Chars) -> Option<char> {
    if character == '\\' { rest.next() } else { Some(character) }
}

fn named_class(name: &str) -> Option<fn(&char) -> bool> {
    Some(match name {
        "alnum" => char::is_ascii_alphanumeric,
        "alpha" => char::is_ascii_alphabetic,
        "blank" => |it| matches!(it, ' ' | '\t'),
        "cntrl" => char::is_ascii_control,
        "digit" => char::is_ascii_digit,
        "graph" => char::is_ascii_graphic,
        "lower" => char::is_ascii_lowercase,
        "print" => |it| matches!(it, ' '..='~'),
        "punct" => char::is_ascii_punctuation,
        "space" => char::is_ascii_whitespace,
        "upper" => char::is_ascii_uppercase,
        "xdigit" => char::is_ascii_hexdigit,
        _ => return None,
    })
}
