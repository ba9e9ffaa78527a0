//! Compares a case's output with what is expected, in time and memory that are linear in both.

use std::str::FromStr;

use serde::Serialize;

use crate::Error;

/// How much of a long line is shown on each side of where it differs.
const CONTEXT_BYTES: usize = 80;

/// How a case's output is compared with what is expected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compare {
    /// Line ends, and white space at the end of a line or of the text, do not count.
    #[default]
    Trimmed,
    /// Every byte counts.
    Exact,
    /// Only the words count, and not the white space between them.
    Tokens,
}

impl FromStr for Compare {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match &*name.to_ascii_lowercase() {
            "trimmed" => Ok(Self::Trimmed),
            "exact" => Ok(Self::Exact),
            "tokens" => Ok(Self::Tokens),
            _ => {
                let name: String = name.chars().take(100).collect();
                Err(Error::invalid("compare", format!("{name:?} is not trimmed, exact or tokens")))
            }
        }
    }
}

/// Where a wrong answer first differs from the expected one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Difference {
    /// Such as `line 3` of the output, or `result[2]`.
    pub place: String,
    /// What should be there, shortened if it is long. Null if nothing should.
    pub expected: Option<String>,
    /// What is there, likewise.
    pub actual: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rules {
    pub(super) compare: Compare,
    pub(super) tolerance: Option<f64>,
}

impl Difference {
    pub(super) fn new(place: String, expected: Option<&[u8]>, actual: Option<&[u8]>) -> Self {
        let pairs = expected.unwrap_or_default().iter().zip(actual.unwrap_or_default());
        let at = pairs.take_while(|(expected, actual)| expected == actual).count();
        let shorten = |text: &[u8]| {
            let is_boundary = |index: &usize| text.get(*index).is_none_or(|it| it & 0xc0 != 0x80);
            let boundary = |index: usize| (index..index + 4).find(is_boundary).unwrap_or(index);
            let start = at.checked_sub(CONTEXT_BYTES).map_or(0, boundary);
            let end = boundary(at + CONTEXT_BYTES).min(text.len());
            let mark = |is_cut| if is_cut { "…" } else { "" };
            let part = String::from_utf8_lossy(&text[start..end]);
            format!("{}{part}{}", mark(start > 0), mark(end < text.len()))
        };
        Self { place, expected: expected.map(shorten), actual: actual.map(shorten) }
    }
}

impl Rules {
    pub(super) fn check(self) -> Result<(), Error> {
        match self.tolerance {
            Some(tolerance) if !(0.0..f64::INFINITY).contains(&tolerance) => {
                Err(Error::invalid("tolerance", "it must be a number from 0, such as 1e-6"))
            }
            Some(_) if self.compare == Compare::Exact => {
                Err(Error::invalid("tolerance", "compare exact has none; use trimmed or tokens"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn compare_text(self, expected: &[u8], actual: &[u8]) -> Option<Difference> {
        let texts = [expected, actual];
        // It is an editor's, and no program is expected to print it.
        let unmarked = texts.map(|text| text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text));
        match self.compare {
            Compare::Exact => first_difference(texts.map(lines), |a, b| a == b),
            Compare::Trimmed => {
                let trimmed = unmarked.map(|text| {
                    lines(text.trim_ascii_end()).map(|(number, it)| (number, it.trim_ascii_end()))
                });
                first_difference(trimmed, |expected, actual| self.is_same_line(expected, actual))
            }
            Compare::Tokens => {
                let tokens = unmarked.map(|text| {
                    lines(text).flat_map(|(number, line)| {
                        let words = line.split(u8::is_ascii_whitespace);
                        words.filter(|word| !word.is_empty()).map(move |word| (number, word))
                    })
                });
                first_difference(tokens, |expected, actual| self.is_same_word(expected, actual))
            }
        }
    }

    fn is_same_line(self, expected: &[u8], actual: &[u8]) -> bool {
        let [mut wanted, mut given] = [expected, actual]
            .map(|line| line.chunk_by(|a, b| a.is_ascii_whitespace() == b.is_ascii_whitespace()));
        expected == actual
            || wanted.all(|word| given.next().is_some_and(|other| self.is_same_word(word, other)))
                && given.next().is_none()
    }

    fn is_same_word(self, expected: &[u8], actual: &[u8]) -> bool {
        expected == actual || self.is_close(expected, actual)
    }

    /// Whether both are finite numbers, within the tolerance.
    pub(super) fn is_close(self, expected: &[u8], actual: &[u8]) -> bool {
        self.tolerance.is_some_and(|tolerance| {
            number(expected).zip(number(actual)).is_some_and(|(expected, actual)| {
                // Rounding to binary must not turn an error of just the tolerance into more.
                (expected - actual).abs() <= tolerance * expected.abs().max(1.0) * (1.0 + 1e-9)
            })
        })
    }
}

pub(super) fn number(word: &[u8]) -> Option<f64> {
    str::from_utf8(word).ok()?.parse().ok().filter(|it: &f64| it.is_finite())
}

/// Each with its number and its line feed.
fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    (1..).zip(text.split_inclusive(|byte| *byte == b'\n'))
}

fn first_difference<'a>(
    [mut expected, mut actual]: [impl Iterator<Item = (usize, &'a [u8])>; 2],
    is_same: impl Fn(&[u8], &[u8]) -> bool,
) -> Option<Difference> {
    loop {
        let (expected, actual) = (expected.next(), actual.next());
        let (line, _) = actual.or(expected)?;
        let [expected, actual] = [expected, actual].map(|part| part.map(|(_, text)| text));
        if !expected.zip(actual).is_some_and(|(expected, actual)| is_same(expected, actual)) {
            return Some(Difference::new(format!("line {line}"), expected, actual));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Compare::{Exact, Tokens, Trimmed};
    use super::*;

    fn differ(rules: Rules, expected: &str, actual: &str) -> Option<Difference> {
        rules.compare_text(expected.as_bytes(), actual.as_bytes())
    }

    #[test]
    fn each_way_of_comparing_ignores_only_what_it_says() {
        for (expected, actual, accepting) in [
            ("1 2\n3\n", "1 2\n3\n", &[Exact, Trimmed, Tokens][..]),
            ("", "", &[Exact, Trimmed, Tokens]),
            ("1 2\n3\n", "1 2 \t\r\n3", &[Trimmed, Tokens]),
            ("\u{feff}1\r\n\r\n", "1\n", &[Trimmed, Tokens]),
            ("", " \n\n", &[Trimmed, Tokens]),
            ("1 2\n3\n", "1  2\n3\n", &[Tokens]),
            ("1\n2\n", "\n1\n2\n", &[Tokens]),
            ("1\n2\n", " 1 2\n", &[Tokens]),
            ("1 2", "12", &[]),
            ("1\n2", "1", &[]),
            ("1", "1\n2", &[]),
            ("1.0", "1", &[]),
            ("yes", "YES", &[]),
        ] {
            for compare in [Exact, Trimmed, Tokens] {
                let difference = differ(Rules { compare, tolerance: None }, expected, actual);
                assert_eq!(difference.is_none(), accepting.contains(&compare), "{actual:?}");
            }
        }
    }

    #[test]
    fn a_tolerance_is_absolute_or_relative_and_only_for_finite_numbers() {
        for compare in [Trimmed, Tokens] {
            let rules = Rules { compare, tolerance: Some(1e-3) };
            for (expected, actual, is_accepted) in [
                ("x 0.5 2", "x 0.501 2.000", true),
                ("0", "-1e-3", true),
                ("1000000", "1000999", true),
                ("nan", "nan", true),
                ("0.5", "0.5011", false),
                ("1000000", "1001001", false),
                ("1", "nan", false),
                ("1e308", "inf", false),
                ("1e999", "2e999", false),
                ("1 2", "1.0", false),
                ("1", "1.0 2", false),
            ] {
                assert_eq!(differ(rules, expected, actual).is_none(), is_accepted, "{actual:?}");
            }
        }
    }

    #[test]
    fn a_difference_has_its_line_and_the_text_around_it() {
        let shown = |compare, expected: &str, actual: &str| {
            let it = differ(Rules { compare, tolerance: None }, expected, actual).unwrap();
            format!("{}: {:?} {:?}", it.place, it.expected, it.actual)
        };
        assert_eq!(shown(Trimmed, "a\nb c", "a\nb d"), r#"line 2: Some("b c") Some("b d")"#);
        assert_eq!(shown(Trimmed, "a\nb", "a\n"), r#"line 2: Some("b") None"#);
        assert_eq!(shown(Tokens, "a b", "a\n\nb c"), r#"line 3: None Some("c")"#);
        assert_eq!(shown(Exact, "a\n", "a"), r#"line 1: Some("a\n") Some("a")"#);
        let (long, kept) = ("☕".repeat(1000), "☕".repeat(26));
        let text = shown(Trimmed, &format!("{long}1{long}"), &format!("{long}2"));
        assert_eq!(text, format!(r#"line 1: Some("…{kept}1{kept}☕…") Some("…{kept}2")"#));
    }
}
