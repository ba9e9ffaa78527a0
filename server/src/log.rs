//! The service's log, which is standard error.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes one line to standard error, which may be closed.
pub(crate) fn log(message: impl Display) {
    let _ = writeln!(io::stderr(), "oncevm: {message}");
}
