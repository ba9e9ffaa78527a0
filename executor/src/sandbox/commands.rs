//! Jobs in a sandbox.

use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use oncevm_image::Recipe;
use oncevm_protocol::Request;

use super::Sandbox;
use super::activity::Active;
use super::contexts::{self, Context};
use super::lifetime::TOO_OLD;
use super::store::PAUSED;
use crate::admission::queue::Slot;
use crate::guest::{DESTROYED, ProgramRunner, Scope};
use crate::job::Limits;
use crate::job::execute::Execution;
use crate::job::plan::Plan;
use crate::job::source::{SourceKind, is_source, separate_path};
use crate::result::run::milliseconds;
use crate::scheduler::{Scheduler, block_on};
use crate::{Attach, Cancel, Changes, Error, Job, Mode, Run, RunError, Status, random};

/// A job that has passed a sandbox's checks.
pub(crate) struct SandboxJob {
    job: Job,
    limits: Limits,
    plan: Plan,
    run: Run,
    /// Its slot in the executor's queue, and the sandbox's locks that it holds.
    slots: Vec<Slot>,
    _active: Active,
}

impl SandboxJob {
    pub(crate) fn cancelled(self) -> Run {
        Run { status: Status::Cancelled, ..self.run }
    }
}

impl Sandbox {
    /// Runs a job and waits for it to end. A job with arguments and no code is a command.
    ///
    /// Commands run concurrently, and jobs with code one at a time. At a limit the program's
    /// process group is killed, or a [cell](Job::cell) is interrupted, and the sandbox stays
    /// usable.
    pub fn run(&self, job: Job) -> Result<Run, Error> {
        self.run_attached(job, Attach::new())
    }

    /// Like [`Self::run`], with live input, live output or a way to cancel the job.
    pub fn run_attached(&self, job: Job, attach: Attach<'_>) -> Result<Run, Error> {
        let mut job = self.prepare(job, !attach.discards_output)?;
        if block_on(self.wait_for_turn(&mut job, &Scheduler::Thread, attach.cancel.as_ref()))? {
            self.execute(job, attach)
        } else {
            Ok(job.cancelled())
        }
    }

    pub(crate) fn prepare(&self, job: Job, keeps_output: bool) -> Result<SandboxJob, Error> {
        let _active = self.activity.begin()?;
        let (job, limits, plan) = self.admit(job, keeps_output)?;
        let run = Run::new(random::new_id()?, self.image());
        Ok(SandboxJob { job, limits, plan, run, slots: Vec::new(), _active })
    }

    /// Waits for the sandbox's earlier code, and then in the executor's queue. Returns false if
    /// `cancel` fires first.
    pub(crate) async fn wait_for_turn(
        &self,
        job: &mut SandboxJob,
        scheduler: &Scheduler,
        cancel: Option<&Cancel>,
    ) -> Result<bool, Error> {
        let further = (job.job.context > 0).then(|| self.contexts.find(job.job.context));
        let further = further.transpose()?;
        let script = job.job.code.is_some().then_some(&self.script);
        let runner_lock = job.plan.runner_mode.is_some().then_some(&self.runner_lock);
        let locks = further.as_ref().map_or([script, runner_lock], |(_, own)| [Some(&**own), None]);
        for lock in locks {
            let Some(lock) = lock else { continue };
            let Some(slot) = lock.acquire(scheduler, cancel).await? else { return Ok(false) };
            job.slots.push(slot);
        }
        let (admission, started) = (&self.shared().admission, Instant::now());
        // The sandbox has its memory already.
        let permit = admission.enter(scheduler, &self.settings.tenant, 0, None, cancel).await?;
        job.run.usage.queue_ms = milliseconds(started.elapsed());
        let Some((slot, _)) = permit else { return Ok(false) };
        // It is released first, so that the sandbox's next job finds it free.
        job.slots.insert(0, slot);
        Ok(true)
    }

    pub(crate) fn execute(&self, job: SandboxJob, mut attach: Attach<'_>) -> Result<Run, Error> {
        let SandboxJob { job, limits, plan, mut run, slots: _slots, _active } = job;
        self.refuse_if_overdue()?;
        let execution = self.execution(&job, limits);
        execution.announce(&mut attach, &run, &[])?;

        if job.mode == Some(Mode::Cell) {
            self.contexts.count_cells(job.context, |count| count + 1);
        }
        let mut runner = ProgramRunner::new(&self.session, Scope::Sandbox);
        if !job.files.is_empty() {
            runner.stage();
            runner.put(|writer| job.put_files(writer));
            runner.commit_if_large();
        }
        if plan.source.as_ref().is_some_and(|source| source.kind == SourceKind::Separate) {
            plan.put_source(&job, &mut runner);
        }
        let has_source = plan.source.is_some();
        let finished = execution.execute(&mut runner, plan, attach, &mut run);
        drop(runner);
        if has_source {
            self.remove_source();
        }
        finished?;
        if job.diff {
            let changes = self.diff().unwrap_or(Changes::UNKNOWN);
            let changes = changes.without(|it| is_source(it, self.recipe(), job.main_source()));
            run.changes = Some(Changes { is_interrupted: run.was_killed(), ..changes });
        }
        match self.ending().filter(|_| run.status == Status::Crashed) {
            Some(DESTROYED) => (run.status, run.error) = (Status::Cancelled, None),
            Some(PAUSED) => {
                let error = RunError::new("SandboxPaused", "the sandbox was paused");
                (run.status, run.error) = (Status::Cancelled, Some(error));
            }
            Some(TOO_OLD) => {
                let error = RunError::new("SandboxLifetime", "the sandbox reached its lifetime");
                (run.status, run.error) = (Status::Timeout, Some(error));
            }
            _ => {}
        }
        Ok(run)
    }

    /// Adds the sandbox's settings to the job, and checks it.
    pub(super) fn admit(
        &self,
        mut job: Job,
        keeps_output: bool,
    ) -> Result<(Job, Limits, Plan), Error> {
        let (settings, base) = (&self.settings, &self.settings.base);
        let recipe = base.image.recipe();
        let is_cell = job.mode == Some(Mode::Cell);
        let context = (is_cell && job.context > 0).then(|| self.contexts.find(job.context));
        let context = context.transpose()?.map(|(context, _)| context);
        let language = context.as_ref().map(|it| contexts::language(&it.language)).transpose()?;
        job.check_language(language.unwrap_or(recipe))?;
        let (user, cwd) = match &context {
            Some(Context { user, cwd, .. }) => (user, cwd),
            None => (&settings.user, &settings.cwd),
        };
        if job.image.as_ref().is_some_and(|it| !recipe.answers_to(it) && it != self.image()) {
            return Err(Error::invalid("image", format!("the sandbox's image is {}", recipe.name)));
        }
        if let Some(field) = job.package_field() {
            return Err(Error::invalid(
                field,
                "a sandbox gets its packages as it starts, or by a request to install them",
            ));
        }
        if job.machine.or(self.machine()) != self.machine() {
            return Err(Error::invalid("machine", "a sandbox gets its size as it starts"));
        }
        if !job.grants.is_empty() {
            return Err(Error::invalid("grants", "a sandbox gets its grants as it starts"));
        }
        if is_cell && !job.args.is_empty() {
            let problem = "a context's cells share one process, so set this in the cell's code";
            return Err(Error::invalid("args", problem));
        }
        let own = [("user", &job.user, user), ("cwd", &job.cwd, cwd)];
        let other = own.into_iter().find(|(_, own, default)| own.is_some() && own != default);
        if let Some((field, ..)) = other.filter(|_| is_cell) {
            let problem = "cells share one process, so set this for the sandbox or for a context";
            return Err(Error::invalid(field, problem));
        }
        if job.limits.memory_mib.is_some() {
            let problem = "a sandbox's programs share its memory, so set its machine.memory_mib";
            return Err(Error::invalid("limits.memory_mib", problem));
        }
        job.user = job.user.or_else(|| user.clone());
        job.cwd = job.cwd.or_else(|| cwd.clone());
        job.grants = self.grants().into();
        let is_command = job.code.is_none() && job.inputs.is_none() && !job.args.is_empty();
        job.mode = job.mode.or(is_command.then_some(Mode::Command));
        job.image = Some(recipe.name.clone());
        job.fill_from_container(recipe, !job.files.is_empty());
        if is_cell {
            job.cell_env.clone_from(&job.env);
        }
        job.env = settings.env.clone().into_iter().chain(job.env).collect();
        job.labels = settings.labels.clone().into_iter().chain(job.labels).collect();
        let limits = self.ceilings().admit(&job, keeps_output, self.shared().services.backend)?;
        if is_cell {
            job.env.clone_from(&settings.env);
        }
        let plan = match language {
            Some(language) => Plan::in_context(&job, (recipe, base.volume.as_ref()), language)?,
            None => Plan::new(&job, recipe, base.volume.as_ref(), false)?,
        };
        self.shared().admission.spend(&settings.tenant)?;
        Ok((job, limits, plan))
    }

    pub(super) fn execution<'a>(&'a self, job: &'a Job, limits: Limits) -> Execution<'a> {
        Execution {
            services: &self.shared().services,
            image: &self.settings.base.image,
            volume: self.settings.base.volume.as_ref(),
            instance: &self.instance,
            job,
            limits,
            sandbox: Some(self.id()),
            diff_bytes: None,
        }
    }

    pub(super) fn recipe(&self) -> &Recipe {
        self.settings.base.image.recipe()
    }

    pub(super) fn remove_source(&self) {
        let recipe = self.recipe();
        let languages = recipe.container.iter().flat_map(|it| it.interpreters.keys());
        let others = Vec::from_iter(languages.filter_map(|name| recipe.with_interpreter(name)));
        for path in others.iter().chain([recipe]).filter_map(separate_path) {
            let _ = self.session.send(Request::Remove(path.as_os_str().as_bytes()));
        }
    }
}
