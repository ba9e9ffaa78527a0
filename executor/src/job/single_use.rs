//! A job that has a VM to itself.

use std::sync::Arc;
use std::time::Duration;

use oncevm_grants::Holder;
use oncevm_image::Recipe;
use oncevm_protocol::Request;

use crate::guest::{Owner, ProgramRunner, Scope, Session, set_time};
use crate::job::execute::Execution;
use crate::job::grants::{self, Access};
use crate::job::plan::Plan;
use crate::job::source::is_source;
use crate::vm::Instance;
use crate::{Attach, Ceilings, Changes, Error, Job, Run, Status};

pub(crate) fn execute(
    execution: &Execution,
    instance: &Arc<Instance>,
    ceilings: &Ceilings,
    plan: Plan,
    mut attach: Attach,
    run: &mut Run,
) -> Result<(), Error> {
    execution.announce(&mut attach, run, &[])?;
    let (job, recipe) = (execution.job, execution.image.recipe());
    let session = Session::new(instance.clone(), 0);
    instance.queue_seed(&session)?;
    let _owner = connect(execution, &session, &run.id, attach.is_live())?;
    // Cancelling ends the VM at once, also while files go in or out.
    let cancel = attach.cancel.clone().filter(|_| !attach.diffs_after_cancel);
    if let Some(cancel) = &cancel {
        session.kill_on(cancel);
    }

    let mut runner = ProgramRunner::new(&session, Scope::Job { wants_diff: job.diff });
    runner.needs_separate_rebase = recipe.machine.start.is_some();
    put_job(job, &plan, &session, &mut runner, ceilings);
    let has_run = execution.execute(&mut runner, plan, attach, run)?;
    read_changes((job, recipe), &mut runner, has_run, ceilings, run);
    if cancel.is_some_and(|it| it.is_cancelled()) && run.status == Status::Crashed {
        (run.status, run.error) = (Status::Cancelled, None);
    }
    Ok(())
}

/// Serves the job's grants, as those of the run `id`. The session gets a thread if it needs one.
pub(crate) fn connect(
    Execution { services, job, .. }: &Execution,
    session: &Arc<Session>,
    id: &str,
    is_live: bool,
) -> Result<Option<Owner>, Error> {
    let identify = |holder: &mut Holder| holder.run = Some(id.into());
    let access = services.grants.access(&job.tenant, &job.grants, identify);
    let gateway = access.as_ref().map(Access::gateway);
    let owner = (access.is_some() || is_live).then(|| session.start_thread(access)).transpose()?;
    gateway.map(|gateway| grants::serve(session, gateway)).transpose()?;
    Ok(owner)
}

pub(crate) fn allow_for_files(runner: &mut ProgramRunner, ceilings: &Ceilings) {
    let timeout = Duration::from_millis(ceilings.time_ms).max(Duration::from_secs(60));
    runner.allow(timeout, "the guest did not take the job's files in time");
}

/// Gives a fresh VM the job's user, the time, the source and the files.
pub(crate) fn put_job(
    job: &Job,
    plan: &Plan,
    session: &Session,
    runner: &mut ProgramRunner,
    ceilings: &Ceilings,
) {
    allow_for_files(runner, ceilings);
    if let Some(user) = &job.user {
        // If there is none such, the program's start says so.
        session.queue(Request::SetUser(user));
    }
    if job.files.is_empty() {
        // Writing before the clock is set skips an inode update. The source then keeps the snapshot's
        // modification time, which is harmless with no other file to compare it with.
        plan.put_source(job, runner);
        session.queue(set_time());
    } else {
        session.queue(set_time());
        plan.put_source(job, runner);
        runner.put(|writer| job.put_files(writer));
        runner.commit_if_large();
    }
}

/// Does nothing unless the job asks for a diff.
pub(crate) fn read_changes(
    (job, recipe): (&Job, &Recipe),
    runner: &mut ProgramRunner,
    has_run: bool,
    ceilings: &Ceilings,
    run: &mut Run,
) {
    if job.diff {
        let changes = match runner.diff.take().filter(|_| has_run) {
            Some(entries) => Changes::read(entries, ceilings).unwrap_or(Changes::UNKNOWN),
            None if has_run => Changes::UNKNOWN,
            None => Changes::default(),
        };
        let mut changes = changes.without(|it| is_source(it, recipe, job.main_source()));
        changes.is_interrupted |= run.was_killed();
        run.changes = Some(changes);
    }
}
