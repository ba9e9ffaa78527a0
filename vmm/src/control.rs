//! Whether a VM runs, is paused or has stopped, shared between its owner and its threads.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Why a guest no longer runs. A stop is final.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Stop {
    /// Its owner stopped it.
    #[error("the host stopped it")]
    Requested,
    /// It caused a triple fault, which is also how Linux reboots and ends a panic.
    #[error("it reset the machine")]
    Reset,
    /// KVM could not carry on with it. On software KVM a reboot or panic ends this way.
    #[error("it reset the machine or ran an instruction that KVM cannot emulate")]
    Unrunnable,
    /// The CPU refused the guest's state or KVM's settings, for this hardware reason.
    #[error("the CPU refused to enter it, with reason {0:#x}")]
    EntryFailed(u64),
    /// It violated the virtio protocol.
    #[error("it broke a device: {0}")]
    Device(#[source] oncevm_devices::Fault),
    /// KVM could not start the thread that it needs for each VM.
    #[error(
        "KVM cannot start its thread, because the host has reached a limit on processes (ulimit \
         -u, or a cgroup's pids.max)"
    )]
    ProcessLimit,
    /// A system call that runs it failed, with this `errno`.
    #[error("running it failed: {}", std::io::Error::from_raw_os_error(*.0))]
    Os(i32),
}

#[derive(Default)]
struct State {
    running: bool,
    stop: Option<Stop>,
    /// Threads that may be changing the machine.
    busy: usize,
    /// Threads that have finished starting.
    started: usize,
}

#[derive(Default)]
pub(crate) struct Control {
    state: Mutex<State>,
    changed: Condvar,
}

/// A thread's permission to change the machine. A pause waits until none is held.
pub(crate) struct RunPermit<'a>(&'a Control);

impl Control {
    /// Waits until the VM runs. `None` once it has stopped.
    pub(crate) fn acquire_permit(&self) -> Option<RunPermit<'_>> {
        let mut state = self.wait_while(|state| !state.running && state.stop.is_none());
        if state.stop.is_some() {
            return None;
        }
        state.busy += 1;
        Some(RunPermit(self))
    }

    pub(crate) fn mark_started(&self) {
        lock(&self.state).started += 1;
        self.changed.notify_all();
    }

    pub(crate) fn wait_for_started(&self, count: usize) {
        drop(self.wait_while(|state| state.started < count));
    }

    pub(crate) fn set_running(&self, running: bool) {
        lock(&self.state).running = running;
        self.changed.notify_all();
    }

    pub(crate) fn wait_until_idle(&self) {
        drop(self.wait_while(|state| state.busy > 0));
    }

    /// Only the first reason is kept.
    pub(crate) fn stop(&self, reason: Stop) {
        lock(&self.state).stop.get_or_insert(reason);
        self.changed.notify_all();
    }

    pub(crate) fn wait_for_stop(&self, timeout: Duration) -> Option<Stop> {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.state), timeout, |state| state.stop.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.stop.clone()
    }

    /// Sleeps, but wakes early for a pause or stop. Returns whether the VM still runs.
    pub(crate) fn sleep(&self, time: Duration) -> bool {
        let is_running = |state: &mut State| state.running && state.stop.is_none();
        let waited = self.changed.wait_timeout_while(lock(&self.state), time, is_running);
        waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_while(lock(&self.state), condition);
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for RunPermit<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.busy -= 1;
        if !state.running {
            self.0.changed.notify_all();
        }
    }
}

/// Locks even after another thread panicked, so that the VM can still be torn down.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
