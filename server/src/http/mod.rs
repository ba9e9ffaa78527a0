//! HTTP serving that is independent of any one API.

mod auth;
mod body;
mod guarded;
mod json;
pub(crate) mod listener;
pub(crate) mod openapi;
mod operation;
mod problem;
mod query;
mod router;
mod socket;
pub(crate) mod streaming;

pub(crate) use auth::{Credentials, basic_pair, has_metrics_token, is_loopback};
pub(crate) use body::{BodyReader, JsonBody, JsonBytes};
pub(crate) use json::{JSON, Json, json_line};
pub(crate) use operation::{Auth, Content, Operation, Parameter};
pub(crate) use problem::{Code, JsonResult, Problem};
pub(crate) use query::Query;
pub(crate) use router::{Route, finished, only_for_programs, router};
pub(crate) use socket::WriteTimeout;
