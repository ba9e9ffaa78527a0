//! Bounds the bodies that are in memory, so that no tenant can take the room of all.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use super::config::Config;

/// A body up to this size is refused only for what its own tenant holds.
const SMALL: usize = 64 << 10;

pub(super) struct Budgets {
    all: Arc<AtomicUsize>,
    /// A service without tokens has one, under no name.
    tenants: HashMap<Option<String>, Arc<Budget>>,
}

/// One tenant's part.
pub(super) struct Budget {
    all: Arc<AtomicUsize>,
    limit: usize,
    own: AtomicUsize,
    pub(super) share: usize,
    /// Held while an answer is made that no slot of the executor bounds.
    pub(super) long_answers: Arc<tokio::sync::Mutex<()>>,
}

/// Bytes that count until it is dropped.
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budgets {
    pub(super) fn new(config: &Config) -> Self {
        let (all, limit) = (Arc::default(), config.http.buffer_mib.get() as usize * (1 << 20));
        let share = if config.tenants.len() > 1 { limit / 2 } else { limit };
        let budget = || {
            Arc::new(Budget {
                all: Arc::clone(&all),
                limit,
                own: 0.into(),
                share,
                long_answers: Arc::default(),
            })
        };
        let names = config.tenants.keys().map(|name| Some(name.to_string())).chain([None]);
        Self { tenants: names.map(|name| (name, budget())).collect(), all }
    }

    pub(super) fn of(&self, tenant: &Option<String>) -> Arc<Budget> {
        self.tenants[tenant].clone()
    }

    pub(super) fn used(&self) -> usize {
        self.all.load(Ordering::Relaxed)
    }
}

impl Budget {
    /// Only responses that are not read get a tenant this far. No more are then made.
    pub(super) fn is_congested(&self) -> bool {
        self.own.load(Ordering::Relaxed) > 2 * self.share
    }

    pub(super) fn charge(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), bytes: 0 }
    }

    /// A response is never refused, but counts until it has been sent.
    pub(super) fn hold(self: &Arc<Self>, bytes: Vec<u8>) -> Bytes {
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
    pub(super) fn grow(&mut self, bytes: usize) -> bool {
        let Budget { all, limit, own, share, .. } = &*self.budget;
        self.bytes += bytes;
        let [all, own] = [&**all, own].map(|used| used.fetch_add(bytes, Ordering::Relaxed) + bytes);
        if self.bytes <= SMALL {
            !self.budget.is_congested()
        } else {
            all <= *limit && own <= *share
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.all.fetch_sub(self.bytes, Ordering::Relaxed);
        self.budget.own.fetch_sub(self.bytes, Ordering::Relaxed);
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
        assert!(greedy.is_congested() && !greedy.charge().grow(1) && other.charge().grow(SMALL));
        drop((upload, unread));
        assert_eq!(budgets.used(), 0);
    }
}
