//! Limits sandboxes, which are long-lived, so that they leave room for jobs and for other tenants.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::quota::Account;
use crate::{Error, lock};

/// A number of sandboxes, and their total memory.
#[derive(Clone, Copy, Default)]
struct Amount {
    count: usize,
    mib: u64,
}

pub(crate) struct SandboxQuota {
    /// The limit for all tenants together.
    total: Amount,
    /// The limits of the tenants that set `max_sandboxes`.
    configured: HashMap<String, Amount>,
    /// The limit of every other tenant.
    default: Amount,
    taken: Mutex<HashMap<String, Amount>>,
}

/// Counts one sandbox until it is dropped.
pub(crate) struct SandboxPermit {
    quota: Arc<SandboxQuota>,
    tenant: String,
    memory_mib: u64,
}

impl SandboxQuota {
    pub(crate) fn new(tenants: &HashMap<String, Account>, count: usize, mib: u64) -> Arc<Self> {
        let configured = tenants.iter().filter_map(|(name, account)| {
            Some((name.clone(), Amount { count: account.quota.max_sandboxes?, mib: u64::MAX }))
        });
        Arc::new(Self {
            total: Amount { count, mib },
            configured: configured.collect(),
            default: match tenants.len() {
                0 | 1 => Amount { count: usize::MAX, mib: u64::MAX },
                _ => Amount { count: count.div_ceil(2), mib: mib / 2 },
            },
            taken: Mutex::default(),
        })
    }

    pub(crate) fn taken(&self) -> usize {
        lock(&self.taken).values().map(|it| it.count).sum()
    }

    /// How many sandboxes of this size the tenant can have if there are no others.
    pub(crate) fn limit(&self, tenant: &str, memory_mib: u64) -> usize {
        let share = self.share(tenant);
        let fit = share.mib.min(self.total.mib) / memory_mib.max(1);
        share.count.min(self.total.count).min(fit.max(1).try_into().unwrap_or(usize::MAX))
    }

    fn share(&self, tenant: &str) -> Amount {
        self.configured.get(tenant).copied().unwrap_or(self.default)
    }

    pub(crate) fn take(
        self: &Arc<Self>,
        tenant: &str,
        memory_mib: u64,
    ) -> Result<SandboxPermit, Error> {
        let share = self.share(tenant);
        if share.count.min(self.total.count) == 0 {
            return Err(Error::invalid("request", "this tenant may have no sandboxes"));
        }
        // The first sandbox is exempt from the memory limit, or a small host could have none.
        let fits = |used: Amount, max: Amount| {
            used.count < max.count && (used.count == 0 || used.mib + memory_mib <= max.mib)
        };
        let mut taken = lock(&self.taken);
        let all = Amount {
            count: taken.values().map(|it| it.count).sum(),
            mib: taken.values().map(|it| it.mib).sum(),
        };
        let own = taken.get(tenant).copied().unwrap_or_default();
        let reason = if !fits(own, share) {
            "the tenant has reached its limit on sandboxes"
        } else if !fits(all, self.total) {
            "it has reached its limit on sandboxes"
        } else {
            taken.insert(tenant.into(), Amount { count: own.count + 1, mib: own.mib + memory_mib });
            return Ok(SandboxPermit { quota: self.clone(), tenant: tenant.into(), memory_mib });
        };
        Err(Error::Overloaded { reason })
    }
}

impl Drop for SandboxPermit {
    fn drop(&mut self) {
        let mut taken = lock(&self.quota.taken);
        if let Some(own) = taken.get_mut(&self.tenant) {
            own.count -= 1;
            own.mib -= self.memory_mib;
        }
        taken.retain(|_, own| own.count > 0);
    }
}
