//! The error for an invalid grant.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

/// Why a grant cannot be defined. The message includes the cause.
#[derive(Clone, Debug)]
pub struct GrantError {
    message: String,
    source: Option<Arc<io::Error>>,
}

impl GrantError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), source: None }
    }

    pub(crate) fn file(path: &Path, cause: io::Error) -> Self {
        let message = format!("cannot use {}: {cause}", path.display());
        Self { message, source: Some(Arc::new(cause)) }
    }
}

impl fmt::Display for GrantError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl Error for GrantError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
