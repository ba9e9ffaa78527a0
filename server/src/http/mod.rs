//! HTTP serving that is independent of any one API.

mod auth;
pub(crate) mod body;
pub(crate) mod json;
pub(crate) mod listener;
pub(crate) mod openapi;
pub(crate) mod operation;
pub(crate) mod problem;
pub(crate) mod query;
pub(crate) mod router;
pub(crate) mod socket;
pub(crate) mod streaming;
pub(crate) mod tls;
