//! JSON in and out, as all of E2B's protocols have it.

use std::collections::BTreeMap;
use std::fmt::Display;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::http::{Code, Json, Problem};

pub(super) type Answer = Result<Response, Problem>;

/// The fields of a request that the adapter does not know.
pub(super) type Others = BTreeMap<String, Value>;

pub(super) fn ok(value: &Value) -> Answer {
    Ok(Json::new(value).into_response())
}

pub(super) fn with_status(status: StatusCode, value: &Value) -> Answer {
    Ok((status, Json::new(value)).into_response())
}

pub(super) fn no_content() -> Answer {
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) fn unsupported(what: impl Display) -> Problem {
    Problem::new(Code::InvalidRequest, format_args!("oncevm does not support {what}"))
}

/// An empty value asks for nothing, and clients send some by default.
pub(super) fn refuse_others(prefix: &str, others: &Others) -> Result<(), Problem> {
    let is_empty = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => matches!(other, Value::Null | Value::Bool(false)),
    };
    let given = others.iter().find(|(_, value)| !is_empty(value));
    given.map_or(Ok(()), |(name, _)| Err(unsupported(format_args!("{prefix}{name}"))))
}

/// To a client, 404 would mean that what it has named does not exist.
pub(super) async fn refuse(request: Request) -> Answer {
    Err(unsupported(format_args!("{} {}", request.method(), request.uri().path())))
}
