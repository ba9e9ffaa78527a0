//! Progress reporting for long operations.

use std::cell::Cell;

/// Receives a long operation's progress. It is not called if the result is already in the store.
pub trait Progress: Send + Sync {
    /// A step begins and the one before it ends. `total` is its size, if that is known.
    fn step(&self, label: &str, total: Option<u64>);
    /// The current step has reached `done` of its total.
    fn advance(&self, done: u64);
    /// The last step has ended, whether or not it succeeded.
    fn finish(&self);
}

/// Reports nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silent;

impl Progress for Silent {
    fn step(&self, _label: &str, _total: Option<u64>) {}
    fn advance(&self, _done: u64) {}
    fn finish(&self) {}
}

/// The steps of one operation. Finishes the last on drop, so an error leaves no bar running.
pub(crate) struct Steps<'a> {
    progress: &'a dyn Progress,
    started: Cell<bool>,
}

impl<'a> Steps<'a> {
    pub(crate) fn new(progress: &'a dyn Progress) -> Self {
        Self { progress, started: Cell::new(false) }
    }

    pub(crate) fn begin(&self, label: &str, total: Option<u64>) {
        self.started.set(true);
        self.progress.step(label, total);
    }

    pub(crate) fn advance(&self, done: u64) {
        self.progress.advance(done);
    }
}

impl Drop for Steps<'_> {
    fn drop(&mut self) {
        if self.started.get() {
            self.progress.finish();
        }
    }
}
