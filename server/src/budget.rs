//! Limits the memory that request and response bodies take, with a share for each tenant.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering};

use bytes::Bytes;

use crate::config::Config;

/// A body up to this size is accepted whatever other tenants use.
const SMALL_BODY_BYTES: usize = 64 << 10;

pub(crate) struct Budgets {
    /// The key is `None` if the service has no tokens.
    tenants: HashMap<Option<String>, Arc<Budget>>,
}

/// One tenant's budget.
pub(crate) struct Budget {
    /// The total of all tenants, each counted only up to its share, so that one tenant's unread
    /// responses cannot starve the others. Concurrent updates can make it briefly negative.
    total: Arc<AtomicIsize>,
    limit: usize,
    used: AtomicUsize,
    /// Available to this tenant whatever the others use.
    guaranteed: usize,
    pub(crate) share: usize,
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
        let (total, limit) = (Arc::default(), config.http.buffer_mib.get() as usize * (1 << 20));
        let share = if config.tenants.len() > 1 { limit / 2 } else { limit };
        let budget = || {
            Arc::new(Budget {
                total: Arc::clone(&total),
                limit,
                used: 0.into(),
                guaranteed: limit / config.tenants.len().max(1),
                share,
                large_response: Arc::default(),
            })
        };
        let names = config.tenants.keys().map(|name| Some(name.to_string())).chain([None]);
        Self { tenants: names.map(|name| (name, budget())).collect() }
    }

    pub(crate) fn for_tenant(&self, tenant: &Option<String>) -> Arc<Budget> {
        self.tenants[tenant].clone()
    }

    pub(crate) fn used(&self) -> usize {
        self.tenants.values().map(|budget| budget.used.load(Ordering::Relaxed)).sum()
    }
}

impl Budget {
    /// Only unread responses can fill a budget. The tenant then gets no more until it reads them.
    pub(crate) fn is_full(&self) -> bool {
        self.used.load(Ordering::Relaxed) > 2 * self.share
    }

    /// How much of the change between these two totals is within the share.
    fn within_share(&self, low: usize, high: usize) -> isize {
        (high.min(self.share) - low.min(self.share)).cast_signed()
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
        let used = budget.used.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let counted = budget.within_share(used - bytes, used);
        let total = budget.total.fetch_add(counted, Ordering::Relaxed) + counted;
        if self.bytes <= SMALL_BODY_BYTES {
            !budget.is_full()
        } else {
            used <= budget.guaranteed
                || (used <= budget.share && total <= budget.limit.cast_signed())
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let before = self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
        let counted = self.budget.within_share(before - self.bytes, before);
        self.budget.total.fetch_sub(counted, Ordering::Relaxed);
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
        let [greedy, other] = ["a", "b"].map(|name| budgets.for_tenant(&Some(name.into())));
        let mut upload = greedy.reserve();
        assert!(upload.grow(1 << 20) && !greedy.reserve().grow(SMALL_BODY_BYTES + 1));
        assert!(other.reserve().grow(1 << 20));

        let unread = greedy.track(vec![0; 9 << 20]);
        assert!(greedy.is_full() && !greedy.reserve().grow(1) && other.reserve().grow(1 << 20));
        drop((upload, unread));
        assert_eq!((budgets.used(), other.total.load(Ordering::Relaxed)), (0, 0));
    }

    #[test]
    fn each_tenant_is_guaranteed_an_equal_part() {
        let names = ["a", "b", "c", "d"];
        let tenants = names.map(|name| format!("tenants.{name}.token_sha256 = []\n")).concat();
        let budgets = Budgets::new(&Config::parse(&(tenants + "http.buffer_mib = 4")).unwrap());
        let [first, second, other, _] = names.map(|name| budgets.for_tenant(&Some(name.into())));
        let _unread = first.track(vec![0; 9 << 20]);
        assert!(other.reserve().grow(2 << 20));
        let _unread = second.track(vec![0; 9 << 20]);
        assert!(other.reserve().grow(1 << 20) && !other.reserve().grow(2 << 20));
    }
}
