//! Limits the memory that request and response bodies take, with a share for each tenant.

use std::collections::HashMap;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use crate::config::Config;
use crate::util::lock;

/// A body up to this size is accepted whatever other tenants use.
const SMALL_BODY_BYTES: usize = 64 << 10;

pub(crate) struct Budgets {
    shared: Arc<Shared>,
    /// The name is empty if the service has no tokens.
    tenants: Mutex<HashMap<String, Arc<Budget>>>,
}

struct Shared {
    /// The total of all tenants, each counted only up to its share, so that one tenant's unread
    /// responses cannot starve the others.
    total: AtomicIsize,
    limit: usize,
    tenants: AtomicUsize,
}

/// One tenant's budget.
pub(crate) struct Budget {
    shared: Arc<Shared>,
    /// What it uses, and how much of that is in the total.
    used: Mutex<(usize, usize)>,
    /// Held while building a large response that no executor slot limits.
    pub(crate) large_response: Arc<tokio::sync::Mutex<()>>,
}

/// Bytes that count against a budget until this is dropped.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

/// Stops a job that was queued before its tenant's buffers filled.
#[derive(Debug, thiserror::Error)]
#[error("the tenant's buffers are full")]
pub(crate) struct BuffersFull;

impl Budgets {
    pub(crate) fn new(config: &Config) -> Self {
        let limit = config.http.buffer_mib.get() as usize * (1 << 20);
        let shared = Shared { total: 0.into(), limit, tenants: config.tenants.len().into() };
        Self { shared: shared.into(), tenants: Mutex::default() }
    }

    pub(crate) fn set_tenants(&self, count: usize) {
        self.shared.tenants.store(count, Ordering::Relaxed);
    }

    pub(crate) fn for_tenant(&self, tenant: &str) -> Arc<Budget> {
        let (shared, used, large_response) =
            (self.shared.clone(), Mutex::default(), Arc::default());
        let new = || Arc::new(Budget { shared, used, large_response });
        lock(&self.tenants).entry(tenant.into()).or_insert_with(new).clone()
    }

    pub(crate) fn used(&self) -> usize {
        lock(&self.tenants).values().map(|budget| lock(&budget.used).0).sum()
    }
}

impl Budget {
    pub(crate) fn share(&self) -> usize {
        self.shared.limit / self.shared.tenants.load(Ordering::Relaxed).clamp(1, 2)
    }

    /// Available to this tenant whatever the others use.
    fn guaranteed(&self) -> usize {
        self.shared.limit / self.shared.tenants.load(Ordering::Relaxed).max(1)
    }

    /// Only unread responses can fill a budget. The tenant then gets no more until it reads them.
    pub(crate) fn is_full(&self) -> bool {
        lock(&self.used).0 > 2 * self.share()
    }

    /// Returns the tenant's new usage, and the new total.
    fn add(&self, bytes: isize) -> (usize, isize) {
        let (used, counted) = &mut *lock(&self.used);
        *used = used.saturating_add_signed(bytes);
        let before = std::mem::replace(counted, self.share().min(*used));
        let change = counted.cast_signed() - before.cast_signed();
        (*used, self.shared.total.fetch_add(change, Ordering::Relaxed) + change)
    }

    pub(crate) fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    /// Counts a response until it has been sent. A response is never rejected.
    pub(crate) fn track(self: &Arc<Self>, bytes: Vec<u8>) -> Bytes {
        struct Tracked {
            bytes: Vec<u8>,
            _reservation: Reservation,
        }
        impl AsRef<[u8]> for Tracked {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        let mut reservation = self.reserve();
        reservation.grow(bytes.len());
        Bytes::from_owner(Tracked { bytes, _reservation: reservation })
    }
}

impl Reservation {
    /// Returns whether there was room.
    pub(crate) fn grow(&mut self, bytes: usize) -> bool {
        let budget = &*self.budget;
        self.bytes += bytes;
        let (used, total) = budget.add(bytes.cast_signed());
        if self.bytes <= SMALL_BODY_BYTES {
            !budget.is_full()
        } else {
            used <= budget.guaranteed()
                || (used <= budget.share() && total <= budget.shared.limit.cast_signed())
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.add(-self.bytes.cast_signed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_tenants_bodies_leave_room_for_anothers() {
        let tenants =
            "http.buffer_mib = 2\ntenants.a.token_sha256 = []\ntenants.b.token_sha256 = []";
        let budgets = Budgets::new(&Config::parse(tenants).unwrap());
        let [greedy, other] = ["a", "b"].map(|name| budgets.for_tenant(name));
        let mut upload = greedy.reserve();
        assert!(upload.grow(1 << 20) && !greedy.reserve().grow(SMALL_BODY_BYTES + 1));
        assert!(other.reserve().grow(1 << 20));

        let unread = greedy.track(vec![0; 9 << 20]);
        assert!(greedy.is_full() && !greedy.reserve().grow(1) && other.reserve().grow(1 << 20));
        drop((upload, unread));
        assert_eq!((budgets.used(), other.shared.total.load(Ordering::Relaxed)), (0, 0));
    }

    #[test]
    fn each_tenant_is_guaranteed_an_equal_part() {
        let names = ["a", "b", "c", "d"];
        let tenants = names.map(|name| format!("tenants.{name}.token_sha256 = []\n")).concat();
        let budgets = Budgets::new(&Config::parse(&(tenants + "http.buffer_mib = 4")).unwrap());
        let [first, second, other, _] = names.map(|name| budgets.for_tenant(name));
        let _unread = first.track(vec![0; 9 << 20]);
        assert!(other.reserve().grow(2 << 20));
        let _unread = second.track(vec![0; 9 << 20]);
        assert!(other.reserve().grow(1 << 20) && !other.reserve().grow(2 << 20));
    }
}
