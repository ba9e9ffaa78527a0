//! The authenticated sender of a request.

use std::net::SocketAddr;
use std::sync::Arc;

use oncevm_executor::unstable::Share;

use crate::budget::Budget;

#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` if the service has no tokens.
    pub(crate) tenant: Option<String>,
    pub(crate) peer: SocketAddr,
    /// The maximum size of a JSON body.
    pub(crate) request_bytes: u64,
    pub(crate) budget: Arc<Budget>,
    /// Work that outlives its connection still counts as a request, which bounds the threads.
    pub(crate) _share: Option<Arc<Share>>,
}

impl Caller {
    /// Empty if the service has no tokens.
    pub(crate) fn tenant_name(&self) -> &str {
        self.tenant.as_deref().unwrap_or_default()
    }
}
