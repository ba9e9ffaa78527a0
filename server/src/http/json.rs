//! JSON responses.

use std::marker::PhantomData;
use std::sync::Arc;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde::Serialize;

use crate::budget::Budget;

pub(crate) const JSON: &str = "application/json";

/// A serialized `T`. The OpenAPI document gets the response's schema from the type.
pub(crate) struct Json<T>(Bytes, PhantomData<fn() -> T>);

impl<T: Serialize> Json<T> {
    pub(crate) fn new(value: &T) -> Self {
        Self(json_line(value).into(), PhantomData)
    }

    /// Counts against the tenant's budget until it has been sent.
    pub(crate) fn tracked(value: &T, budget: &Arc<Budget>) -> Self {
        Self(budget.track(json_line(value)), PhantomData)
    }
}

impl<T> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, JSON)], self.0).into_response()
    }
}

pub(crate) fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("response types always serialize");
    line.push(b'\n');
    line
}
