//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

/// An error from a recipe, a build or the store. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// The recipe is malformed, or one of its values is not allowed.
    #[error("recipe {origin}: {problem}")]
    Recipe { origin: String, problem: String },
    /// A Dockerfile, a list of steps or their context is at fault. No step has run.
    #[error("{place}: {problem}")]
    Definition { place: String, problem: String },
    /// The name or digest matches no image, or more than one.
    #[error("{problem}")]
    Lookup { problem: String },
    /// The build needs something that is not installed.
    #[error("the build needs {}; run: {command}", tools.join(", "))]
    MissingTools { tools: Vec<&'static str>, command: String },
    /// The host's configuration prevents the operation.
    #[error("{problem}")]
    Host { problem: String },
    /// The kernel's source is unusable.
    #[error("kernel source {}: {problem}", path.display())]
    KernelSource { path: PathBuf, problem: String },
    /// A stage of a build failed. If a program ran, `detail` has the end of its output.
    #[error("cannot {action}: {detail}")]
    Build { action: String, detail: String },
    /// The store's file system or the user's quota is full.
    #[error(
        "cannot {action}: no space left on the disk; free some, or set ONCEVM_HOME to a directory on \
         another disk"
    )]
    DiskFull { action: String },
    /// A stored file is missing, changed or in another format. Building again replaces it.
    #[error("{} {problem}; build the image again, or remove it", path.display())]
    Damaged { path: PathBuf, problem: String },
    /// The file is not a valid image archive. Nothing was imported.
    #[error("cannot import {}: {problem}", path.display())]
    Archive { path: PathBuf, problem: String },
    /// The requested packages are malformed, do not exist or cannot be installed. `field` is
    /// "packages", "requirements" or "code".
    #[error("{field}: {problem}")]
    Packages { field: &'static str, problem: String },
    /// A file operation failed.
    #[error("cannot {action}: {cause}")]
    Io {
        action: String,
        #[source]
        cause: io::Error,
    },
}

/// Adds the operation and the path to an I/O error.
pub(crate) trait Context<T> {
    fn context(self, verb: &str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, verb: &str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| {
            let (action, cause) = (format!("{verb} {}", path.display()), cause.into());
            match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    Error::DiskFull { action }
                }
                _ => Error::Io { action, cause },
            }
        })
    }
}
