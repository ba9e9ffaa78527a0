//! Refills pools in the background. Each has a thread for as long as it is short, so a VM that
//! stays silent as it joins one holds up no other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::error::{Context, Error};

const GRACE: Duration = Duration::from_millis(250);

pub(super) trait Refill: Send + Sync + 'static {
    /// Set from the report that it is short until its thread ends.
    fn is_reported(&self) -> &AtomicBool;

    fn is_short(&self) -> bool;

    fn add_one(&self) -> Result<(), Error>;
}

/// Dropping it waits until no pool is being refilled.
pub(super) struct Refiller<P>(Option<(Sender<Weak<P>>, JoinHandle<()>)>);

impl<P: Refill> Refiller<P> {
    pub(super) fn start() -> Result<Self, Error> {
        let (sender, receiver) = mpsc::channel();
        let thread = named_thread().spawn(move || dispatch(&receiver)).context("start a thread")?;
        Ok(Self(Some((sender, thread))))
    }

    pub(super) fn report_if_short(&self, pool: &Arc<P>) {
        if let Some((sender, _)) = &self.0
            && pool.is_short()
        {
            let is_new = !pool.is_reported().swap(true, Ordering::SeqCst);
            let _ = sender.send(if is_new { Arc::downgrade(pool) } else { Weak::new() });
        }
    }
}

impl<P> Drop for Refiller<P> {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn named_thread() -> thread::Builder {
    thread::Builder::new().name("oncevm-refill".into())
}

fn dispatch<P: Refill>(reports: &Receiver<Weak<P>>) {
    thread::scope(|scope| {
        for first in reports.iter().filter(|report| report.strong_count() > 0) {
            // A restore would slow a short job down. Its end, or another job, cuts the wait short.
            let second = reports.recv_timeout(GRACE).ok().filter(|it| it.strong_count() > 0);
            for pool in [first].into_iter().chain(second) {
                let own = pool.clone();
                if named_thread().spawn_scoped(scope, move || refill(&own)).is_err() {
                    refill(&pool);
                }
            }
        }
    });
}

/// It holds the pool for one VM at a time, so that one which is forgotten is not filled.
fn refill<P: Refill>(pool: &Weak<P>) {
    while let Some(pool) = pool.upgrade() {
        // After a failure the next job reports the pool again, and meets the error if it lasts.
        let went_well = !pool.is_short() || pool.add_one().is_ok();
        pool.is_reported().store(false, Ordering::SeqCst);
        if !went_well || !pool.is_short() || pool.is_reported().swap(true, Ordering::SeqCst) {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    /// Each VM announces itself, and joins once `gate` is free.
    struct Fake {
        missing: AtomicUsize,
        is_reported: AtomicBool,
        gate: Mutex<()>,
        joining: Sender<&'static str>,
        name: &'static str,
    }

    impl Refill for Fake {
        fn is_reported(&self) -> &AtomicBool {
            &self.is_reported
        }

        fn is_short(&self) -> bool {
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
    fn a_silent_vm_holds_up_only_its_own_pool() {
        let (joining, events) = mpsc::channel();
        let [silent, other] = ["silent", "other"].map(|name| {
            let (is_reported, gate, joining) = (false.into(), Mutex::default(), joining.clone());
            Arc::new(Fake { missing: 3.into(), is_reported, gate, joining, name })
        });
        let next = || events.recv_timeout(Duration::from_secs(600)).unwrap();
        let refiller = Refiller::start().unwrap();
        let closed = silent.gate.lock();
        refiller.report_if_short(&silent);
        assert_eq!(next(), "silent");
        refiller.report_if_short(&silent);
        refiller.report_if_short(&other);
        assert_eq!([next(), next(), next()], ["other"; 3]);

        drop(closed);
        drop(refiller);
        assert_eq!(Vec::from_iter(events.try_iter()), ["silent"; 2]);
        assert!(!silent.is_short() && !other.is_short());
    }
}
