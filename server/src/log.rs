//! The log of the service and the command, which is standard error.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes one line to standard error, which may be closed.
pub fn log(message: impl Display) {
    let _ = writeln!(io::stderr(), "oncevm: {message}");
}
