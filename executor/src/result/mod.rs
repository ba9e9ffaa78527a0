//! What a job produces: its status, output, displays, return value and file changes.

pub(crate) mod changes;
pub(crate) mod displays;
pub(crate) mod output;
pub(crate) mod run;
pub(crate) mod value;
