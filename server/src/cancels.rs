//! The runs that clients wait for, so that the end of a drain can cancel them all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oncevm_executor::Cancel;
use tokio::sync::watch;

/// How long cancelled runs get to send their responses, and then to write their audit records.
pub(crate) const SHUTDOWN_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(crate) struct Cancels {
    state: Arc<Mutex<State>>,
    is_stopping: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    runs: HashMap<u64, Cancel>,
    last_number: u64,
}

/// The server drops a request's future or its response's body when the client goes away.
pub(crate) struct CancelOnDrop(Cancels, u64);

impl Cancels {
    pub(crate) fn add(&self, cancel: &Cancel) -> CancelOnDrop {
        let mut state = self.state();
        if *self.is_stopping.borrow() {
            cancel.cancel();
        }
        let number = state.last_number + 1;
        state.last_number = number;
        state.runs.insert(number, cancel.clone());
        CancelOnDrop(self.clone(), number)
    }

    /// Those that are added later too.
    pub(crate) fn cancel_all(&self) {
        let state = self.state();
        self.is_stopping.send_replace(true);
        state.runs.values().for_each(Cancel::cancel);
    }

    /// Returns when a cancelled run has had time to end. One that waits for a boot or for packages
    /// does not notice, and will never start.
    pub(crate) async fn given_up(&self) {
        let _ = self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
        tokio::time::sleep(SHUTDOWN_GRACE / 2).await;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(cancel) = self.0.state().runs.remove(&self.1) {
            cancel.cancel();
        }
    }
}
