//! Templates. One is an image, or a tenant's snapshot, which may be the result of a build.

mod build;
mod builds;
mod routes;
mod start;
mod steps;
mod template;
mod uploads;

pub(super) use routes::{routes, state};
pub(super) use start::start_command;
pub(super) use template::{DEFAULT_HOME, Template, find, spec};
