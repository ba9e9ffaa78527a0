//! A counted resource that no single tenant can exhaust.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ledger::{Claim, Ledger};

/// With several tenants, each may take half of what the others leave, rounded up. So a new tenant
/// finds some left until the last unit is taken.
#[derive(Debug)]
pub struct Shares {
    total: u64,
    is_shared: AtomicBool,
    taken: Ledger<String>,
}

/// Holds one unit until it is dropped.
pub type Share = Claim<String>;

impl Shares {
    /// With fewer than two `tenants`, one tenant may take all.
    pub fn new(total: usize, tenants: usize) -> Arc<Self> {
        Arc::new(Self {
            total: total as u64,
            is_shared: (tenants > 1).into(),
            taken: Ledger::new(),
        })
    }

    /// Follows a change in the number of tenants. What has been taken stays so.
    pub fn set_tenants(&self, tenants: usize) {
        self.is_shared.store(tenants > 1, Ordering::Relaxed);
    }

    /// Returns `None` if the tenant is at its limit.
    pub fn take(&self, tenant: &str) -> Option<Share> {
        let share = self.taken.claim(tenant.into(), 1, |taken| {
            let own = taken.get(tenant).copied().unwrap_or(0);
            let left_by_others = self.total - (taken.values().sum::<u64>() - own);
            let is_shared = self.is_shared.load(Ordering::Relaxed);
            let limit = if is_shared { left_by_others.div_ceil(2) } else { left_by_others };
            (own >= limit).then_some("the tenant has its whole share")
        });
        share.ok()
    }

    /// How many units are in use.
    pub fn taken(&self) -> usize {
        self.taken.total() as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(shares: &Arc<Shares>, tenant: &str) -> Vec<Share> {
        std::iter::from_fn(|| shares.take(tenant)).collect()
    }

    #[test]
    fn each_tenant_can_have_half_of_what_the_others_leave() {
        let shares = Shares::new(16, 9);
        let held = ["a", "b", "c", "d", "e", "f"].map(|tenant| take_all(&shares, tenant));
        assert_eq!(held.each_ref().map(Vec::len), [8, 4, 2, 1, 1, 0]);
        drop(held);
        assert_eq!((shares.taken(), take_all(&shares, "f").len()), (0, 8));
        assert_eq!(take_all(&Shares::new(16, 1), "a").len(), 16);
    }
}
