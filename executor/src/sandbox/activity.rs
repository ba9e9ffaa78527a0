//! A sandbox's idle timer. Only calls from the host reset it, and not the guest's own activity.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::guest::{Deadline, Session};
use crate::{Error, lock};

const IDLE: &str = "it was idle for too long";

pub(super) struct Activity {
    pub(super) session: Arc<Session>,
    timeout: Duration,
    /// The number of calls in progress, and the idle deadline while there are none.
    state: Mutex<(usize, Option<Deadline>)>,
}

/// Marks a call as in progress until it is dropped.
pub(super) struct Active(Arc<Activity>);

impl Activity {
    pub(super) fn new(session: &Arc<Session>, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { session: session.clone(), timeout, state: Mutex::default() })
    }

    pub(super) fn begin(self: &Arc<Self>) -> Result<Active, Error> {
        let mut state = lock(&self.state);
        self.session.check()?;
        *state = (state.0 + 1, None);
        Ok(Active(self.clone()))
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        let Activity { session, timeout, state } = &*self.0;
        let mut state = lock(state);
        let calls = state.0 - 1;
        *state = (calls, (calls == 0).then(|| session.deadline(*timeout, IDLE)));
    }
}
