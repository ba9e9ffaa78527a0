//! The `oncevm` command, as a user runs it.

mod cells;
mod containers;
mod grants;
mod help;
mod housekeeping;
mod images;
mod judge;
mod run;
mod support;
mod surface;
mod workbench;
