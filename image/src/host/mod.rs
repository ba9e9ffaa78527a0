//! The host's programs and files, as builds use them.

pub(crate) mod files;
pub(crate) mod process;
pub(crate) mod tools;
