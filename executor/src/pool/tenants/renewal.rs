//! Replaces each tenant's snapshot when it reaches the maximum age. The old one is used meanwhile.

use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, SystemTime};

use super::cache::Cache;
use crate::pool::refill::Refill;
use crate::pool::thread::Thread;
use crate::pool::{Pool, profile};
use crate::{Error, lock};

/// A tenant uses at most one, so its slow packages cannot delay the others' renewals.
const THREADS: usize = 2;
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// Wake up this often, since the wall clock may jump.
const MAX_SLEEP: Duration = Duration::from_secs(600);

/// Dropping it cancels any renewal, and waits for the threads.
pub(super) struct Renewer {
    cache: Arc<Cache>,
    _threads: Vec<Thread>,
}

impl Renewer {
    pub(super) fn start(cache: &Arc<Cache>) -> Self {
        let warn = |error| {
            (cache.factory.warn)(&format!("cannot start a thread to renew snapshots: {error}"))
        };
        let spawn = |_| {
            let cache = cache.clone();
            Thread::spawn("oncevm-renew", move || cache.renew_until_closed()).map_err(warn).ok()
        };
        Self { cache: cache.clone(), _threads: (0..THREADS).filter_map(spawn).collect() }
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        // Take the lock, so that no thread misses this between its check and its wait.
        let _state = lock(&self.cache.state);
        self.cache.is_closed.store(true, Ordering::SeqCst);
        self.cache.changed.notify_all();
    }
}

impl Cache {
    fn renew_until_closed(&self) {
        while let Some((tenant, old)) = self.next_due() {
            match self.renew(&tenant, &old) {
                _ if self.is_closed() => return,
                Ok(new) => self.replace(&tenant, &old, new),
                Err(error) => {
                    let image = old.image.name();
                    (self.factory.warn)(&format!(
                        "cannot renew the snapshot of {image} for tenant {tenant:?}, so the old one \
                         still serves: {error}"
                    ));
                }
            }
            lock(&self.state).renewing.remove(&tenant);
            self.changed.notify_all();
        }
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    /// Waits for a snapshot to be due, and returns the most overdue. Returns `None` once the
    /// executor is dropped.
    fn next_due(&self) -> Option<(String, Arc<Pool>)> {
        let mut guard = lock(&self.state);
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
            let woken = self.changed.wait_timeout(guard, sleep);
            guard = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        None
    }

    fn renew(&self, tenant: &str, old: &Pool) -> Result<Pool, Error> {
        let Self { factory, policy, .. } = self;
        let spec = factory.tenant_spec(&old.image, old.volume.as_ref(), tenant)?;
        let spec = spec.cancelled_by(self.is_closed.clone());
        let template = spec.renew(policy.max_age, &factory.context, profile::record)?;
        let new = factory.pool(spec, template);
        new.resize(old.size());
        // If adding a VM fails, the next job requests a refill.
        while new.needs_refill() && !self.is_closed() && new.add_one().is_ok() {}
        Ok(new)
    }

    /// If the old pool was closed meanwhile, the new pool is dropped and only its snapshot remains.
    fn replace(&self, tenant: &str, old: &Arc<Pool>, new: Pool) {
        let (renew_at, new) = (self.renewal_time(&new), Arc::new(new));
        let mut state = lock(&self.state);
        let mut entries = state.entries.get_mut(tenant).into_iter().flatten();
        let Some(entry) = entries.find(|entry| Arc::ptr_eq(&entry.pool, old)) else { return };
        (entry.pool, entry.renew_at) = (new.clone(), renew_at);
        let was_borrowed = mem::take(&mut entry.is_borrowed);
        drop(state);
        new.resize(old.size());
        match was_borrowed {
            true => self.make_room(new.slot.path()),
            false => old.resize(0),
        }
    }
}
