//! HTTP serving that does not depend on a particular API.

pub(crate) mod access;
pub(crate) mod body;
pub(crate) mod listener;
pub(crate) mod outflow;
pub(crate) mod problem;
pub(crate) mod socket;
pub(crate) mod tls;

use crate::api::{JSON, Shared, json_line, router};
