//! The stages of a batch: wait in the queue, load its program, save that VM, and run the cases.

use std::sync::Arc;
use std::time::Instant;

use oncevm_worker::Guest;

use super::collector::Collector;
use super::program::Program;
use super::schedule::{Schedule, retry};
use super::{Batch, BatchAttach, BatchRun, Verdict};
use crate::admission::disk_shares::Reservation;
use crate::admission::queue::{Memory, Slot};
use crate::guest::Peer;
use crate::images::golden::BuildContext;
use crate::prepared::PreparedJob;
use crate::result::run::milliseconds;
use crate::saved::own_size;
use crate::scheduler::Scheduler;
use crate::shared::Shared;
use crate::vm::{Instance, SETTLING_LIMIT, VmFactory, open_template};
use crate::{Attach, Cancel, Error, Run, Status};

/// A batch that has passed its checks, and may have its first VM.
pub(crate) struct AdmittedBatch {
    program: Program,
    stops_on_failure: bool,
    permit: (Slot, Memory),
    _open: Slot,
}

/// What has become of a batch's first VM.
enum Loaded {
    /// There is nothing to run.
    Failed,
    Saved(Box<VmFactory>, Option<Reservation>),
    /// It has run the only case, which needs no copy.
    Used(Box<Run>),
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
        let prepared = PreparedJob::prepare(scheduler, shared, job, (true, cancel)).await?;
        let mut prepared = prepared.map_err(|_| Error::Cancelled)?;
        let open = shared.admission.open_batch(scheduler, &prepared.job.tenant, cancel).await?;
        let _open = open.ok_or(Error::Cancelled)?;
        let permit = prepared.wait(scheduler, cancel).await?.ok_or(Error::Cancelled)?;
        Ok(Self {
            program: Program::new(prepared, cases, ceilings, rules),
            stops_on_failure,
            permit,
            _open,
        })
    }

    pub(crate) fn execute(self, attach: BatchAttach) -> Result<BatchRun, Error> {
        let Self { program, stops_on_failure, permit, _open } = self;
        let BatchAttach { run: attach, on_case, discards_cases } = attach;
        let (cancel, as_text) = (attach.cancel.clone(), attach.keeps_result_as_text);
        let check_cancel = || match cancel.as_ref().is_some_and(Cancel::is_cancelled) {
            true => Err(Error::Cancelled),
            false => Ok(()),
        };
        let stop = cancel.as_ref().map_or_else(Cancel::new, Cancel::child)?;
        let schedule = Schedule { program: &program, stop, as_text };
        let mut run = program.prepared.run.clone();
        let loaded = use_first_vm(&schedule, permit, attach, &mut run);
        let loaded = check_cancel().and(loaded)?;

        let (status, compiles) = (run.status, program.prepared.plan.compiler().is_some());
        let batch = BatchRun {
            id: run.id.clone(),
            image: run.image.clone(),
            passed: 0,
            total: program.cases.len(),
            cases: Vec::new(),
            warnings: std::mem::take(&mut run.warnings),
            usage: run.usage,
            compile: (compiles || status != Status::Ok).then_some(run),
        };
        let mut collector = Collector::new(batch, on_case, !discards_cases, stops_on_failure);
        let run_ms = match loaded {
            Loaded::Failed => {
                let is_compilers = compiles
                    && matches!(
                        status,
                        Status::CompileError | Status::Timeout | Status::OutOfMemory
                    );
                let verdict = if is_compilers { Verdict::CompileError } else { Verdict::Error };
                return collector.finish(&program.cases, verdict, status);
            }
            Loaded::Used(run) => {
                let run_ms = run.usage.run_ms;
                collector.add(program.judge(0, *run)?);
                run_ms
            }
            Loaded::Saved(factory, _disk) => {
                let started = Instant::now();
                let outcome = schedule.run_all(&factory, &mut collector);
                check_cancel().and(outcome)?;
                milliseconds(started.elapsed())
            }
        };
        let mut batch = collector.finish(&program.cases, Verdict::Skipped, Status::Cancelled)?;
        batch.usage.run_ms = run_ms;
        Ok(batch)
    }
}

/// `run` gets the outcome of loading.
fn use_first_vm(
    schedule: &Schedule,
    (slot, memory): (Slot, Memory),
    attach: Attach,
    run: &mut Run,
) -> Result<Loaded, Error> {
    let program = schedule.program;
    let PreparedJob { job, pool, shared, .. } = &program.prepared;
    let disk =
        shared.admission.reserve_scratch_disk(&job.tenant, pool.factory.guest.scratch_mib)?;
    let started = Instant::now();
    let instance = Arc::new(shared.provider.pools.take(pool, true)?);
    run.usage.restore_ms = milliseconds(started.elapsed());
    let loaded =
        program.load(&instance, attach, run).and_then(|is_ready| match program.cases.len() {
            _ if !is_ready => Ok(Loaded::Failed),
            // Pages that a compiler has written and freed would hide the program's use of them.
            1 if run.usage.compile_ms == 0.0 => {
                Ok(Loaded::Used(program.run(0, &instance, schedule.attach(), run.usage)?.into()))
            }
            _ => save(&program.prepared, &instance, &schedule.stop),
        });
    instance.kill();
    shared.reaper.dispose(instance, memory);
    drop((disk, slot));
    shared.provider.pools.request_refill(pool);
    loaded
}

/// The snapshot's files have no name once it is open, so nothing is left however this process ends.
fn save(
    PreparedJob { job, pool, shared, .. }: &PreparedJob,
    instance: &Instance,
    stop: &Cancel,
) -> Result<Loaded, Error> {
    let (BuildContext { host, store, isolation, .. }, origin) =
        (&shared.context, &pool.factory.guest);
    instance.pause_when_idle(SETTLING_LIMIT)?;
    // What is on its scratch disk has been in its memory, unless that was full.
    let mib = instance.written_bytes().map_or(origin.memory_mib.into(), |it| it.div_ceil(1 << 20));
    let mut disk = retry(stop, || {
        shared.admission.disk_shares.reserve(&job.tenant, "a batch's snapshot", mib)
    })?;
    let directory = store.temp_dir()?;
    instance.save(origin, directory.path())?;
    instance.kill();
    if let Some(disk) = &mut disk {
        disk.shrink_to(own_size(directory.path()).div_ceil(1 << 20));
    }
    let guest = Guest { snapshot: directory.path().into(), ..origin.clone() };
    let template = open_template(host, &guest)?;
    Ok(Loaded::Saved(VmFactory::new(guest, template, store, isolation).start()?.into(), disk))
}
