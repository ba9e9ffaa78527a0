//! Refills pools in the background. Each pool gets its own thread while it is below its size, so an
//! unresponsive VM delays no other pool.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::thread::Thread;
use crate::error::{Context, Error};

const THREAD_NAME: &str = "oncevm-refill";
const REFILL_DELAY: Duration = Duration::from_millis(250);

pub(super) trait Refill: Send + Sync + 'static {
    /// Set from when a refill is requested until its thread ends.
    fn is_refilling(&self) -> &AtomicBool;

    fn needs_refill(&self) -> bool;

    fn add_one(&self) -> Result<(), Error>;
}

/// Dropping it waits until no pool is being refilled.
pub(super) struct Refiller<P> {
    /// It is dropped first, which ends the thread.
    sender: Sender<Weak<P>>,
    _thread: Thread,
}

impl<P: Refill> Refiller<P> {
    pub(super) fn start() -> Result<Self, Error> {
        let (sender, receiver) = mpsc::channel();
        let thread = Thread::spawn(THREAD_NAME, move || dispatch(&receiver));
        Ok(Self { sender, _thread: thread.context("start a thread")? })
    }

    pub(super) fn request_refill(&self, pool: &Arc<P>) {
        if pool.needs_refill() {
            let is_new = !pool.is_refilling().swap(true, Ordering::SeqCst);
            let _ = self.sender.send(if is_new { Arc::downgrade(pool) } else { Weak::new() });
        }
    }
}

fn dispatch<P: Refill>(reports: &Receiver<Weak<P>>) {
    thread::scope(|scope| {
        for first in reports.iter().filter(|report| report.strong_count() > 0) {
            // A restore would slow down a short job, so wait until that ends or another starts.
            let second = reports.recv_timeout(REFILL_DELAY).ok().filter(|it| it.strong_count() > 0);
            for pool in [first].into_iter().chain(second) {
                let (own, builder) =
                    (pool.clone(), thread::Builder::new().name(THREAD_NAME.into()));
                if builder.spawn_scoped(scope, move || refill(&own)).is_err() {
                    refill(&pool);
                }
            }
        }
    });
}

/// Holds the pool for only one VM at a time, so that refilling stops when the pool is dropped.
fn refill<P: Refill>(pool: &Weak<P>) {
    while let Some(pool) = pool.upgrade() {
        // After a failure, the next job requests a refill again. If the error persists, that job
        // gets it.
        let succeeded = !pool.needs_refill() || pool.add_one().is_ok();
        pool.is_refilling().store(false, Ordering::SeqCst);
        if !succeeded || !pool.needs_refill() || pool.is_refilling().swap(true, Ordering::SeqCst) {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    /// Each new VM is announced on `joining`, and is added once `gate` is free.
    struct Fake {
        missing: AtomicUsize,
        is_refilling: AtomicBool,
        gate: Mutex<()>,
        joining: Sender<&'static str>,
        name: &'static str,
    }

    impl Refill for Fake {
        fn is_refilling(&self) -> &AtomicBool {
            &self.is_refilling
        }

        fn needs_refill(&self) -> bool {
            self.missing.load(Ordering::SeqCst) > 0
        }

        fn add_one(&self) -> Result<(), Error> {
            self.joining.send(self.name).unwrap();
            let _open = self.gate.lock();
            self.missing.fetch_sub(1, Ordering::SeqCst);
            Ok(())
        }
    }

    #[test]
    fn an_unresponsive_vm_delays_only_its_own_pool() {
        let (joining, events) = mpsc::channel();
        let [silent, other] = ["silent", "other"].map(|name| {
            let (is_refilling, gate, joining) = (false.into(), Mutex::default(), joining.clone());
            Arc::new(Fake { missing: 3.into(), is_refilling, gate, joining, name })
        });
        let next = || events.recv_timeout(Duration::from_secs(600)).unwrap();
        let refiller = Refiller::start().unwrap();
        let closed = silent.gate.lock();
        refiller.request_refill(&silent);
        assert_eq!(next(), "silent");
        refiller.request_refill(&silent);
        refiller.request_refill(&other);
        assert_eq!([next(), next(), next()], ["other"; 3]);

        drop(closed);
        drop(refiller);
        assert_eq!(Vec::from_iter(events.try_iter()), ["silent"; 2]);
        assert!(!silent.needs_refill() && !other.needs_refill());
    }
}
