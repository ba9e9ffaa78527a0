use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Receives problems that the operator should know of and that no call returns.
pub(crate) type WarningHook = Arc<dyn Fn(&str) + Send + Sync>;

/// Why no run took place, or why something could not be done with a sandbox or a project.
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
    /// No image or language goes by that name.
    #[error("there is no image or language named {name:?}; there are {}", known.join(", "))]
    #[non_exhaustive]
    UnknownImage {
        /// What was asked for.
        name: String,
        /// The names that there are.
        known: Vec<String>,
    },
    /// The executor has no room for the job now. Nothing ran, so it is safe to try again.
    #[error("the executor is overloaded: {reason}")]
    #[non_exhaustive]
    Overloaded {
        /// Which bound was met.
        reason: &'static str,
    },
    /// The tenant has used up its rate.
    #[error("the tenant's rate allows its next job in {} ms", retry_after.as_millis() + 1)]
    #[non_exhaustive]
    RateLimited {
        /// When one more job will be accepted.
        retry_after: std::time::Duration,
    },
    /// The image is being built in the background. See [`crate::Builder::build_in_background`].
    #[error("image {image} is being built")]
    #[non_exhaustive]
    ImageNotReady {
        /// The image's name.
        image: String,
    },
    /// That build has failed. A job that comes a minute later starts it again.
    #[error("image {image} could not be built: {problem}")]
    #[non_exhaustive]
    BuildFailed {
        /// The image's name.
        image: String,
        /// The build's error.
        problem: String,
    },
    /// A VM's worker cannot be started or confined, or its launcher was killed. The job has had no
    /// effect, so it is safe to try again.
    #[error("{problem}")]
    #[non_exhaustive]
    Worker {
        /// What happened.
        problem: String,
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
        /// What happened, with the end of what the guest said.
        problem: String,
    },
    /// The sandbox's VM is gone.
    #[error("the sandbox has ended: {reason}")]
    #[non_exhaustive]
    SandboxEnded {
        /// Why.
        reason: String,
    },
    /// Something could not be done with a sandbox's files or processes. The sandbox lives on.
    #[error("{problem}")]
    #[non_exhaustive]
    Guest {
        /// The kind of failure, such as `NotFound`.
        kind: io::ErrorKind,
        /// The guest's own words, without control characters.
        problem: String,
    },
    /// A file or a stream that the caller gave cannot be read or written.
    #[error("cannot {operation} {path:?}: {cause}")]
    #[non_exhaustive]
    File {
        /// What was being done.
        operation: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// Changes cannot be made a patch or applied. Nothing was written.
    #[error("{problem}")]
    #[non_exhaustive]
    Changes {
        /// Which change, and why.
        problem: String,
    },
    /// The operating system refused an operation.
    #[error("cannot {operation}: {cause}")]
    #[non_exhaustive]
    Os {
        /// What was being done.
        operation: &'static str,
        /// The system's answer.
        cause: io::Error,
    },
}

#[doc(hidden)]
impl From<oncevm_worker::Error> for Error {
    fn from(error: oncevm_worker::Error) -> Self {
        Self::Worker { problem: crate::text::printable(&error.to_string()) }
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

/// Names the operation that a system error came from.
pub(crate) trait Context<T> {
    fn context(self, operation: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, operation: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::Os { operation, cause: cause.into() })
    }
}
