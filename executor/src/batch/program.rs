//! A batch's program in a VM: how it is loaded, and how it runs one case.

use std::sync::Arc;
use std::time::Duration;

use oncevm_protocol::{self as wire, paths};

use super::case::{self, Case, Content};
use super::compare::Rules;
use super::totals::Totals;
use super::{CaseRun, verdict};
use crate::guest::{ProgramRunner, Scope, Session, set_time};
use crate::job::{outcome, single_use};
use crate::prepared::PreparedJob;
use crate::vm::Instance;
use crate::{Attach, Ceilings, Error, Job, Mode, Run, Status, Usage, random};

pub(super) struct Program {
    pub(super) prepared: PreparedJob,
    pub(super) cases: Vec<Case>,
    ceilings: Ceilings,
    rules: Rules,
    /// The batch's job, without what a VM has once it is loaded.
    case_job: Job,
}

impl Program {
    pub(super) fn new(
        prepared: PreparedJob,
        cases: Vec<Case>,
        ceilings: Ceilings,
        rules: Rules,
    ) -> Self {
        let mut case_job = Job { files: Vec::new(), stdin: None, ..prepared.job.clone() };
        case_job.code.take_if(|_| prepared.job.effective_mode() != Mode::Cell);
        Self { prepared, cases, ceilings, rules, case_job }
    }

    /// Gives a fresh VM the program and its files. Returns whether it is ready for a case. If not,
    /// `run` says why.
    pub(super) fn load(
        &self,
        instance: &Arc<Instance>,
        mut attach: Attach,
        run: &mut Run,
    ) -> Result<bool, Error> {
        let Self { prepared: PreparedJob { job, plan, limits, .. }, cases, ceilings, .. } = self;
        let execution = self.prepared.execution(job, instance, ceilings);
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
        runner
            .allow(limits.compile.max(Duration::from_secs(60)), "the program did not load in time");
        let args = Some(case_args[0]).filter(|first| case_args.iter().all(|args| args == first));
        let request = wire::Batch {
            start: plan.case_start(execution.image.recipe(), args),
            held_bytes: limits.output_bytes.min(case::likely_output_bytes(cases)) + 1,
        };
        match runner.prepare_batch(request, job.diff)? {
            Some(end) => outcome::judge_preparation(run, end),
            None => run.status = Status::Ok,
        }
        Ok(run.status == Status::Ok)
    }

    /// The VM must be a loaded one, or a copy of that. `usage` is what getting it took.
    pub(super) fn run(
        &self,
        index: usize,
        instance: &Arc<Instance>,
        attach: Attach,
        usage: Usage,
    ) -> Result<Run, Error> {
        let (Self { prepared, ceilings, .. }, case) = (self, &self.cases[index]);
        let (recipe, start) = (prepared.pool.image.recipe(), Totals::read(instance));
        let mut run = Run { usage, ..Run::new(random::new_id()?, &prepared.run.image) };
        let mut job = self.case_job.clone();
        job.inputs = case.inputs.clone().or(job.inputs);
        let stdin = case.stdin.as_ref().map(Content::read).transpose()?;
        let stdin = stdin.as_deref().or(prepared.job.stdin.as_deref()).unwrap_or_default();

        let (execution, session) =
            (prepared.execution(&job, instance, ceilings), Session::new(instance.clone(), 0));
        session.queue(random::seed()?);
        session.queue(set_time());
        let _owner = single_use::connect(&execution, &session, &prepared.run.id, false)?;
        attach.cancel.iter().for_each(|cancel| session.kill_on(cancel));
        let mut runner = ProgramRunner::new(&session, Scope::Case);
        single_use::allow_for_files(&mut runner, ceilings);
        runner.put(|writer| writer.bytes(paths::STDIN.as_ref(), None, stdin));
        let plan = prepared.plan.for_case(recipe, &case.args)?;
        let has_run = execution.run_program(&mut runner, plan, attach, &mut run)?;

        let inputs = [job.inputs.as_ref().map(String::as_bytes), job.code.as_deref()];
        let outputs =
            [run.stdout_bytes(), run.stderr_bytes(), run.result_json().unwrap_or("").as_bytes()];
        let moved =
            inputs.into_iter().flatten().chain(outputs).chain([stdin]).map(<[u8]>::len).sum();
        start.charge_hidden_use(&execution, moved, &mut run);
        single_use::read_changes((&prepared.job, recipe), &mut runner, has_run, ceilings, &mut run);
        if run.status == Status::Crashed {
            instance.check_launcher()?;
        }
        Ok(run)
    }

    pub(super) fn judge(&self, index: usize, run: Run) -> Result<CaseRun, Error> {
        let case = &self.cases[index];
        let (verdict, difference) = verdict::judge(case, self.rules, &run)?;
        Ok(CaseRun { index, name: case.name.clone(), verdict, difference, run })
    }
}
