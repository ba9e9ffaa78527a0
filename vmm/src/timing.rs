//! Times the calls of a restore. A call's `context(...)` names it, and records that it has ended.

use std::cell::RefCell;
use std::time::{Duration, Instant};

/// Each operation, and the time since the one before it ended.
pub type Laps = Vec<(&'static str, Duration)>;

thread_local! {
    static STOPWATCH: RefCell<Option<(Instant, Laps)>> = const { RefCell::new(None) };
}

/// Runs `work`, and returns the time of each operation that it made on this thread.
pub fn time_calls<T>(work: impl FnOnce() -> T) -> (T, Laps) {
    STOPWATCH.set(Some((Instant::now(), Vec::with_capacity(64))));
    let outcome = work();
    (outcome, STOPWATCH.take().map(|(_, laps)| laps).unwrap_or_default())
}

pub(crate) fn lap(operation: &'static str) {
    STOPWATCH.with_borrow_mut(|stopwatch| {
        if let Some((last, laps)) = stopwatch {
            let now = Instant::now();
            laps.push((operation, now - std::mem::replace(last, now)));
        }
    });
}
