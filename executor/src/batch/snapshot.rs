//! A batch's snapshot, which has its program compiled and loaded, and the VM of each case.

use std::sync::Arc;
use std::time::Duration;

use oncevm_protocol::{self as wire, NO_REPLY, Request, paths};
use oncevm_worker::Guest;

use super::Case;
use super::case::Content;
use super::totals::Totals;
use crate::admission::disk_shares::Reservation;
use crate::guest::{Peer, ProgramRunner, Scope, Session, encode, set_time};
use crate::images::golden::BuildContext;
use crate::job::{outcome, single_use};
use crate::prepared::PreparedJob;
use crate::saved::own_size;
use crate::vm::{Instance, SETTLING_LIMIT, VmFactory};
use crate::{Attach, Ceilings, Error, Job, Mode, Run, Status, random};

pub(super) struct Snapshot<'a> {
    batch: &'a PreparedJob,
    ceilings: &'a Ceilings,
    factory: VmFactory,
    /// The batch's job, without what is in the snapshot already.
    job: Job,
    _disk: Option<Reservation>,
}

/// Gives a fresh VM the program and its files. Returns whether it is ready to be saved. If not,
/// `run` says why.
pub(super) fn load(
    (batch, ceilings): (&PreparedJob, &Ceilings),
    cases: &[Case],
    instance: &Arc<Instance>,
    mut attach: Attach,
    run: &mut Run,
) -> Result<bool, Error> {
    let PreparedJob { job, plan, limits, .. } = batch;
    let execution = batch.execution(job, instance, ceilings);
    let case_args = Vec::from_iter(cases.iter().map(|case| &*case.args));
    execution.announce(&mut attach, run, &case_args)?;
    let session = Session::new(instance.clone(), 0);
    instance.queue_seed(&session)?;
    attach.cancel.iter().for_each(|cancel| session.kill_on(cancel));
    let mut runner = ProgramRunner::new(&session, Scope::Job { wants_diff: false });
    single_use::put_job(job, plan, &session, &mut runner, ceilings);
    if !execution.provide_program(&mut runner, plan, &mut attach, run)? {
        return Ok(false);
    }
    runner.commit();
    runner.allow(limits.compile.max(Duration::from_secs(60)), "the program did not load in time");
    let args = Some(case_args[0]).filter(|first| case_args.iter().all(|args| args == first));
    let start = plan.case_start(execution.image.recipe(), args);
    let request = wire::Batch { start, output_bytes: limits.output_bytes + 1 };
    if let Some(end) = runner.prepare_batch(request, job.diff)? {
        outcome::judge_preparation(run, end);
        return Ok(false);
    }
    run.status = Status::Ok;
    instance.pause_when_idle(SETTLING_LIMIT).map(|_| true)
}

impl<'a> Snapshot<'a> {
    /// Its files have no name once it is open, so nothing is left however this process ends.
    pub(super) fn save(
        (batch, ceilings): (&'a PreparedJob, &'a Ceilings),
        instance: &Instance,
        mut disk: Option<Reservation>,
    ) -> Result<Self, Error> {
        let BuildContext { host, store, isolation, .. } = &batch.shared.context;
        let (directory, origin) = (store.temp_dir()?, &batch.pool.factory.guest);
        instance.save(origin, directory.path())?;
        instance.kill();
        if let Some(disk) = &mut disk {
            disk.shrink_to(own_size(directory.path()).div_ceil(1 << 20));
        }
        let guest = Guest { snapshot: directory.path().into(), ..origin.clone() };
        let mut job = Job { files: Vec::new(), stdin: None, ..batch.job.clone() };
        job.code.take_if(|_| batch.job.effective_mode() != Mode::Cell);
        let factory = VmFactory::open(guest, host, store, isolation)?;
        Ok(Self { batch, ceilings, factory, job, _disk: disk })
    }

    /// The VM has fresh entropy and the time before anything else.
    pub(super) fn restore(&self) -> Result<Instance, Error> {
        let mut frames = Vec::new();
        for request in [Request::Seed(random::entropy()?), set_time()] {
            encode(&(NO_REPLY, request), &mut frames);
        }
        self.factory.restore_with(&frames)
    }

    pub(super) fn run(
        &self,
        case: &Case,
        instance: &Arc<Instance>,
        attach: Attach,
        run: &mut Run,
    ) -> Result<(), Error> {
        let Self { batch, ceilings, .. } = self;
        let (recipe, start) = (batch.pool.image.recipe(), Totals::read(instance));
        let mut job = self.job.clone();
        job.inputs = case.inputs.clone().or(job.inputs);
        let stdin = case.stdin.as_ref().map(Content::read).transpose()?;
        let stdin = stdin.as_deref().or(batch.job.stdin.as_deref()).unwrap_or_default();

        let (execution, session) =
            (batch.execution(&job, instance, ceilings), Session::new(instance.clone(), 0));
        let _owner = single_use::connect(&execution, &session, &batch.run.id, false)?;
        attach.cancel.iter().for_each(|cancel| session.kill_on(cancel));
        let mut runner = ProgramRunner::new(&session, Scope::Case);
        single_use::allow_for_files(&mut runner, ceilings);
        runner.put(|writer| writer.bytes(paths::STDIN.as_ref(), None, stdin));
        let plan = batch.plan.for_case(recipe, &case.args)?;
        let has_run = execution.run_program(&mut runner, plan, attach, run)?;

        let inputs = [job.inputs.as_ref().map(String::as_bytes), job.code.as_deref()];
        let outputs =
            [run.stdout_bytes(), run.stderr_bytes(), run.result_json().unwrap_or("").as_bytes()];
        let moved =
            inputs.into_iter().flatten().chain(outputs).chain([stdin]).map(<[u8]>::len).sum();
        start.charge_hidden_use(&execution, moved, run);
        single_use::read_changes((&batch.job, recipe), &mut runner, has_run, ceilings, run);
        if run.status == Status::Crashed {
            instance.check_launcher()?;
        }
        Ok(())
    }
}
