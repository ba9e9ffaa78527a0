//! The `oncevm` command, as a user runs it.

mod cells;
mod grants;
mod help;
mod housekeeping;
mod images;
#[path = "../../grants/tests/gateway/server.rs"]
#[allow(dead_code, reason = "it is shared")]
mod mock;
mod run;
mod support;
mod surface;
mod workbench;
