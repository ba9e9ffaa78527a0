//! Pages of a sorted list.

use std::num::NonZero;
use std::time::SystemTime;

use axum::http::HeaderValue;
use axum::response::IntoResponse;
use serde_json::Value;

use crate::caller::Caller;
use crate::e2b::wire::Answer;
use crate::http::{Json, Parameter, Problem, Query};

const DEFAULT_LIMIT: usize = 100;

pub(super) fn parameter(query: &Query, name: &'static str) -> Option<String> {
    query.get(Parameter::query(name, "")).filter(|value| !value.is_empty())
}

/// The next page starts after an item's key, so that it is right even if the list has changed.
pub(super) fn page(
    caller: &Caller,
    query: &Query,
    items: impl Iterator<Item = (SystemTime, String, Value)>,
) -> Answer {
    let limit =
        query.parse::<NonZero<usize>>(Parameter::query("limit", ""), "a positive number")?;
    let limit = limit.map_or(DEFAULT_LIMIT, NonZero::get);
    let is_ascending = match parameter(query, "order").as_deref() {
        Some("asc") => true,
        Some("desc") | None => false,
        Some(_) => return Err(Problem::invalid("order", "it must be asc or desc")),
    };
    let mut keyed = Vec::from_iter(items.map(|(time, name, value)| {
        let milliseconds =
            time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
        (format!("{milliseconds:020}-{name}"), value)
    }));
    keyed.sort_by(|(a, _), (b, _)| if is_ascending { a.cmp(b) } else { b.cmp(a) });
    if let Some(last) = parameter(query, "nextToken") {
        keyed.retain(|(key, _)| if is_ascending { *key > last } else { *key < last });
    }
    let next = (keyed.len() > limit).then(|| HeaderValue::try_from(&keyed[limit - 1].0).ok());
    let values = Vec::from_iter(keyed.into_iter().take(limit).map(|(_, value)| value));
    let mut response = Json::tracked(&values, &caller.budget).into_response();
    if let Some(token) = next.flatten() {
        response.headers_mut().insert("x-next-token", token);
    }
    Ok(response)
}
