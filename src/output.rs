//! The command's own output, as opposed to that of the program it runs.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
pub(crate) use oncevm_server::log as notify;

/// Prints a line on standard output. A closed pipe, as with `| head`, is not an error.
pub(crate) fn print_line(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}
