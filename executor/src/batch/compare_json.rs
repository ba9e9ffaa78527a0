//! Compares a function's result with what is expected. Both stay text, so no integer is rounded.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::compare::{Difference, Rules, number};

/// No way of writing the same value is this many times longer, beyond [`SLACK_BYTES`].
const MAX_GROWTH: usize = 32;
const SLACK_BYTES: usize = 4096;
const MAX_PLACE_CHARS: usize = 200;

impl Rules {
    /// Both must be valid JSON, of a depth that has been checked.
    pub(super) fn compare_json(self, expected: &str, actual: Option<&str>) -> Option<Difference> {
        let Difference { place, expected, actual } = self.compare_values(Some(expected), actual)?;
        Some(Difference { place: format!("result{place:.MAX_PLACE_CHARS$}"), expected, actual })
    }

    fn compare_values(self, expected: Option<&str>, actual: Option<&str>) -> Option<Difference> {
        let here = || {
            Some(Difference::new(
                String::new(),
                expected.map(str::as_bytes),
                actual.map(str::as_bytes),
            ))
        };
        let Some((expected, actual)) = expected.zip(actual) else { return here() };
        let inside = |place: String, it: Difference| Difference { place: place + &it.place, ..it };
        if expected == actual {
            None
        } else if actual.len() > MAX_GROWTH * expected.len() + SLACK_BYTES {
            // A guest must not make us list far more values than the caller has sent.
            here()
        } else if let Some([expected, actual]) = parse::<Vec<&RawValue>>(expected, actual) {
            (0..expected.len().max(actual.len())).find_map(|index| {
                let [expected, actual] = [&expected, &actual].map(|it| Some(it.get(index)?.get()));
                self.compare_values(expected, actual).map(|it| inside(format!("[{index}]"), it))
            })
        } else if let Some([expected, actual]) =
            parse::<BTreeMap<String, &RawValue>>(expected, actual)
        {
            let extra = actual.keys().filter(|key| !expected.contains_key(*key));
            expected.keys().chain(extra).find_map(|key| {
                let [expected, actual] = [&expected, &actual].map(|it| Some(it.get(key)?.get()));
                self.compare_values(expected, actual).map(|it| inside(format!("[{key:?}]"), it))
            })
        } else if let Some([expected, actual]) = parse::<String>(expected, actual) {
            (expected != actual).then(here)?
        } else {
            (!self.is_same_number(expected.as_bytes(), actual.as_bytes())).then(here)?
        }
    }

    /// Languages differ in whether they write 1 or 1.0. Two integers must have the same digits.
    fn is_same_number(self, expected: &[u8], actual: &[u8]) -> bool {
        let is_integer = |text: &[u8]| text.iter().all(|it| it.is_ascii_digit() || *it == b'-');
        let are_integers = is_integer(expected) && is_integer(actual);
        let is_equal =
            |(expected, actual)| expected == actual && (expected == 0.0 || !are_integers);
        number(expected).zip(number(actual)).is_some_and(is_equal)
            || self.is_close(expected, actual)
    }
}

/// `None` unless both are of this type.
fn parse<'a, T: Deserialize<'a>>(expected: &'a str, actual: &'a str) -> Option<[T; 2]> {
    Some([serde_json::from_str(expected).ok()?, serde_json::from_str(actual).ok()?])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(tolerance: Option<f64>, expected: &str, actual: &str) -> Option<String> {
        let rules = Rules { tolerance, ..Rules::default() };
        rules.compare_json(expected, Some(actual)).map(|difference| difference.place)
    }

    #[test]
    fn the_same_value_may_be_written_in_another_way() {
        for (expected, actual) in [
            (r#"{"a": [1, "é"], "b": null}"#, r#"{"b":null,"a":[1.0,"\u00e9"]}"#),
            ("[10000000000, 0.1, 0]", "[1.0E10,0.10000000000000001,-0]"),
            ("123456789012345678901234567890", "123456789012345678901234567890"),
        ] {
            assert_eq!(place(None, expected, actual), None);
        }
        assert_eq!(place(Some(1e-6), r#"[0.3, "1"]"#, r#"[0.30000000000000004,"1"]"#), None);
    }

    #[test]
    fn another_value_differs_at_its_place() {
        let huge = format!("[{}1]", "1,".repeat(10_000));
        for (expected, actual, at) in [
            ("123456789012345678901234567890", "123456789012345678901234567891", "result"),
            ("0.3", "0.30000000000000004", "result"),
            ("1", "true", "result"),
            ("1", r#""1""#, "result"),
            ("[]", "{}", "result"),
            ("null", "0", "result"),
            ("[1, [2, 3]]", "[1,[2]]", "result[1][1]"),
            ("[1]", "[1,null]", "result[1]"),
            (r#"{"a": {"b": "x"}}"#, r#"{"a":{"b":"y"}}"#, r#"result["a"]["b"]"#),
            (r#"{"a": 1}"#, r#"{"a":1,"b":null}"#, r#"result["b"]"#),
            ("[1]", &huge, "result"),
        ] {
            assert_eq!(place(None, expected, actual).as_deref(), Some(at), "{expected}");
        }
        assert_eq!(Rules::default().compare_json("null", None).unwrap().actual, None);
    }
}
