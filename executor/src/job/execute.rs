//! A job in its VM: compiled if its language needs that, and then run.

use std::sync::Arc;
use std::time::Instant;

use oncevm_image::{Image, Progress, Volume};
use oncevm_protocol::{self as wire, Ending, Exit, MAX_INLINE_CELL, ResultFile, paths};
use oncevm_vmm::Backend;

use crate::error::Context;
use crate::guest::{End, Inbox, Peer, ProgramRunner, Scope, Step, StopReason};
use crate::images::program_cache::{self, MAX_PROGRAM_BYTES, ProgramCache};
use crate::job::Limits;
use crate::job::grants::Grants;
use crate::job::outcome::{self, ResultForm};
use crate::job::plan::Plan;
use crate::job::source::Source;
use crate::job::user;
use crate::result::output::Capture;
use crate::result::run::milliseconds;
use crate::vm::Instance;
use crate::{Admitted, Attach, Error, Job, Mode, Run, Stream};

const MAX_DIAGNOSTICS_BYTES: u64 = 64 << 10;
const SLOW_HOST: &str = "Compiling on software KVM, where that takes minutes";

/// The parts of an executor that a running job uses.
pub(crate) struct Services {
    pub(crate) programs: ProgramCache,
    pub(crate) grants: Grants,
    pub(crate) progress: Arc<dyn Progress>,
    pub(crate) backend: Backend,
}

pub(crate) struct Execution<'a> {
    pub(crate) services: &'a Services,
    pub(crate) image: &'a Image,
    pub(crate) volume: Option<&'a Volume>,
    pub(crate) instance: &'a Instance,
    pub(crate) job: &'a Job,
    pub(crate) limits: Limits,
    /// The id of the sandbox that it runs in.
    pub(crate) sandbox: Option<&'a str>,
    /// For a job with a diff and a VM of its own, the ceiling on the diff's content.
    pub(crate) diff_bytes: Option<u64>,
}

impl Execution<'_> {
    /// Call it before the guest gets any of the job.
    pub(crate) fn announce(
        &self,
        attach: &mut Attach,
        run: &Run,
        case_args: &[&[String]],
    ) -> Result<(), Error> {
        let Some(hook) = attach.on_start.take() else { return Ok(()) };
        let Self { job, limits, sandbox, .. } = self;
        let admitted = Admitted {
            id: &run.id,
            image: &run.image,
            image_name: self.image.name(),
            volume: self.volume.map(|volume| volume.digest()),
            packages: &job.packages,
            grants: &job.grants,
            sandbox: *sandbox,
            mode: job.effective_mode(),
            code: job.code.as_deref(),
            entrypoint: job.called_function(),
            args: &job.args,
            user: job.user.as_deref(),
            cwd: job.cwd.as_deref(),
            labels: &job.labels,
            wall_time: limits.wall,
            cpu_time: limits.cpu,
            compile_time: limits.compile,
            memory_mib: job.limits.memory_mib,
            output_bytes: limits.output_bytes,
            case_args,
        };
        hook(&admitted).context("record the start of the run")
    }

    /// The source must have been put. Returns whether the program was started.
    pub(crate) fn execute(
        &self,
        runner: &mut ProgramRunner,
        plan: Plan,
        mut attach: Attach,
        run: &mut Run,
    ) -> Result<bool, Error> {
        Ok(self.provide_program(runner, &plan, &mut attach, run)?
            && self.run_program(runner, plan, attach, run)?)
    }

    /// Returns whether there is anything to run. If not, `run` says why.
    pub(crate) fn provide_program(
        &self,
        runner: &mut ProgramRunner,
        plan: &Plan,
        attach: &mut Attach,
        run: &mut Run,
    ) -> Result<bool, Error> {
        let Some(compiler) = plan.compiler() else { return Ok(true) };
        // A compiler sees nothing that is not in the key: inputs and environment come later.
        let volume = self.volume.map_or("", |volume| volume.digest());
        let name = plan.source.as_ref().map(Source::name).unwrap_or_default();
        let key = (self.sandbox.is_none() && self.job.files.is_empty()).then(|| {
            let (job, image) = (self.job, format!("{}{volume}{name}", run.image));
            program_cache::key(&job.tenant, &image, job.called_function(), job.code.as_deref())
        });
        if let Some(program) =
            key.and_then(|key| self.services.programs.get(&self.job.tenant, &key))
        {
            runner.put(|writer| writer.bytes(paths::PROGRAM.as_ref(), Some(0o755), &program));
            runner.commit();
            return Ok(true);
        }
        let mut inbox = Inbox::new(
            |stream| Capture::new(stream, MAX_DIAGNOSTICS_BYTES, true),
            Some((ResultFile::Program, MAX_PROGRAM_BYTES)),
        );
        let is_slow = self.services.backend == Backend::Software;
        if is_slow {
            self.services.progress.step(SLOW_HOST, None);
        }
        let step = Step {
            run: wire::Run {
                program: Some(compiler),
                is_job: true,
                output_bytes: MAX_DIAGNOSTICS_BYTES,
                ..wire::Run::default()
            },
            wall: self.limits.compile,
            cancel: attach.cancel.as_ref(),
            ..Step::default()
        };
        let started = Instant::now();
        let end = runner.run(step, &mut inbox);
        run.usage.compile_ms = milliseconds(started.elapsed());
        if is_slow {
            self.services.progress.finish();
        }
        let end = end?;
        if matches!(end, End::Exit(Exit { ending: Ending::Code(0), .. }))
            && !inbox.result.is_empty()
        {
            if let Some(key) = &key {
                self.services.programs.put(&self.job.tenant, key, &inbox.result);
            }
            return Ok(true);
        }
        let diagnostics = outcome::judge_compiler(run, end, inbox);
        let mut stderr = self.capture(Stream::Stderr, attach);
        stderr.accept(diagnostics.as_bytes(), &mut attach.listener);
        run.set_output(stderr);
        Ok(false)
    }

    /// Returns whether the program was started.
    pub(crate) fn run_program(
        &self,
        runner: &mut ProgramRunner,
        mut plan: Plan,
        attach: Attach,
        run: &mut Run,
    ) -> Result<bool, Error> {
        let Self { instance, job, limits, .. } = self;
        let is_cell = job.effective_mode() == Mode::Cell;
        let source = job.cell_source();
        let given = source.as_deref().or(job.inputs_text().map(str::as_bytes));
        // Only the agent can write to the directory of a further context.
        let cell = source.as_deref().filter(|it| it.len() <= MAX_INLINE_CELL || job.context > 0);
        if let (Some(bytes), None) = (given, cell) {
            runner.put(|writer| writer.bytes(paths::INPUTS.as_ref(), None, bytes));
        }
        // The time that its input takes to arrive is not the program's.
        match runner.scope {
            Scope::Case => runner.commit(),
            Scope::Job { .. } => runner.commit_if_large(),
            Scope::Sandbox => {}
        }
        let written = self.sandbox.is_none().then(|| instance.written_bytes()).flatten();
        let (started, cpu_before) = (Instant::now(), instance.cpu_time());
        let expected = given.map(|_| (ResultFile::Value, limits.result_bytes));
        let mut inbox = Inbox::new(|stream| self.capture(stream, &attach), expected);
        inbox.listener = attach.listener;
        (inbox.displays.listener, inbox.displays.room) = (attach.on_display, limits.result_bytes);

        let mut step = Step {
            stdin: job.stdin.as_deref().unwrap_or_default(),
            live_stdin: attach.stdin,
            cancel: attach.cancel.as_ref(),
            ..plan.step(limits)
        };
        (step.run.cell, step.run.is_job) = (cell, job.effective_mode() != Mode::Command);
        step.run.context = job.context;
        step.diff_bytes = self.diff_bytes;
        step.memory = limits.memory_bytes.zip(written);
        let end = runner.run(step, &mut inbox)?;
        if let End::Unprepared(kind, problem) = &end
            && job.has_user_or_directory()
            && let Some(refusal) = user::refusal(*kind, problem)
        {
            return Err(refusal);
        }
        let (ended, cpu) = runner.case_end.unwrap_or_else(|| (Instant::now(), instance.cpu_time()));
        run.usage.run_ms = milliseconds(ended - started);
        run.usage.cpu_ms = milliseconds(cpu.saturating_sub(cpu_before));
        let output_bytes = inbox.outputs.iter().map(|it| it.length.next_multiple_of(4096)).sum();
        let held_bytes = if runner.scope == Scope::Case { output_bytes } else { 0 };
        let before = written.map(|bytes| bytes + held_bytes);
        run.usage.peak_memory_bytes = runner.exit.map_or(0, |exit| self.own_peak(exit, before));
        let is_stopped_otherwise =
            matches!(end, End::Stopped(StopReason::Cancelled | StopReason::Output(_)));
        let has_run = !matches!(end, End::Unprepared(..));
        let result = ResultForm { is_optional: is_cell, is_text: attach.keeps_result_as_text };
        outcome::judge(run, end, inbox, result);
        if let Some(limit) = limits.memory_bytes
            && run.usage.peak_memory_bytes > limit
            && !is_stopped_otherwise
        {
            outcome::overrule(run, StopReason::Memory(limit));
        }
        Ok(has_run)
    }

    /// A warm program's resident set counts memory that was only mapped ahead. What it has used of
    /// that, the VM has written since `before`.
    fn own_peak(&self, exit: Exit, before: Option<u64>) -> u64 {
        let used = || {
            let (base, before) = exit.base_memory_bytes.zip(before)?;
            Some(base.saturating_add(self.instance.written_bytes()?.saturating_sub(before)))
        };
        exit.peak_memory_bytes.min(used().unwrap_or(u64::MAX))
    }

    fn capture(&self, stream: Stream, attach: &Attach) -> Capture {
        Capture::new(stream, self.limits.output_bytes, !attach.discards_output)
    }
}
