//! A fixed number of something, of which no tenant can take all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::lock;

/// Where it is shared, a tenant can have half of what the others leave. So however many tenants
/// take all that they can, the next still finds some, until it is down to the last one.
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

/// One of them, until it is dropped.
#[derive(Debug)]
pub struct Share {
    shares: Arc<Shares>,
    tenant: String,
}

impl Shares {
    /// With fewer than two `tenants`, one can have all.
    pub fn new(total: usize, tenants: usize) -> Arc<Self> {
        Arc::new(Self { total, is_shared: tenants > 1, taken: Mutex::default() })
    }

    /// `None` if the tenant has as many as it may.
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

    /// How many all tenants have together.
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
