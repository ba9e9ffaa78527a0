//! Errors as the host is told them.

use std::fmt::Display;
use std::io;

/// Adds the operation that failed to an error's message.
pub(crate) trait Context<T> {
    fn context(self, operation: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, operation: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {operation}: {error}")))
    }
}

/// For an error with a message of its own, an `errno` of the same kind.
pub(crate) fn errno_of(error: &io::Error) -> i32 {
    let is_same_kind = |errno: &i32| io::Error::from_raw_os_error(*errno).kind() == error.kind();
    error.raw_os_error().or_else(|| (1..=libc::EDQUOT).find(is_same_kind)).unwrap_or(libc::EIO)
}
