//! A counted resource that no single tenant can exhaust.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::lock;

/// With several tenants, each may take half of what the others leave, rounded up. So a new tenant
/// finds some left until the last unit is taken.
#[derive(Debug)]
pub struct Shares {
    total: usize,
    is_shared: bool,
    taken: Mutex<Taken>,
}

#[derive(Debug, Default)]
struct Taken {
    all: usize,
    by_tenant: HashMap<String, usize>,
}

/// Holds one unit until it is dropped.
#[derive(Debug)]
pub struct Share {
    shares: Arc<Shares>,
    tenant: String,
}

impl Shares {
    /// With fewer than two `tenants`, one tenant may take all.
    pub fn new(total: usize, tenants: usize) -> Arc<Self> {
        Arc::new(Self { total, is_shared: tenants > 1, taken: Mutex::default() })
    }

    /// Returns `None` if the tenant is at its limit.
    pub fn take(self: &Arc<Self>, tenant: &str) -> Option<Share> {
        let mut taken = lock(&self.taken);
        let own = taken.by_tenant.get(tenant).copied().unwrap_or(0);
        let left_by_others = self.total - (taken.all - own);
        if own >= if self.is_shared { left_by_others.div_ceil(2) } else { left_by_others } {
            return None;
        }
        taken.all += 1;
        taken.by_tenant.insert(tenant.into(), own + 1);
        Some(Share { shares: self.clone(), tenant: tenant.into() })
    }

    /// How many units are in use.
    pub fn taken(&self) -> usize {
        lock(&self.taken).all
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut taken = lock(&self.shares.taken);
        taken.all -= 1;
        match taken.by_tenant.get_mut(&self.tenant) {
            Some(own @ 2..) => *own -= 1,
            _ => _ = taken.by_tenant.remove(&self.tenant),
        }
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
