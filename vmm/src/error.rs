use std::io;

/// Why the host could not create or control a VM. A failure of the guest is a [`crate::Stop`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// `/dev/kvm` cannot be used. The text names the cause and the fix.
    #[error("{0}")]
    KvmUnavailable(String),
    /// KVM or the operating system refused an operation.
    #[error("cannot {operation}: {cause}")]
    #[non_exhaustive]
    Os {
        /// What was being done.
        operation: &'static str,
        /// The underlying error.
        #[source]
        cause: io::Error,
    },
    /// The machine that was asked for cannot be built.
    #[error("cannot boot: {0}")]
    Config(String),
    /// A snapshot cannot be written or read, or does not fit this host or these disks.
    #[error("{0}")]
    Snapshot(String),
    /// The operation needs a guest that has not stopped.
    #[error("the guest has stopped: {0}")]
    Stopped(#[source] crate::Stop),
}

#[doc(hidden)]
impl From<oncevm_snapshot::Error> for Error {
    fn from(error: oncevm_snapshot::Error) -> Self {
        let is_shortage = |cause: &io::Error| {
            matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
        };
        match error {
            // It says nothing of the snapshot, which must not be given up for it.
            oncevm_snapshot::Error::Io { cause, .. } if is_shortage(&cause) => {
                Self::Os { operation: "use a snapshot's files", cause }
            }
            error => Self::Snapshot(error.to_string()),
        }
    }
}

/// Adds the failed operation to a system error.
pub(crate) trait Context<T> {
    fn context(self, operation: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, operation: &'static str) -> Result<T, Error> {
        crate::timing::lap(operation);
        self.map_err(|cause| Error::Os { operation, cause: cause.into() })
    }
}
