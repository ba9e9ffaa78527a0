//! The limits that the host enforces by ending the VM, whatever the guest says or does.

use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::Context;
use crate::event::Event;
use crate::{Cancel, Error};

/// Why the host ended a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StopReason {
    WallTime(Duration),
    CpuTime(Duration),
    Cancelled,
}

/// What is watched.
pub(crate) trait Guest: Sync {
    fn vcpus(&self) -> u8;

    /// As the host's kernel counts it, not the worker or the guest.
    fn cpu_time(&self) -> Duration;

    /// What the guest sent before this can still be read, up to an end-of-file.
    fn kill(&self);
}

pub(crate) struct Watchdog<'a> {
    guest: &'a dyn Guest,
    started: Instant,
    wall: Duration,
    /// The limit, and what the VM had used before.
    cpu: Option<(Duration, Duration)>,
    cancel: Option<&'a Cancel>,
    stop_reason: OnceLock<StopReason>,
}

impl<'a> Watchdog<'a> {
    pub(crate) fn start(
        guest: &'a dyn Guest,
        wall: Duration,
        cpu: Option<Duration>,
        cancel: Option<&'a Cancel>,
    ) -> Self {
        let cpu = cpu.map(|limit| (limit, guest.cpu_time()));
        Self { guest, started: Instant::now(), wall, cpu, cancel, stop_reason: OnceLock::new() }
    }

    pub(crate) fn stop_reason(&self) -> Option<StopReason> {
        self.stop_reason.get().copied()
    }

    /// Waits until one of `interests` is ready, and says which are. Once a limit has passed, it ends
    /// the VM and returns `None`.
    pub(crate) fn wait(&self, interests: &[(BorrowedFd, PollFlags)]) -> Option<Vec<PollFlags>> {
        let timeout = match self.stop_reason().map_or_else(|| self.time_to_spare(), Err) {
            Ok(timeout) => Timespec::try_from(timeout).ok(),
            Err(stop_reason) => {
                self.stop_reason.get_or_init(|| stop_reason);
                self.guest.kill();
                return None;
            }
        };
        let cancel = self.cancel.map(|cancel| (cancel.event().fd(), PollFlags::IN));
        let all = interests.iter().chain(&cancel);
        let mut files: Vec<_> =
            all.map(|(fd, flags)| PollFd::from_borrowed_fd(*fd, *flags)).collect();
        // After an interruption nothing is ready, and the caller comes back.
        let _ = poll(&mut files, timeout.as_ref());
        Some(files.iter().map(PollFd::revents).collect())
    }

    fn time_to_spare(&self) -> Result<Duration, StopReason> {
        if self.cancel.is_some_and(Cancel::is_cancelled) {
            return Err(StopReason::Cancelled);
        }
        let wall =
            self.wall.checked_sub(self.started.elapsed()).ok_or(StopReason::WallTime(self.wall))?;
        let Some((limit, before)) = self.cpu else { return Ok(wall) };
        let used = self.guest.cpu_time().saturating_sub(before);
        let left = limit.checked_sub(used).ok_or(StopReason::CpuTime(limit))?;
        Ok(wall.min((left / u32::from(self.guest.vcpus())).max(Duration::from_millis(1))))
    }

    /// Enforces the limits from a second thread, for `work` that may block outside [`Self::wait`].
    pub(crate) fn guard<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        struct Done<'a>(&'a Event);
        impl Drop for Done<'_> {
            fn drop(&mut self) {
                self.0.set();
            }
        }
        let done = Event::new()?;
        thread::scope(|scope| {
            let _even_after_a_panic = Done(&done);
            let watchdog = || {
                while !done.is_set() && self.wait(&[(done.fd(), PollFlags::IN)]).is_some() {}
            };
            let builder = thread::Builder::new().name("oncevm-watch".into());
            builder.spawn_scoped(scope, watchdog).context("start a thread")?;
            Ok(work())
        })
    }
}
