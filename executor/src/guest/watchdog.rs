//! The limits of one program, which the host enforces whatever the guest says or does.

use std::time::{Duration, Instant};

use oncevm_protocol::{Request, Tag};
use rustix::process::Signal;

use crate::Cancel;

/// The time that a guest gets to stop a program, and to send what it left.
pub(crate) const GRACE: Duration = Duration::from_secs(60);
pub(super) const TOO_SLOW: &str = "the guest did not finish within a minute of its program";

/// Why the host stopped a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StopReason {
    WallTime(Duration),
    CpuTime(Duration),
    /// Each of these two has its limit in bytes.
    Memory(u64),
    Output(u64),
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Kills the VM, and reads what it had sent.
    KillVm,
    Signal(Signal),
    /// Ends the session, since the guest has not stopped the program.
    GiveUp,
}

/// What to do at a limit, and how long after it. The program's exit cancels the rest.
pub(super) type Escalation = &'static [(Duration, Action)];

/// For a VM of which nothing more is wanted. An exit does not cancel this: only the last reply does.
pub(super) const KILL_VM: Escalation = &[(Duration::ZERO, Action::KillVm)];
pub(super) const KILL: Escalation =
    &[(Duration::ZERO, Action::Signal(Signal::KILL)), (GRACE, Action::GiveUp)];
/// For a case of a batch, whose output is still in the guest. A runner flushes at SIGXCPU.
pub(super) const FLUSH: Escalation = &[
    (Duration::ZERO, Action::Signal(Signal::XCPU)),
    (Duration::from_secs(1), Action::Signal(Signal::KILL)),
    (Duration::from_secs(10), Action::KillVm),
];
/// For a sandbox's cell. A single SIGINT could come before the cell has begun.
pub(super) const INTERRUPT: Escalation = &[
    (Duration::ZERO, Action::Signal(Signal::INT)),
    (Duration::from_secs(5), Action::Signal(Signal::INT)),
    (Duration::from_secs(10), Action::Signal(Signal::INT)),
    (Duration::from_secs(15), Action::Signal(Signal::INT)),
    (Duration::from_secs(20), Action::Signal(Signal::KILL)),
    (GRACE, Action::GiveUp),
];

/// What the host reads of a VM, as far as a limit needs it.
#[derive(Clone, Copy, Default)]
pub(super) struct Meters {
    pub(super) cpu_time: Duration,
    pub(super) written_bytes: u64,
}

/// Follows what a VM writes. Files count too, so the guest is asked whether it is the program.
pub(super) struct MemoryWatch {
    limit: u64,
    /// What the VM had written before.
    before: u64,
    next_check: u64,
}

impl MemoryWatch {
    const INTERVAL: Duration = Duration::from_millis(10);

    pub(super) fn new(limit: u64, before: u64) -> Self {
        Self { limit, before, next_check: limit / 2 }
    }

    /// The question for the guest, if one is due.
    pub(super) fn request(&mut self, process: Tag, meters: Meters) -> Option<Request<'static>> {
        let (limit, written) = (self.limit, meters.written_bytes.saturating_sub(self.before));
        (written >= self.next_check).then(|| {
            self.next_check = written + limit / 8;
            Request::CheckMemory { process, limit, written }
        })
    }
}

pub(super) struct Watchdog {
    pub(super) started: Instant,
    pub(super) wall: Duration,
    /// The limit, and what the VM had used before.
    pub(super) cpu: Option<(Duration, Duration)>,
    pub(super) memory: Option<MemoryWatch>,
    pub(super) cancel: Option<Cancel>,
    /// What is left to do.
    pub(super) escalation: Escalation,
    /// When a limit was reached.
    pub(super) stopped: Option<Instant>,
}

impl Watchdog {
    /// How long no limit can be reached, or the one that has been.
    pub(super) fn check(&self, cpu_time: Duration, vcpus: u8) -> Result<Duration, StopReason> {
        if self.cancel.as_ref().is_some_and(Cancel::is_cancelled) {
            return Err(StopReason::Cancelled);
        }
        let wall = self.wall.checked_sub(self.started.elapsed());
        let wall = wall.ok_or(StopReason::WallTime(self.wall))?;
        let wall = if self.memory.is_some() { wall.min(MemoryWatch::INTERVAL) } else { wall };
        let Some((limit, before)) = self.cpu else { return Ok(wall) };
        let left = limit.checked_sub(cpu_time.saturating_sub(before));
        let left = left.ok_or(StopReason::CpuTime(limit))?;
        Ok(wall.min((left / u32::from(vcpus)).max(Duration::from_millis(1))))
    }

    /// Whether it must outlast the program's exit.
    pub(super) fn kills_vm(&self) -> bool {
        self.escalation == KILL_VM
    }

    /// Begins the escalation.
    pub(super) fn stop(&mut self) {
        self.stopped = Some(Instant::now());
        (self.cpu, self.memory, self.cancel) = (None, None, None);
    }

    /// The action that is due, or else the time until the next.
    pub(super) fn next_action(&mut self, stopped: Instant) -> Result<Action, Duration> {
        let ((delay, action), rest) = self.escalation.split_first().ok_or(Duration::MAX)?;
        match delay.saturating_sub(stopped.elapsed()) {
            Duration::ZERO => self.escalation = rest,
            left => return Err(left),
        }
        Ok(*action)
    }
}
