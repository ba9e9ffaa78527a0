//! A sandbox's two deadlines, and changes to them.

use std::time::{Duration, Instant, SystemTime};

use super::{Sandbox, SharedSettings};
use crate::guest::{Deadline, GRACE};
use crate::job::{check_time, milliseconds};
use crate::saved::{Lifecycle, OnTimeout};
use crate::{Error, lock};

pub(super) const TOO_OLD: &str = "it reached its lifetime";
/// A guest that is being saved gets at least this long to give up its files.
pub(super) const SAVE_LIMIT: Duration = Duration::from_secs(600);

pub(super) struct Lifetime {
    started: Instant,
    started_at: SystemTime,
    /// From `started` on.
    length: Duration,
    /// How many saves are under way.
    saves: usize,
    _deadline: Option<Deadline>,
}

/// Keeps a sandbox from reaching its lifetime while it is saved.
pub(super) struct Saving<'a>(&'a Sandbox);

impl Lifetime {
    /// It has no effect until [`Sandbox::update_lifetime`].
    pub(super) fn new(length: Duration) -> Self {
        Self {
            started: Instant::now(),
            started_at: SystemTime::now(),
            length,
            saves: 0,
            _deadline: None,
        }
    }

    fn left(&self) -> Duration {
        self.length.saturating_sub(self.started.elapsed())
    }
}

impl SharedSettings {
    /// A pause first waits for the cell that is running.
    pub(super) fn time_to_pause(&self) -> Duration {
        if self.lifecycle.on_timeout == OnTimeout::Destroy {
            return Duration::ZERO;
        }
        let cell =
            Duration::from_millis(self.shared.admission.tenants.ceilings(&self.tenant).time_ms);
        cell.saturating_add(2 * GRACE + SAVE_LIMIT)
    }
}

impl Sandbox {
    #[doc(hidden)]
    pub fn lifecycle(&self) -> Lifecycle {
        self.settings.lifecycle
    }

    /// When its lifetime ends, unless that is too far off for the system's clock.
    pub fn ends_at(&self) -> Option<SystemTime> {
        let lifetime = lock(&self.lifetime);
        lifetime.started_at.checked_add(lifetime.length)
    }

    /// Cells that follow one another must not keep it from being paused.
    pub(super) fn refuse_if_overdue(&self) -> Result<(), Error> {
        let lifetime = lock(&self.lifetime);
        if lifetime.saves == 0 && lifetime.started.elapsed() > lifetime.length.saturating_add(GRACE)
        {
            return Err(Error::Overloaded {
                reason: "the sandbox's time is up, and it waits for its pause",
            });
        }
        Ok(())
    }

    /// What remains of its lifetime.
    pub fn time_left(&self) -> Duration {
        lock(&self.lifetime).left()
    }

    /// How long it lasts from now on if none of its methods is called. Calling this one does not count.
    pub fn idle_time_left(&self) -> Duration {
        self.activity.time_left()
    }

    /// Gives it a new lifetime, or a new idle timeout, both counted from now. Either may be shorter
    /// than the old one. Its copies get the new ones too, as it does itself after a pause.
    ///
    /// It does not wait for the guest, so async code may call it.
    pub fn extend(&self, lifetime: Option<Duration>, idle: Option<Duration>) -> Result<(), Error> {
        let (_active, ceiling) = (self.activity.begin()?, self.ceilings().lifetime_ms);
        let lifetime = check_time("lifetime_ms", lifetime.map(milliseconds), ceiling)?;
        if let Some(idle) = check_time("idle_ms", idle.map(milliseconds), ceiling)? {
            self.activity.set_timeout(idle);
        }
        if let Some(length) = lifetime {
            self.update_lifetime(|it| {
                *it = Lifetime {
                    saves: it.saves,
                    _deadline: it._deadline.take(),
                    ..Lifetime::new(length)
                }
            });
        }
        // Its last pause must not expire while it is in use. A save that has the lock renews it too.
        if let Ok(stored) = self.stored.try_lock() {
            stored.iter().for_each(|guard| guard.slot().record_use());
        }
        self.session.check()
    }

    /// Keeps it until it is paused, for a service that its clients can no longer reach.
    #[doc(hidden)]
    pub fn suspend_deadlines(&self) {
        if let Ok(active) = self.activity.begin() {
            self.update_lifetime(|it| it.saves += 1);
            self.session.hold_until_end(active);
        }
    }

    /// The lifetime and the idle timeout that it was last given.
    pub(super) fn times(&self) -> (Duration, Duration) {
        (lock(&self.lifetime).length, self.activity.timeout())
    }

    pub(super) fn begin_saving(&self) -> Saving<'_> {
        self.update_lifetime(|it| it.saves += 1);
        Saving(self)
    }

    pub(super) fn update_lifetime(&self, change: impl FnOnce(&mut Lifetime)) {
        let mut lifetime = lock(&self.lifetime);
        change(&mut lifetime);
        let floor = if lifetime.saves > 0 { SAVE_LIMIT } else { Duration::ZERO };
        let end = lifetime.length.saturating_add(self.activity.grace);
        let left = end.saturating_sub(lifetime.started.elapsed());
        lifetime._deadline = Some(self.session.deadline(left.max(floor), TOO_OLD));
    }
}

impl Drop for Saving<'_> {
    fn drop(&mut self) {
        self.0.update_lifetime(|it| it.saves -= 1);
    }
}
