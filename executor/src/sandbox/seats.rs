//! Bounds the sandboxes, which last long, so that they leave room for jobs and for each other.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::Error;
use crate::executor::Shared;
use crate::lock;

pub(crate) struct Seats {
    most: usize,
    most_mib: u64,
    /// Each tenant's number of sandboxes, and their memory.
    taken: Mutex<HashMap<String, (usize, u64)>>,
}

pub(super) struct Seat {
    seats: Arc<Seats>,
    tenant: String,
    memory_mib: u64,
}

impl Seats {
    pub(crate) fn new(most: usize, most_mib: u64) -> Arc<Self> {
        Arc::new(Self { most, most_mib, taken: Mutex::default() })
    }

    pub(crate) fn taken(&self) -> usize {
        lock(&self.taken).values().map(|(count, _)| count).sum()
    }

    /// How many sandboxes of this size the tenant can have if there are no others.
    pub(super) fn limit(&self, shared: &Shared, tenant: &str, memory_mib: u64) -> usize {
        let (count, mib) = self.share_of(shared, tenant);
        let fit = usize::try_from(mib.min(self.most_mib) / memory_mib.max(1)).unwrap_or(usize::MAX);
        count.min(self.most).min(fit.max(1))
    }

    /// The tenant's own bounds on the number and on the memory.
    fn share_of(&self, shared: &Shared, tenant: &str) -> (usize, u64) {
        match shared.tenants.get(tenant).and_then(|account| account.quota.max_sandboxes) {
            Some(count) => (count, u64::MAX),
            None if shared.tenants.len() > 1 => (self.most.div_ceil(2), self.most_mib / 2),
            None => (usize::MAX, u64::MAX),
        }
    }

    pub(super) fn take(
        self: &Arc<Self>,
        shared: &Shared,
        tenant: &str,
        memory_mib: u64,
    ) -> Result<Seat, Error> {
        let share = self.share_of(shared, tenant);
        if share.0.min(self.most) == 0 {
            return Err(Error::invalid("request", "this tenant may have no sandboxes"));
        }
        // The first always fits in memory, or a small host could have none.
        let fits = |(count, mib): (usize, u64), (most, most_mib): (usize, u64)| {
            count < most && (count == 0 || mib + memory_mib <= most_mib)
        };
        let mut taken = lock(&self.taken);
        let all = taken.values().fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        let (count, mib) = taken.get(tenant).copied().unwrap_or_default();
        let reason = if !fits((count, mib), share) {
            "the tenant has as many sandboxes as it may"
        } else if !fits(all, (self.most, self.most_mib)) {
            "it has as many sandboxes as it may"
        } else {
            taken.insert(tenant.into(), (count + 1, mib + memory_mib));
            return Ok(Seat { seats: self.clone(), tenant: tenant.into(), memory_mib });
        };
        Err(Error::Overloaded { reason })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = lock(&self.seats.taken);
        if let Some((count, mib)) = taken.get_mut(&self.tenant) {
            (*count, *mib) = (*count - 1, *mib - self.memory_mib);
        }
        taken.retain(|_, (count, _)| *count > 0);
    }
}
