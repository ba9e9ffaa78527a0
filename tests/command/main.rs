//! The `oncevm` command, as a user runs it.

mod housekeeping;
mod images;
mod run;
mod support;
mod surface;
mod workbench;
