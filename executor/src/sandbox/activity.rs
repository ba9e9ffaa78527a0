//! A sandbox's idle timer. Only calls from the host reset it, and not the guest's own activity.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::guest::{Deadline, Session};
use crate::{Error, lock};

pub(super) const IDLE: &str = "it was idle for too long";

pub(super) struct Activity {
    pub(super) session: Arc<Session>,
    state: Mutex<State>,
    /// How much longer the sandbox is kept, for a service to pause it.
    pub(super) grace: Duration,
}

struct State {
    timeout: Duration,
    calls: usize,
    /// While no call is in progress, since when.
    idle: Option<(Instant, Deadline)>,
}

/// Marks a call as in progress until it is dropped.
pub(super) struct Active(Arc<Activity>);

impl Activity {
    pub(super) fn new(session: &Arc<Session>, timeout: Duration, grace: Duration) -> Arc<Self> {
        let state = Mutex::new(State { timeout, calls: 0, idle: None });
        Arc::new(Self { session: session.clone(), state, grace })
    }

    pub(super) fn begin(self: &Arc<Self>) -> Result<Active, Error> {
        let mut state = lock(&self.state);
        self.session.check()?;
        (state.calls, state.idle) = (state.calls + 1, None);
        Ok(Active(self.clone()))
    }

    pub(super) fn timeout(&self) -> Duration {
        lock(&self.state).timeout
    }

    /// Call it during a call, at whose end it takes effect.
    pub(super) fn set_timeout(&self, timeout: Duration) {
        lock(&self.state).timeout = timeout;
    }

    pub(super) fn time_left(&self) -> Duration {
        let State { timeout, idle, .. } = &*lock(&self.state);
        timeout.saturating_sub(idle.as_ref().map_or(Duration::ZERO, |(since, _)| since.elapsed()))
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.calls -= 1;
        if state.calls == 0 {
            let deadline =
                self.0.session.deadline(state.timeout.saturating_add(self.0.grace), IDLE);
            state.idle = Some((Instant::now(), deadline));
        }
    }
}
