use std::fmt::Display;

/// Why a launcher or a worker cannot be started, confined or reached.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl From<oncevm_vmm::Error> for Error {
    fn from(error: oncevm_vmm::Error) -> Self {
        Self(error.to_string())
    }
}

/// Names the operation that an error came from.
pub(crate) trait Attempt<T> {
    fn to(self, operation: impl Display) -> Result<T, Error>;
}

impl<T, E: Display> Attempt<T> for Result<T, E> {
    fn to(self, operation: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error(format!("cannot {operation}: {cause}")))
    }
}
