//! The guest's wall clock.

use std::io;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, Timespec, clock_settime};

use crate::error::Context;

/// 2024-01-02. OpenSSL reseeds a generator that is hours old before it uses it, so one that a runner
/// made before the snapshot never gives two clones the same bytes.
pub(crate) const BOOT: Duration = Duration::from_secs(1_704_153_600);
/// The time in the snapshot. No file that changes later can get the same time as one from the boot.
pub(crate) const SNAPSHOT: Duration = BOOT.saturating_add(Duration::from_secs(86_400));

pub(crate) fn set(since_1970: Duration) -> io::Result<()> {
    let time = Timespec::try_from(since_1970).map_err(io::Error::other)?;
    clock_settime(ClockId::Realtime, time).context("set the time")
}

/// Files get their times from a clock that only moves at timer ticks. This moves it now, and returns
/// the earliest time that a later change can get.
pub(crate) fn tick() -> io::Result<Duration> {
    let now = SystemTime::UNIX_EPOCH.elapsed().map_err(io::Error::other)?;
    set(now).map(|()| now)
}
