//! Builds a [`Value`] from a guest's JSON, in bounded memory.
//!
//! `Value`'s own parser treats one special key as "parse this string as JSON too". A guest could
//! use that to nest past any limit and overflow our stack.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Two bytes of JSON can take a hundred bytes as a `Value`.
pub(crate) const MAX_VALUES: usize = 1_000_000;

pub(crate) enum Refusal {
    TooMany,
    Malformed(String),
}

/// Without `keep`, the text is only checked, and may hold any number of values.
pub(crate) fn parse(text: &[u8], keep: bool) -> Result<Option<Value>, Refusal> {
    crate::json::check_depth(text).map_err(Refusal::Malformed)?;
    let mut parser = serde_json::Deserializer::from_slice(text);
    parser.disable_recursion_limit();
    let count = Cell::new(0);
    match (Reader { count: &count, keep })
        .deserialize(&mut parser)
        .and_then(|it| parser.end().map(|()| it))
    {
        Ok(value) => Ok(keep.then_some(value)),
        Err(_) if count.get() > MAX_VALUES => Err(Refusal::TooMany),
        Err(error) => Err(Refusal::Malformed(error.to_string())),
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    count: &'a Cell<usize>,
    keep: bool,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Value, D::Error> {
        self.count.set(self.count.get() + usize::from(self.keep));
        if self.count.get() > MAX_VALUES {
            return Err(Error::custom("too many values"));
        }
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(if self.keep { value.into() } else { Value::Null })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = source.next_element_seed(self)? {
            items.extend(self.keep.then_some(item));
        }
        items.shrink_to_fit();
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut members = Map::new();
        while let Some(key) = source.next_key::<String>()? {
            let member = source.next_value_seed(self)?;
            members.extend(self.keep.then_some((key, member)));
        }
        Ok(members.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_key_is_special() {
        let value =
            json!({"$serde_json::private::RawValue": "[1]", "a": [null, true, -1, u64::MAX, 0.1]});
        assert_eq!(parse(value.to_string().as_bytes(), true).ok(), Some(Some(value)));
    }

    #[test]
    fn only_values_that_are_kept_are_counted_and_all_are_checked() {
        let many = format!("[{}0]", "0,".repeat(MAX_VALUES));
        assert!(matches!(parse(many.as_bytes(), true), Err(Refusal::TooMany)));
        assert!(matches!(parse(many.as_bytes(), false), Ok(None)));
        for text in ["[1] 2", r#"{"a": "\ud800"}"#, &"[".repeat(200)] {
            assert!(matches!(parse(text.as_bytes(), false), Err(Refusal::Malformed(_))), "{text}");
        }
    }
}
