//! Bounds the bodies that are in memory, so that no tenant can take the room of all.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering};

use bytes::Bytes;

use super::config::Config;

/// A body up to this size is refused only for what its own tenant holds.
const SMALL: usize = 64 << 10;

pub(crate) struct Budgets {
    /// A service without tokens has one, under no name.
    tenants: HashMap<Option<String>, Arc<Budget>>,
}

/// One tenant's part.
pub(crate) struct Budget {
    /// What all tenants hold within their shares. Unread responses beyond that are a tenant's own
    /// concern. Two threads' updates can cross, so it may be negative for a moment.
    all: Arc<AtomicIsize>,
    limit: usize,
    own: AtomicUsize,
    /// What it can have whatever the others hold.
    reserved: usize,
    pub(crate) share: usize,
    /// Held while an answer is made that no slot of the executor bounds.
    pub(crate) long_answers: Arc<tokio::sync::Mutex<()>>,
}

/// Bytes that count until it is dropped.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budgets {
    pub(crate) fn new(config: &Config) -> Self {
        let (all, limit) = (Arc::default(), config.http.buffer_mib.get() as usize * (1 << 20));
        let share = if config.tenants.len() > 1 { limit / 2 } else { limit };
        let budget = || {
            Arc::new(Budget {
                all: Arc::clone(&all),
                limit,
                own: 0.into(),
                reserved: limit / config.tenants.len().max(1),
                share,
                long_answers: Arc::default(),
            })
        };
        let names = config.tenants.keys().map(|name| Some(name.to_string())).chain([None]);
        Self { tenants: names.map(|name| (name, budget())).collect() }
    }

    pub(crate) fn of(&self, tenant: &Option<String>) -> Arc<Budget> {
        self.tenants[tenant].clone()
    }

    pub(crate) fn used(&self) -> usize {
        self.tenants.values().map(|budget| budget.own.load(Ordering::Relaxed)).sum()
    }
}

impl Budget {
    /// Only responses that are not read get a tenant this far. No more are then made.
    pub(crate) fn is_congested(&self) -> bool {
        self.own.load(Ordering::Relaxed) > 2 * self.share
    }

    /// How much of the change between these two totals is within the share.
    fn within_share(&self, low: usize, high: usize) -> isize {
        (high.min(self.share) - low.min(self.share)).cast_signed()
    }

    pub(crate) fn charge(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), bytes: 0 }
    }

    /// A response is never refused, but counts until it has been sent.
    pub(crate) fn hold(self: &Arc<Self>, bytes: Vec<u8>) -> Bytes {
        struct Held {
            bytes: Vec<u8>,
            _charge: Charge,
        }
        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        let mut charge = self.charge();
        charge.grow(bytes.len());
        Bytes::from_owner(Held { bytes, _charge: charge })
    }
}

impl Charge {
    /// Returns whether there was room.
    pub(crate) fn grow(&mut self, bytes: usize) -> bool {
        let budget = &*self.budget;
        self.bytes += bytes;
        let own = budget.own.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let counted = budget.within_share(own - bytes, own);
        let all = budget.all.fetch_add(counted, Ordering::Relaxed) + counted;
        if self.bytes <= SMALL {
            !budget.is_congested()
        } else {
            own <= budget.reserved || (own <= budget.share && all <= budget.limit.cast_signed())
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let before = self.budget.own.fetch_sub(self.bytes, Ordering::Relaxed);
        let counted = self.budget.within_share(before - self.bytes, before);
        self.budget.all.fetch_sub(counted, Ordering::Relaxed);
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
        let [greedy, other] = ["a", "b"].map(|name| budgets.of(&Some(name.into())));
        let mut upload = greedy.charge();
        assert!(upload.grow(1 << 20) && !greedy.charge().grow(SMALL + 1));
        assert!(other.charge().grow(1 << 20));

        let unread = greedy.hold(vec![0; 9 << 20]);
        assert!(greedy.is_congested() && !greedy.charge().grow(1) && other.charge().grow(1 << 20));
        drop((upload, unread));
        assert_eq!((budgets.used(), other.all.load(Ordering::Relaxed)), (0, 0));
    }

    #[test]
    fn a_tenant_keeps_an_equal_part_however_many_others_take_all_they_can() {
        let names = ["a", "b", "c", "d"];
        let tenants = names.map(|name| format!("tenants.{name}.token_sha256 = []\n")).concat();
        let budgets = Budgets::new(&Config::parse(&(tenants + "http.buffer_mib = 4")).unwrap());
        let [first, second, other, _] = names.map(|name| budgets.of(&Some(name.into())));
        let _unread = first.hold(vec![0; 9 << 20]);
        assert!(other.charge().grow(2 << 20));
        let _unread = second.hold(vec![0; 9 << 20]);
        assert!(other.charge().grow(1 << 20) && !other.charge().grow(2 << 20));
    }
}
