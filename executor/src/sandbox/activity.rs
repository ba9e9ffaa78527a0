//! Ends a sandbox that nobody uses. What its guest does by itself does not count.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::guest::{Deadline, Session};
use crate::{Error, lock};

const IDLE: &str = "it was idle for too long";

pub(super) struct Activity {
    pub(super) session: Arc<Session>,
    timeout: Duration,
    /// The calls that are under way, and the deadline while there are none.
    state: Mutex<(usize, Option<Deadline>)>,
}

/// A call that is under way.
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
