//! One capability, and its limits.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::function::Function;
use crate::{Call, Egress, Upstream};

/// Why a grant cannot be defined.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct GrantError(pub(crate) String);

/// Something that a job can be allowed to do. Its limits count for each run or sandbox.
#[derive(Clone)]
#[must_use]
pub struct Grant {
    pub(crate) kind: Kind,
    pub(crate) max_uses: u64,
    pub(crate) max_bytes: u64,
    pub(crate) message_bytes: u64,
    pub(crate) timeout: Duration,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Function(Arc<Function>),
    Upstream(Arc<Upstream>),
    Egress(Arc<Egress>),
}

impl Grant {
    /// A function that code calls by the grant's name. An error's text becomes an exception's.
    ///
    /// Each call has a thread, which cannot be stopped: past the timeout its result is dropped.
    pub fn function(
        function: impl Fn(&Call) -> Result<Value, Box<dyn Error + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        Self::new(Kind::Function(Function::closure(function)), 30)
    }

    /// The same, answered by a `POST` to the server's URL, with its headers.
    pub fn webhook(server: Upstream) -> Self {
        Self::new(Kind::Function(Function::webhook(server)), 30)
    }

    /// Requests to one server, with a credential that the guest never has.
    pub fn upstream(server: Upstream) -> Self {
        Self::new(Kind::Upstream(server.into()), 300)
    }

    /// Connections through a proxy.
    pub fn egress(rules: Egress) -> Self {
        Self::new(Kind::Egress(rules.into()), 300)
    }

    fn new(kind: Kind, seconds: u64) -> Self {
        let timeout = Duration::from_secs(seconds);
        Self { kind, max_uses: 1000, max_bytes: 1 << 30, message_bytes: 1 << 20, timeout }
    }

    /// The most calls, requests or connections, by default 1,000.
    pub fn max_uses(self, count: u64) -> Self {
        Self { max_uses: count, ..self }
    }

    /// The most bytes in both directions together, by default 1 GiB.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { max_bytes: bytes, ..self }
    }

    /// The most JSON in a function's arguments, and in its result. By default 1 MiB.
    pub fn message_bytes(self, bytes: u64) -> Self {
        Self { message_bytes: bytes, ..self }
    }

    /// The longest call of a function, by default 30 seconds. For the others, the longest that a
    /// server keeps a request waiting, by default 5 minutes. A tunnel has no such limit.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: limit.max(Duration::from_millis(1)), ..self }
    }

    /// `function`, `upstream` or `egress`.
    pub fn kind(&self) -> &'static str {
        match self.kind {
            Kind::Function(_) => "function",
            Kind::Upstream(_) => "upstream",
            Kind::Egress(_) => "egress",
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Grant").field("kind", &self.kind()).finish_non_exhaustive()
    }
}
