//! Bounds the sandboxes, which last long, so that they leave room for jobs and for each other.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::executor::Shared;
use crate::{Error, lock};

pub(crate) struct SandboxQuota {
    max_count: usize,
    max_mib: u64,
    /// Each tenant's number of sandboxes, and their memory.
    taken: Mutex<HashMap<String, (usize, u64)>>,
}

pub(crate) struct SandboxPermit {
    sandbox_quota: Arc<SandboxQuota>,
    tenant: String,
    memory_mib: u64,
}

impl SandboxQuota {
    pub(crate) fn new(max_count: usize, max_mib: u64) -> Arc<Self> {
        Arc::new(Self { max_count, max_mib, taken: Mutex::default() })
    }

    pub(crate) fn taken(&self) -> usize {
        lock(&self.taken).values().map(|(count, _)| count).sum()
    }

    /// How many sandboxes of this size the tenant can have if there are no others.
    pub(crate) fn limit(&self, shared: &Shared, tenant: &str, memory_mib: u64) -> usize {
        let (count, mib) = self.share_of(shared, tenant);
        let fit = usize::try_from(mib.min(self.max_mib) / memory_mib.max(1)).unwrap_or(usize::MAX);
        count.min(self.max_count).min(fit.max(1))
    }

    /// The tenant's own bounds on the number and on the memory.
    fn share_of(&self, shared: &Shared, tenant: &str) -> (usize, u64) {
        match shared.tenants.get(tenant).and_then(|account| account.quota.max_sandboxes) {
            Some(count) => (count, u64::MAX),
            None if shared.tenants.len() > 1 => (self.max_count.div_ceil(2), self.max_mib / 2),
            None => (usize::MAX, u64::MAX),
        }
    }

    pub(crate) fn take(
        self: &Arc<Self>,
        shared: &Shared,
        tenant: &str,
        memory_mib: u64,
    ) -> Result<SandboxPermit, Error> {
        let share = self.share_of(shared, tenant);
        if share.0.min(self.max_count) == 0 {
            return Err(Error::invalid("request", "this tenant may have no sandboxes"));
        }
        // The first always fits in memory, or a small host could have none.
        let fits = |(count, mib): (usize, u64), (max_count, max_mib): (usize, u64)| {
            count < max_count && (count == 0 || mib + memory_mib <= max_mib)
        };
        let mut taken = lock(&self.taken);
        let all = taken.values().fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        let (count, mib) = taken.get(tenant).copied().unwrap_or_default();
        let reason = if !fits((count, mib), share) {
            "the tenant has as many sandboxes as it may"
        } else if !fits(all, (self.max_count, self.max_mib)) {
            "it has as many sandboxes as it may"
        } else {
            taken.insert(tenant.into(), (count + 1, mib + memory_mib));
            return Ok(SandboxPermit {
                sandbox_quota: self.clone(),
                tenant: tenant.into(),
                memory_mib,
            });
        };
        Err(Error::Overloaded { reason })
    }
}

impl Drop for SandboxPermit {
    fn drop(&mut self) {
        let mut taken = lock(&self.sandbox_quota.taken);
        if let Some((count, mib)) = taken.get_mut(&self.tenant) {
            (*count, *mib) = (*count - 1, *mib - self.memory_mib);
        }
        taken.retain(|_, (count, _)| *count > 0);
    }
}
