//! Replaces each tenant's snapshot when it reaches the maximum age. The old one is used meanwhile.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use super::cache::Cache;
use crate::pool::Pool;
use crate::pool::refill::Refill;
use crate::{Error, lock};

/// A tenant uses at most one, so its slow packages cannot delay the others' renewals.
const THREADS: usize = 2;
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// Wake up this often, since the wall clock may jump.
const MAX_SLEEP: Duration = Duration::from_secs(600);

/// Dropping it cancels any renewal, and waits for the threads.
pub(super) struct Renewer {
    renewals: Renewals,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Clone)]
struct Renewals {
    cache: Arc<Cache>,
    is_closed: Arc<AtomicBool>,
}

impl Renewer {
    pub(super) fn start(cache: &Arc<Cache>) -> Self {
        let renewals = Renewals { cache: cache.clone(), is_closed: Arc::default() };
        let spawn = |_| {
            let own = renewals.clone();
            let warn = |error| {
                (cache.factory.warn)(&format!("cannot start a thread to renew snapshots: {error}"))
            };
            thread::Builder::new()
                .name("oncevm-renew".into())
                .spawn(move || own.run())
                .map_err(warn)
                .ok()
        };
        let threads = (0..THREADS).filter_map(spawn).collect();
        Self { renewals, threads }
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        let Renewals { cache, is_closed } = &self.renewals;
        // Take the lock, so that no thread misses this between its check and its wait.
        let state = lock(&cache.state);
        is_closed.store(true, Ordering::SeqCst);
        drop(state);
        cache.changed.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Renewals {
    fn run(&self) {
        while let Some((tenant, old)) = self.next_due() {
            match self.renew(&tenant, &old) {
                _ if self.is_closed() => return,
                Ok(new) => self.replace(&tenant, &old, new),
                Err(error) => {
                    let image = old.image.name();
                    (self.cache.factory.warn)(&format!(
                        "cannot renew the snapshot of {image} for tenant {tenant:?}, so the old one \
                         still serves: {error}"
                    ));
                }
            }
            lock(&self.cache.state).renewing.remove(&tenant);
            self.cache.changed.notify_all();
        }
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    /// Waits for a snapshot to be due, and returns the most overdue. Returns `None` once the
    /// executor is dropped.
    fn next_due(&self) -> Option<(String, Arc<Pool>)> {
        let mut guard = lock(&self.cache.state);
        while !self.is_closed() {
            let (state, now) = (&mut *guard, SystemTime::now());
            let next = (state.entries.iter_mut())
                .filter(|(tenant, _)| !state.renewing.contains(*tenant))
                .flat_map(|(tenant, entries)| entries.iter_mut().map(move |entry| (tenant, entry)))
                .filter_map(|(tenant, entry)| Some((entry.renew_at?, tenant, entry)))
                .min_by_key(|(time, ..)| *time);
            let sleep = match next {
                Some((time, tenant, entry)) if time <= now => {
                    // A successful renewal replaces this time.
                    entry.renew_at = Some(now + RETRY_AFTER);
                    state.renewing.insert(tenant.clone());
                    return Some((tenant.clone(), entry.pool.clone()));
                }
                Some((time, ..)) => time.duration_since(now).unwrap_or_default().min(MAX_SLEEP),
                None => MAX_SLEEP,
            };
            let woken = self.cache.changed.wait_timeout(guard, sleep);
            guard = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    fn renew(&self, tenant: &str, old: &Pool) -> Result<Pool, Error> {
        let Cache { factory, policy, .. } = &*self.cache;
        let spec = factory.tenant_spec(old, tenant)?.cancelled_by(self.is_closed.clone());
        let template = spec.renew(policy.max_age, &factory.context)?;
        let new = factory.pool(spec, template);
        new.resize(old.size());
        // If adding a VM fails, the next job requests a refill.
        while new.needs_refill() && !self.is_closed() && new.add_one().is_ok() {}
        Ok(new)
    }

    /// If the old pool was closed meanwhile, the new pool is dropped and only its snapshot remains.
    fn replace(&self, tenant: &str, old: &Arc<Pool>, new: Pool) {
        let (renew_at, new) = (self.cache.renewal_time(&new), Arc::new(new));
        let mut state = lock(&self.cache.state);
        let mut entries = state.entries.get_mut(tenant).into_iter().flatten();
        let Some(entry) = entries.find(|entry| Arc::ptr_eq(&entry.pool, old)) else { return };
        (entry.pool, entry.renew_at) = (new.clone(), renew_at);
        let was_borrowed = mem::take(&mut entry.is_borrowed);
        drop(state);
        new.resize(old.size());
        match was_borrowed {
            true => self.cache.make_room(new.slot.path()),
            false => old.resize(0),
        }
    }
}
