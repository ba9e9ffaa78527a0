//! The runs that clients wait for, so that the end of a drain can cancel them all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use oncevm_executor::Cancel;

#[derive(Clone, Default)]
pub(super) struct Cancels(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    runs: HashMap<u64, Cancel>,
    last_number: u64,
    is_stopping: bool,
}

/// The server drops a request's future or its response's body when the client goes away.
pub(super) struct CancelOnDrop(Cancels, u64);

impl Cancels {
    pub(super) fn add(&self, cancel: &Cancel) -> CancelOnDrop {
        let mut state = self.state();
        if state.is_stopping {
            cancel.cancel();
        }
        let number = state.last_number + 1;
        state.last_number = number;
        state.runs.insert(number, cancel.clone());
        CancelOnDrop(self.clone(), number)
    }

    /// Those that are added later too.
    pub(super) fn cancel_all(&self) {
        let mut state = self.state();
        state.is_stopping = true;
        state.runs.values().for_each(Cancel::cancel);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(cancel) = self.0.state().runs.remove(&self.1) {
            cancel.cancel();
        }
    }
}
