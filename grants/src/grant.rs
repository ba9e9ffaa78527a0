//! One capability, and its limits.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::function::Function;
use crate::{Call, Egress, Upstream};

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
    /// A function that code calls by the grant's name. If it fails, the guest gets an exception
    /// with the error's message.
    ///
    /// Each call has a thread, which cannot be stopped: past the timeout its result is dropped.
    pub fn function(
        function: impl Fn(&Call) -> Result<Value, Box<dyn Error + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        let function = Function::Closure(Box::new(function), Default::default());
        Self::new(Kind::Function(function.into()), 30)
    }

    /// A function that is served by a `POST` to the server's URL, with the server's headers.
    pub fn webhook(server: Upstream) -> Self {
        Self::new(Kind::Function(Function::Webhook(server).into()), 30)
    }

    /// Requests to one server, with a credential that the guest never has.
    pub fn upstream(server: Upstream) -> Self {
        Self::new(Kind::Upstream(server.into()), 300)
    }

    /// TCP connections to the hosts that the rules allow, and lookups of their names.
    pub fn egress(rules: Egress) -> Self {
        Self::new(Kind::Egress(rules.into()), 300)
    }

    fn new(kind: Kind, seconds: u64) -> Self {
        let timeout = Duration::from_secs(seconds);
        Self { kind, max_uses: 1000, max_bytes: 1 << 30, message_bytes: 1 << 20, timeout }
    }

    /// The maximum number of calls, requests or connections. The default is 1,000. Egress may
    /// also look up as many names.
    pub fn max_uses(self, count: u64) -> Self {
        Self { max_uses: count, ..self }
    }

    /// The maximum number of bytes in both directions together. The default is 1 GiB.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { max_bytes: bytes, ..self }
    }

    /// The maximum size of a function's JSON arguments, and of its result. The default is 1 MiB.
    pub fn message_bytes(self, bytes: u64) -> Self {
        Self { message_bytes: bytes, ..self }
    }

    /// For a function, the timeout of a call, by default 30 seconds. For other grants, how long a
    /// server may stall a request, by default 5 minutes. A tunnel has no timeout.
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
