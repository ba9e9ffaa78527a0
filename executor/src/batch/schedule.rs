//! Runs a batch's cases side by side, within its tenant's share.
//!
//! A batch has only its next case in the queue, so other work waits for one case and not for all.

use std::num::NonZero;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::CaseRun;
use super::collector::Collector;
use super::program::Program;
use crate::admission::disk_shares::Reservation;
use crate::admission::queue::{Memory, Slot};
use crate::error::Context;
use crate::event::poll_readable;
use crate::guest::Peer;
use crate::prepared::PreparedJob;
use crate::result::run::milliseconds;
use crate::scheduler::{Scheduler, block_on};
use crate::vm::VmFactory;
use crate::{Attach, Cancel, Error, Usage, lock};

/// How soon a batch asks again when the executor is overloaded.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// For how long it does, before it fails.
const MAX_OVERLOAD: Duration = Duration::from_secs(600);
/// How many results may wait for an earlier case, for each case that may run at once.
const WAITING_PER_THREAD: usize = 4;

pub(super) struct Schedule<'a> {
    pub(super) program: &'a Program,
    /// It fires with the caller's, and also ends the cases that are no longer wanted.
    pub(super) stop: Cancel,
    pub(super) as_text: bool,
}

/// What a case holds while it has a VM.
type Permit = (Slot, Memory, Option<Reservation>);

struct Progress<'a, 'b> {
    collector: &'a mut Collector<'b>,
    /// With those whose result has not been collected.
    running: usize,
    error: Option<Error>,
}

impl Schedule<'_> {
    pub(super) fn attach(&self) -> Attach<'static> {
        Attach { keeps_result_as_text: self.as_text, ..Attach::new() }.cancel(&self.stop)
    }

    pub(super) fn run_all(
        &self,
        factory: &VmFactory,
        collector: &mut Collector,
    ) -> Result<(), Error> {
        let Self { program, stop, .. } = self;
        // With more, cases would use up each other's wall time.
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = (cores / usize::from(factory.guest.vcpus)).max(1);
        let (progress, changed) =
            (Mutex::new(Progress { collector, running: 0, error: None }), Condvar::new());
        let end = |outcome: Result<CaseRun, Error>| {
            let mut progress = lock(&progress);
            match outcome {
                _ if stop.is_cancelled() => {}
                Ok(case) => progress.collector.add(case),
                Err(error) => progress.error = Some(error),
            }
            if progress.error.is_some() || progress.collector.has_stopped() {
                stop.cancel();
            }
        };
        thread::scope(|scope| {
            for index in 0..program.cases.len() {
                let is_busy = |it: &mut Progress| {
                    it.running >= threads
                        || it.running > 0 && it.collector.waiting() >= WAITING_PER_THREAD * threads
                };
                let mut state = changed
                    .wait_while(lock(&progress), is_busy)
                    .unwrap_or_else(PoisonError::into_inner);
                if stop.is_cancelled() || state.collector.has_failure() {
                    break;
                }
                state.running += 1;
                drop(state);
                let (running, queued) = (Running(&progress, &changed, stop), Instant::now());
                let spawned = retry(stop, || self.enter()).and_then(|permit| {
                    let (end, queue_time) = (&end, queued.elapsed());
                    let work = move || {
                        let _running = running;
                        end(self.run_one(factory, index, permit, queue_time));
                    };
                    let builder = thread::Builder::new().name("oncevm-case".into());
                    builder.spawn_scoped(scope, work).context("start a thread")
                });
                if let Err(error) = spawned {
                    end(Err(error));
                }
            }
        });
        lock(&progress).error.take().map_or(Ok(()), Err)
    }

    /// The batch has counted against the tenant's rate, so its cases do not.
    fn enter(&self) -> Result<Permit, Error> {
        let (PreparedJob { job, pool, shared, .. }, stop) = (&self.program.prepared, &self.stop);
        let (admission, guest) = (&shared.admission, &pool.factory.guest);
        let tenant = (&*job.tenant, admission.allowance(&job.tenant, guest.scratch_mib));
        let entered =
            admission.queue.enter(&Scheduler::Thread, tenant, guest.memory_mib.into(), Some(stop));
        let (slot, memory) = block_on(entered)?.ok_or(Error::Cancelled)?;
        let reserve =
            |mib: u32| admission.disk_shares.reserve(&job.tenant, "its scratch disk", mib.into());
        Ok((slot, memory, guest.scratch_mib.map(reserve).transpose()?.flatten()))
    }

    fn run_one(
        &self,
        factory: &VmFactory,
        index: usize,
        (slot, memory, disk): Permit,
        queue_time: Duration,
    ) -> Result<CaseRun, Error> {
        let started = Instant::now();
        // Retry once, since a worker may have been killed as it started.
        let instance = Arc::new(factory.restore().or_else(|_| factory.restore())?);
        let (queue_ms, restore_ms) = (milliseconds(queue_time), milliseconds(started.elapsed()));
        let usage = Usage { queue_ms, restore_ms, ..Usage::default() };
        let run = self.program.run(index, &instance, self.attach(), usage);
        instance.kill();
        self.program.prepared.shared.reaper.dispose(instance, memory);
        drop((disk, slot));
        self.program.judge(index, run?)
    }
}

/// Counts a case as running. If a listener panics, it stops the batch.
struct Running<'a, 'b, 'c>(&'a Mutex<Progress<'b, 'c>>, &'a Condvar, &'a Cancel);

impl Drop for Running<'_, '_, '_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.2.cancel();
        }
        lock(self.0).running -= 1;
        self.1.notify_one();
    }
}

/// A batch that has begun outlasts a time of overload, so that its finished cases are not lost.
pub(super) fn retry<T>(stop: &Cancel, attempt: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(Error::Overloaded { .. })
                if started.elapsed() < MAX_OVERLOAD && !stop.is_cancelled() =>
            {
                poll_readable([stop.event().fd()].into_iter(), RETRY_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}
