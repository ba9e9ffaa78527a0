//! The crate's error type.

use std::error::Error as _;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Receives problems that the operator should know of and that no call returns.
pub(crate) type WarningHook = Arc<dyn Fn(&str) + Send + Sync>;

/// Why a job could not be run, or why an operation on a sandbox or a project failed.
///
/// The message includes the cause, which `source` also returns if it is another error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request is malformed or asks for more than a ceiling allows.
    #[error("{field}: {problem}")]
    #[non_exhaustive]
    InvalidRequest {
        /// The field at fault, such as `limits.wall_ms`, or `request` for the whole.
        field: String,
        /// What is wrong with it.
        problem: String,
    },
    /// No image or language has that name.
    #[error("there is no image or language named {name:?}; there are {}", known.join(", "))]
    #[non_exhaustive]
    UnknownImage {
        /// The requested name.
        name: String,
        /// The available names.
        known: Vec<String>,
    },
    /// The tenant has no paused sandbox with that id.
    #[error("there is no paused sandbox {id:?}")]
    #[non_exhaustive]
    UnknownSandbox {
        /// The requested id.
        id: String,
    },
    /// The tenant has no snapshot with that name.
    #[error("there is no snapshot named {name:?}")]
    #[non_exhaustive]
    UnknownSnapshot {
        /// The requested name.
        name: String,
    },
    /// The tenant has no room for one more paused sandbox or snapshot. The sandbox runs on.
    #[error("{problem}")]
    #[non_exhaustive]
    QuotaExceeded {
        /// Which limit was reached.
        problem: String,
    },
    /// The executor has no capacity for the job now. Nothing ran, so it is safe to retry.
    #[error("the executor is overloaded: {reason}")]
    #[non_exhaustive]
    Overloaded {
        /// Which limit was reached.
        reason: &'static str,
    },
    /// The tenant has exceeded its rate limit.
    #[error("the tenant's rate allows its next job in {} ms", retry_after.as_millis() + 1)]
    #[non_exhaustive]
    RateLimited {
        /// How long until its next job is accepted.
        retry_after: std::time::Duration,
    },
    /// The image is being built in the background. See [`crate::Builder::build_in_background`].
    #[error("image {image} is being built")]
    #[non_exhaustive]
    ImageNotReady {
        /// The image's name.
        image: String,
    },
    /// A batch, or the wait for a build, was cancelled. See [`crate::Executor::prepare_for`].
    #[error("it was cancelled")]
    Cancelled,
    /// An image could not be built. If that was in the background, a job that comes at least a
    /// minute later starts it again.
    #[error("image {image} could not be built: {problem}")]
    #[non_exhaustive]
    BuildFailed {
        /// The image's name.
        image: String,
        /// The build's error.
        problem: String,
    },
    /// A VM's worker cannot be started or confined, or its launcher was killed. The job has had no
    /// effect, so it is safe to retry.
    #[error("{problem}")]
    #[non_exhaustive]
    Worker {
        /// What happened.
        problem: String,
        /// The underlying error, if it occurred in this process.
        source: Option<Box<dyn std::error::Error + Send + Sync>>,
    },
    /// The kernel or an image cannot be built or read.
    #[error(transparent)]
    #[doc(hidden)]
    Image(#[from] oncevm_image::Error),
    /// KVM is unusable, or a VM cannot be made.
    #[error(transparent)]
    Vm(#[from] oncevm_vmm::Error),
    /// An image did not boot to the state in which its snapshot is taken.
    #[error("cannot make the snapshot of image {image}: {problem}")]
    #[non_exhaustive]
    Boot {
        /// The image's name.
        image: String,
        /// What happened, followed by the guest's last output.
        problem: String,
    },
    /// The sandbox has ended, and its VM is gone.
    #[error("the sandbox has ended: {reason}")]
    #[non_exhaustive]
    SandboxEnded {
        /// Why it ended.
        reason: String,
    },
    /// An operation on a sandbox's files or processes failed. The sandbox is still usable.
    #[error("{problem}")]
    #[non_exhaustive]
    Guest {
        /// The kind of failure, such as `NotFound`.
        kind: io::ErrorKind,
        /// The guest's message, without control characters.
        problem: String,
    },
    /// A host file, or a stream that the caller passed, cannot be read or written.
    #[error("cannot {operation} {path:?}: {cause}")]
    #[non_exhaustive]
    File {
        /// The operation that failed.
        operation: &'static str,
        /// The file.
        path: PathBuf,
        /// The underlying error.
        #[source]
        cause: io::Error,
    },
    /// Changes cannot be applied or turned into a patch. Nothing was written.
    #[error("{problem}")]
    #[non_exhaustive]
    Changes {
        /// Which change, and why.
        problem: String,
    },
    /// A system call failed.
    #[error("cannot {operation}: {cause}")]
    #[non_exhaustive]
    Os {
        /// The operation that failed.
        operation: &'static str,
        /// The underlying error.
        #[source]
        cause: io::Error,
    },
}

#[doc(hidden)]
impl From<oncevm_worker::Error> for Error {
    fn from(error: oncevm_worker::Error) -> Self {
        // A worker's own message has no source, and is untrusted, so only its printable form is kept.
        let problem = crate::text::printable(&error.to_string());
        Self::Worker { problem, source: error.source().is_some().then(|| error.into()) }
    }
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl ToString) -> Self {
        Self::InvalidRequest { field: field.into(), problem: problem.to_string() }
    }

    pub(crate) fn host_file(
        operation: &'static str,
        path: &Path,
        cause: impl Into<io::Error>,
    ) -> Self {
        Self::File { operation, path: path.into(), cause: cause.into() }
    }
}

/// Turns an I/O error into [`Error::Os`], naming the operation that failed.
pub(crate) trait Context<T> {
    fn context(self, operation: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, operation: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::Os { operation, cause: cause.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_io_error_is_named_once_and_is_the_source() {
        let cause = || io::Error::other("no room");
        let os = Err::<(), _>(cause()).context("write").unwrap_err();
        for error in [os, Error::host_file("write", "a".as_ref(), cause())] {
            assert_eq!(error.to_string().matches("no room").count(), 1);
            assert!(error.source().is_some_and(|it| it.is::<io::Error>()));
        }
    }
}
