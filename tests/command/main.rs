//! The `oncevm` command, as a user runs it.

mod housekeeping;
mod run;
mod support;
