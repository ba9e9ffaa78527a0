//! The crate's error type.

use std::fmt::Display;

type Source = Box<dyn std::error::Error + Send + Sync>;

/// Why a launcher or a worker cannot be started, confined or reached.
///
/// The message includes the cause. An error from another process has no `source`.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    source: Option<Source>,
}

impl Error {
    pub(crate) fn new(message: String) -> Self {
        Self { message, source: None }
    }

    pub(crate) fn with_source(message: String, source: impl Into<Source>) -> Self {
        Self { message, source: Some(source.into()) }
    }
}

impl From<oncevm_vmm::Error> for Error {
    fn from(error: oncevm_vmm::Error) -> Self {
        Self::with_source(error.to_string(), error)
    }
}

/// Adds the failed operation to an error.
pub(crate) trait Context<T> {
    fn context(self, operation: impl Display) -> Result<T, Error>;
}

impl<T, E: Display + Into<Source>> Context<T> for Result<T, E> {
    fn context(self, operation: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error::with_source(format!("cannot {operation}: {cause}"), cause))
    }
}
