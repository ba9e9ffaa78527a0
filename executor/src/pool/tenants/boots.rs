//! A fair queue for booting tenants' snapshots: a few at once, and at most one per tenant.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};

use crate::{Error, lock};

const MAX_BOOTS: usize = 4;
/// The limit on one tenant's jobs that wait for a boot.
const MAX_WAITING: usize = 256;

#[derive(Default)]
pub(super) struct BootQueue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    booting: Vec<String>,
    /// Each job's number and tenant.
    waiting: VecDeque<(u64, String)>,
    last_number: u64,
}

struct Turn<'a>(&'a BootQueue, &'a str);

impl BootQueue {
    /// Calls `boot` in the tenant's turn, unless `find` first returns what another job booted.
    pub(super) fn run<T>(
        &self,
        tenant: &str,
        find: impl Fn() -> Option<T>,
        boot: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut state = lock(&self.state);
        if state.waiting.iter().filter(|(_, own)| own == tenant).count() >= MAX_WAITING {
            return Err(Error::Overloaded {
                reason: "too many jobs wait for the tenant's snapshot",
            });
        }
        state.last_number += 1;
        let number = state.last_number;
        state.waiting.push_back((number, tenant.into()));
        let found = loop {
            let found = find();
            if found.is_some() || state.next() == Some(number) {
                break found;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        };
        state.waiting.retain(|(other, _)| *other != number);
        self.changed.notify_all();
        if let Some(found) = found {
            return Ok(found);
        }
        state.booting.push(tenant.into());
        drop(state);
        let _turn = Turn(self, tenant);
        boot()
    }
}

impl State {
    fn next(&self) -> Option<u64> {
        let first = self.waiting.iter().find(|(_, tenant)| !self.booting.contains(tenant))?;
        (self.booting.len() < MAX_BOOTS).then_some(first.0)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Self(queue, tenant) = self;
        let mut state = lock(&queue.state);
        state.booting.retain(|other| other != tenant);
        // Move the tenant's other jobs to the back.
        state.waiting.make_contiguous().sort_by_key(|(_, other)| other == tenant);
        queue.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_tenant_boots_once_for_all_its_jobs_and_delays_no_other() {
        let (queue, gate, boots) = (BootQueue::default(), Mutex::new(()), AtomicUsize::new(0));
        let find = || (boots.load(Ordering::SeqCst) > 0).then_some(());
        let boot = || {
            let _open = gate.lock();
            boots.fetch_add(1, Ordering::SeqCst);
            Ok(())
        };
        thread::scope(|scope| {
            let closed = gate.lock();
            for _ in 0..=MAX_WAITING {
                scope.spawn(|| queue.run("greedy", find, boot).unwrap());
            }
            while lock(&queue.state).last_number <= MAX_WAITING as u64 {
                thread::sleep(Duration::from_millis(5));
            }
            assert!(matches!(queue.run("greedy", find, boot), Err(Error::Overloaded { .. })));
            assert_eq!(queue.run("other", || None, || Ok(7)).unwrap(), 7);
            drop(closed);
        });
        assert_eq!(boots.into_inner(), 1);
    }

    #[test]
    fn a_tenant_that_has_had_its_turn_goes_behind_the_others() {
        let queue = &BootQueue::default();
        let turns = ["a", "b", "c", "d"].map(|tenant| {
            lock(&queue.state).booting.push(tenant.into());
            Turn(queue, tenant)
        });
        let (booted, order) = mpsc::channel();
        thread::scope(|scope| {
            let [first, _others @ ..] = turns;
            for (count, tenant) in (1..).zip(["a", "a", "new"]) {
                let booted = booted.clone();
                scope.spawn(move || queue.run(tenant, || None, || Ok(booted.send(tenant))));
                while lock(&queue.state).waiting.len() < count {
                    thread::sleep(Duration::from_millis(5));
                }
            }
            drop(first);
            assert_eq!(Vec::from_iter(order.iter().take(3)), ["new", "a", "a"]);
        });
    }
}
