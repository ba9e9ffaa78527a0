//! Limits sandboxes, which are long-lived, so that they leave room for jobs and for other tenants.

use super::ledger::{Claim, Ledger};
use super::tenants::Tenants;
use crate::Error;

/// A number of sandboxes, and their total memory.
#[derive(Clone, Copy, Default)]
struct Amount {
    count: usize,
    mib: u64,
}

pub(crate) struct SandboxQuota {
    /// The limit for all tenants together.
    total: Amount,
    tenants: Tenants,
    /// The number of sandboxes, by tenant and by the memory of each.
    taken: Ledger<(String, u64)>,
}

/// Counts one sandbox until it is dropped.
pub(crate) type SandboxPermit = Claim<(String, u64)>;

impl SandboxQuota {
    pub(crate) fn new(tenants: &Tenants, count: usize, mib: u64) -> Self {
        Self { total: Amount { count, mib }, tenants: tenants.clone(), taken: Ledger::new() }
    }

    pub(crate) fn taken(&self) -> usize {
        self.taken.total() as usize
    }

    /// How many sandboxes of this size the tenant can have if there are no others.
    pub(crate) fn limit(&self, tenant: &str, memory_mib: u64) -> usize {
        let share = self.share(tenant);
        let fit = share.mib.min(self.total.mib) / memory_mib.max(1);
        share.count.min(self.total.count).min(fit.max(1).try_into().unwrap_or(usize::MAX))
    }

    fn share(&self, tenant: &str) -> Amount {
        match self.tenants.setting(tenant, |quota| quota.max_sandboxes) {
            Some(count) => Amount { count, mib: u64::MAX },
            None if self.tenants.are_several() => {
                Amount { count: self.total.count.div_ceil(2), mib: self.total.mib / 2 }
            }
            None => Amount { count: usize::MAX, mib: u64::MAX },
        }
    }

    pub(crate) fn take(&self, tenant: &str, memory_mib: u64) -> Result<SandboxPermit, Error> {
        let share = self.share(tenant);
        if share.count.min(self.total.count) == 0 {
            return Err(Error::invalid("request", "this tenant may have no sandboxes"));
        }
        // The first sandbox is exempt from the memory limit, or a small host could have none.
        let fits = |used: Amount, max: Amount| {
            used.count < max.count && (used.count == 0 || used.mib + memory_mib <= max.mib)
        };
        self.taken.claim((tenant.into(), memory_mib), 1, |taken| {
            let (mut own, mut all) = (Amount::default(), Amount::default());
            for ((holder, mib), &count) in taken {
                let add = |to: Amount| Amount {
                    count: to.count + count as usize,
                    mib: to.mib + count * mib,
                };
                all = add(all);
                if holder == tenant {
                    own = add(own);
                }
            }
            if !fits(own, share) {
                Some("the tenant has reached its limit on sandboxes, or on their memory")
            } else {
                (!fits(all, self.total))
                    .then_some("it has reached its limit on sandboxes, or on their memory")
            }
        })
    }
}
