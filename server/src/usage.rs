//! What each tenant has used since the service started.

use std::collections::BTreeMap;
use std::sync::Mutex;

use schemars::JsonSchema;
use serde::Serialize;

use crate::util::lock;

/// A tenant's use of this executor since it started. No number ever falls.
#[derive(Clone, Default, Serialize, JsonSchema)]
#[schemars(rename = "TenantUsage")]
pub(crate) struct Usage {
    /// Requests with the tenant's token.
    pub(crate) requests: u64,
    /// Those of them that got a problem.
    pub(crate) refusals: u64,
    /// Runs that had a VM, in a sandbox or not.
    pub(crate) runs: u64,
    /// How long those ran and compiled.
    pub(crate) run_ms: f64,
    /// The host's CPU time for its runs' programs, and for all that its sandboxes did.
    pub(crate) cpu_ms: f64,
    /// Sandboxes that were started, copies included.
    pub(crate) sandboxes: u64,
    /// How long those have lived.
    pub(crate) sandbox_ms: f64,
}

/// By tenant. A service without tokens has one, whose name is empty.
#[derive(Default)]
pub(crate) struct Usages(Mutex<BTreeMap<String, Usage>>);

impl Usages {
    pub(crate) fn add(&self, tenant: &str, change: impl FnOnce(&mut Usage)) {
        change(lock(&self.0).entry(tenant.into()).or_default());
    }

    pub(crate) fn of(&self, tenant: &str) -> Usage {
        lock(&self.0).get(tenant).cloned().unwrap_or_default()
    }

    pub(crate) fn all(&self) -> BTreeMap<String, Usage> {
        lock(&self.0).clone()
    }
}
