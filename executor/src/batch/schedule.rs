//! Runs a batch's cases side by side, within its tenant's share.
//!
//! A batch has only its next case in the queue, so other work waits for one case and not for all.

use std::num::NonZero;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::collector::Collector;
use super::compare::Rules;
use super::snapshot::{self, Snapshot};
use super::{Batch, BatchAttach, BatchRun, Case, CaseRun, Verdict, verdict};
use crate::admission::disk_shares::Reservation;
use crate::admission::queue::{Memory, Slot};
use crate::error::Context;
use crate::event::poll_readable;
use crate::guest::Peer;
use crate::prepared::PreparedJob;
use crate::result::run::milliseconds;
use crate::scheduler::{Scheduler, block_on};
use crate::shared::Shared;
use crate::{Attach, Cancel, Ceilings, Error, Run, Status, lock, random};

/// How soon a batch asks again when the executor is overloaded.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// For how long it does, before it fails.
const MAX_OVERLOAD: Duration = Duration::from_secs(600);
/// How many results may wait for an earlier case, for each case that may run at once.
const WAITING_PER_THREAD: usize = 4;

/// A batch that has passed its checks, and may have its first VM.
pub(crate) struct AdmittedBatch {
    runner: CaseRunner,
    permit: (Slot, Memory),
    _open: Slot,
}

struct CaseRunner {
    job: PreparedJob,
    ceilings: Ceilings,
    cases: Vec<Case>,
    rules: Rules,
    stops_on_failure: bool,
}

/// What a case holds while it has a VM.
type Permit = (Slot, Memory, Option<Reservation>);

struct Progress<'a> {
    collector: Collector<'a>,
    /// With those whose result has not been collected.
    running: usize,
    error: Option<Error>,
}

impl AdmittedBatch {
    /// Waits while its image is built, and then in the queue.
    pub(crate) async fn wait(
        scheduler: &Scheduler,
        shared: &Arc<Shared>,
        batch: Batch,
        cancel: Option<&Cancel>,
    ) -> Result<Self, Error> {
        let ceilings = shared.admission.tenants.ceilings(&batch.job.tenant);
        let (batch, ceilings) =
            scheduler.blocking(move || Ok((batch.admit(&ceilings)?, ceilings))).await?;
        let Batch { job, cases, rules, stops_on_failure } = batch;
        let job = PreparedJob::prepare(scheduler, shared, job, (true, cancel)).await?;
        let mut job = job.map_err(|_| Error::Cancelled)?;
        let open = shared.admission.open_batch(scheduler, &job.job.tenant, cancel).await?;
        let _open = open.ok_or(Error::Cancelled)?;
        let permit = job.wait(scheduler, cancel).await?.ok_or(Error::Cancelled)?;
        Ok(Self {
            runner: CaseRunner { job, ceilings, cases, rules, stops_on_failure },
            permit,
            _open,
        })
    }

    pub(crate) fn execute(self, attach: BatchAttach) -> Result<BatchRun, Error> {
        let (Self { runner, permit, _open }, BatchAttach { run: attach, on_case, discards_cases }) =
            (self, attach);
        let CaseRunner { job, cases, stops_on_failure, .. } = &runner;
        let (cancel, as_text) = (attach.cancel.clone(), attach.keeps_result_as_text);
        let check_cancel = || match cancel.as_ref().is_some_and(Cancel::is_cancelled) {
            true => Err(Error::Cancelled),
            false => Ok(()),
        };
        // It also ends the cases that are no longer wanted.
        let stop = cancel.as_ref().map_or_else(Cancel::new, Cancel::child)?;
        let mut run = job.run.clone();
        let snapshot = runner.make_snapshot(permit, attach, &stop, &mut run);
        let snapshot = check_cancel().and(snapshot)?;

        let (status, compiles) = (run.status, job.plan.compiler().is_some());
        let batch = BatchRun {
            id: run.id.clone(),
            image: run.image.clone(),
            passed: 0,
            total: cases.len(),
            cases: Vec::new(),
            warnings: std::mem::take(&mut run.warnings),
            usage: run.usage,
            compile: (compiles || snapshot.is_none()).then_some(run),
        };
        let collector = Collector::new(batch, on_case, !discards_cases, *stops_on_failure);
        let Some(snapshot) = snapshot else {
            let is_compilers = compiles
                && matches!(status, Status::CompileError | Status::Timeout | Status::OutOfMemory);
            let verdict = if is_compilers { Verdict::CompileError } else { Verdict::Error };
            return collector.finish(cases, verdict, status);
        };
        let started = Instant::now();
        let Progress { collector, error, .. } =
            runner.run_all(&snapshot, collector, &stop, as_text);
        let run_ms = milliseconds(started.elapsed());
        check_cancel().and(error.map_or(Ok(()), Err))?;
        let mut batch = collector.finish(cases, Verdict::Skipped, Status::Cancelled)?;
        batch.usage.run_ms = run_ms;
        Ok(batch)
    }
}

impl CaseRunner {
    /// `None` if there is nothing to run, and `run` then says why.
    fn make_snapshot(
        &self,
        (slot, memory): (Slot, Memory),
        attach: Attach,
        stop: &Cancel,
        run: &mut Run,
    ) -> Result<Option<Snapshot<'_>>, Error> {
        let PreparedJob { job, pool, shared, .. } = &self.job;
        let (guest, batch) = (&pool.factory.guest, (&self.job, &self.ceilings));
        let disk = shared.admission.reserve_scratch_disk(&job.tenant, guest.scratch_mib)?;
        let started = Instant::now();
        let instance = Arc::new(shared.provider.pools.take(pool, true)?);
        run.usage.restore_ms = milliseconds(started.elapsed());
        let snapshot =
            snapshot::load(batch, &self.cases, &instance, attach, run).and_then(|is_ready| {
                // What is on its scratch disk has been in its memory, unless that was full.
                let written_mib = instance.written_bytes().map(|bytes| bytes.div_ceil(1 << 20));
                let mib = written_mib.unwrap_or(guest.memory_mib.into());
                let reserve =
                    || shared.admission.disk_shares.reserve(&job.tenant, "a batch's snapshot", mib);
                is_ready
                    .then(|| Snapshot::save(batch, &instance, retry(stop, reserve)?))
                    .transpose()
            });
        instance.kill();
        shared.reaper.dispose(instance, memory);
        drop((disk, slot));
        shared.provider.pools.request_refill(pool);
        snapshot
    }

    fn run_all<'a>(
        &self,
        snapshot: &Snapshot,
        collector: Collector<'a>,
        stop: &Cancel,
        as_text: bool,
    ) -> Progress<'a> {
        // With more, cases would use up each other's wall time.
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = (cores / usize::from(self.job.pool.factory.guest.vcpus)).max(1);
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
            for index in 0..self.cases.len() {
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
                let spawned = retry(stop, || self.enter(stop)).and_then(|permit| {
                    let (end, queue_time) = (&end, queued.elapsed());
                    let work = move || {
                        let _running = running;
                        let attach = Attach { keeps_result_as_text: as_text, ..Attach::new() };
                        end(self.run_one(
                            snapshot,
                            index,
                            (permit, queue_time),
                            attach.cancel(stop),
                        ));
                    };
                    let builder = thread::Builder::new().name("oncevm-case".into());
                    builder.spawn_scoped(scope, work).context("start a thread")
                });
                if let Err(error) = spawned {
                    end(Err(error));
                }
            }
        });
        progress.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// The batch has counted against the tenant's rate, so its cases do not.
    fn enter(&self, stop: &Cancel) -> Result<Permit, Error> {
        let PreparedJob { job, pool, shared, .. } = &self.job;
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
        snapshot: &Snapshot,
        index: usize,
        ((slot, memory, disk), queue_time): (Permit, Duration),
        attach: Attach,
    ) -> Result<CaseRun, Error> {
        let (case, started) = (&self.cases[index], Instant::now());
        let mut run = Run::new(random::new_id()?, &self.job.run.image);
        // Retry once, since a worker may have been killed as it started.
        let instance = Arc::new(snapshot.restore().or_else(|_| snapshot.restore())?);
        (run.usage.queue_ms, run.usage.restore_ms) =
            (milliseconds(queue_time), milliseconds(started.elapsed()));
        let finished = snapshot.run(case, &instance, attach, &mut run);
        instance.kill();
        self.job.shared.reaper.dispose(instance, memory);
        drop((disk, slot));
        let (verdict, difference) =
            finished.and_then(|()| verdict::judge(case, self.rules, &run))?;
        Ok(CaseRun { index, name: case.name.clone(), verdict, difference, run })
    }
}

/// Counts a case as running. If a listener panics, it stops the batch.
struct Running<'a, 'b>(&'a Mutex<Progress<'b>>, &'a Condvar, &'a Cancel);

impl Drop for Running<'_, '_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.2.cancel();
        }
        lock(self.0).running -= 1;
        self.1.notify_one();
    }
}

/// A batch that has begun outlasts a time of overload, so that its finished cases are not lost.
fn retry<T>(stop: &Cancel, attempt: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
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
