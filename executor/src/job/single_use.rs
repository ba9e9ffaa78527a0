//! A job that has a VM to itself.

use std::sync::Arc;
use std::time::Duration;

use oncevm_protocol::{JobFile, ToGuest};

use crate::guest::venue::PlainVenue;
use crate::guest::watchdog::Watchdog;
use crate::guest::{Scope, Session, SessionVenue, frames};
use crate::job::execute::Execution;
use crate::job::grants::{self, Access};
use crate::job::plan::Plan;
use crate::job::source::{SourceKind, is_source};
use crate::vm::Instance;
use crate::{Attach, Ceilings, Changes, Error, Run, Status};

pub(crate) fn execute(
    execution: &Execution,
    instance: &Arc<Instance>,
    ceilings: &Ceilings,
    plan: Plan,
    mut attach: Attach,
    run: &mut Run,
) -> Result<(), Error> {
    execution.announce(&mut attach, run)?;
    let (job, recipe) = (execution.job, execution.image.recipe());
    let mut frames = instance.seed_frame()?;
    let is_main = plan.source.as_ref().is_some_and(|source| source.kind != SourceKind::Separate);
    if let Some(code) = job.main_source().filter(|_| is_main) {
        // Also if it is among the job's files: a warm runner has this file open already.
        frames::file_frames(JobFile::Main, code, &mut frames);
    }
    if job.files.is_empty() && !job.diff && job.grants.is_empty() && plan.dialogue.is_none() {
        if job.code.is_none() && recipe.language.is_some() {
            frames::push(&mut frames, &ToGuest::NoSource);
        }
        let venue = &mut PlainVenue { instance: execution.instance, frames };
        return execution.execute(venue, plan, attach, run).map(drop);
    }

    let access = execution
        .services
        .grants
        .access(&job.tenant, &job.grants, |it| it.run = Some(run.id.clone()));
    let gateway = access.as_ref().map(Access::gateway);
    let session = Session::start(instance.clone(), 0, access)?;
    frames::open_session(job.code.is_some(), is_main, &mut frames);
    gateway.iter().for_each(|_| Access::listen(&mut frames));
    let scope = Scope::Job { wants_diff: job.diff };
    let mut venue = SessionVenue::new(&session, scope);
    let timeout = Duration::from_millis(ceilings.time_ms).max(Duration::from_secs(60));
    venue.allow(timeout, "the guest did not take the job's files in time");
    let cancel = attach.cancel.clone().filter(|_| !attach.diffs_after_cancel);
    let work = || {
        venue.prepare(|session| {
            session.send_frames(&frames)?;
            gateway.map(|gateway| grants::serve(session, gateway)).transpose()?;
            job.send_files(session)?;
            execution.send_separate_source(&plan, session)
        });
        let has_run = execution.execute(&mut venue, plan, attach, run)?;
        if job.diff {
            let changes = match has_run {
                true => Changes::receive_final(&session, ceilings).unwrap_or(Changes::UNKNOWN),
                false => Changes::default(),
            };
            let mut changes = changes.without(|it| is_source(it, recipe, job.main_source()));
            changes.is_interrupted |= run.was_killed();
            run.changes = Some(changes);
        }
        Ok::<_, Error>(())
    };
    // Cancelling ends the VM at once, also while files go in or out.
    let watchdog = Watchdog::start(&**instance, Duration::MAX, None, cancel.as_ref());
    if cancel.is_some() { watchdog.guard(work)? } else { work() }?;
    if watchdog.stop_reason().is_some() && run.status == Status::Crashed {
        (run.status, run.error) = (Status::Cancelled, None);
    }
    Ok(())
}
