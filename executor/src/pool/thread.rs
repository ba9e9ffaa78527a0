//! Background threads that do not outlive their owner.

use std::io;
use std::thread::{self, JoinHandle};

/// Dropping it waits for the thread, so tell the thread to end first.
pub(super) struct Thread(Option<JoinHandle<()>>);

impl Thread {
    pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Ok(Self(Some(thread::Builder::new().name(name.into()).spawn(work)?)))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}
