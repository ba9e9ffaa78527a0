//! A job in its VM: compiled if its language needs that, and then run.

use std::time::Instant;

use oncevm_protocol::{Ending, Exit, JobFile, ToGuest};
use oncevm_vmm::Backend;

use crate::conversation::{End, Inbox, Outbox, converse};
use crate::error::Attempt;
use crate::executor::Shared;
use crate::job::Limits;
use crate::output::Capture;
use crate::plan::{self, Plan};
use crate::pool::Instance;
use crate::programs::{self, MAX_PROGRAM_BYTES};
use crate::run::milliseconds;
use crate::watch::{Guest, Watch};
use crate::{Admitted, Attach, Error, Job, Mode, Run, Stream, outcome};

const MAX_DIAGNOSTICS_BYTES: u64 = 64 << 10;
const SLOW_HOST: &str = "Compiling on software KVM, where that takes many minutes and may need a \
                         larger compile_ms";

pub(crate) struct Execution<'a> {
    pub(crate) shared: &'a Shared,
    pub(crate) instance: &'a Instance,
    pub(crate) job: &'a Job,
    pub(crate) image_name: &'a str,
    pub(crate) limits: Limits,
}

impl Execution<'_> {
    pub(crate) fn carry_out(
        &self,
        plan: Plan,
        mut attach: Attach,
        run: &mut Run,
    ) -> Result<(), Error> {
        if let Some(hook) = attach.on_start.take() {
            hook(&self.describe(run)).to("record the start of the run")?;
        }
        let cpu_before = self.instance.cpu_time();
        let mut frames = Vec::new();
        if !self.instance.is_seeded {
            plan::push(&mut frames, &ToGuest::Seed(plan::entropy()?));
        }
        plan.source_frames(&mut frames);
        if self.provide_program(&plan, &mut frames, &mut attach, run) {
            self.run_program(plan, frames, attach, run)?;
        }
        run.usage.cpu_ms = milliseconds(self.instance.cpu_time().saturating_sub(cpu_before));
        Ok(())
    }

    fn describe<'a>(&'a self, run: &'a Run) -> Admitted<'a> {
        let Self { job, limits, image_name, .. } = self;
        Admitted {
            id: &run.id,
            image: &run.image,
            image_name,
            mode: job.effective_mode(),
            code: job.code.as_deref(),
            entrypoint: job.called_function(),
            args: &job.args,
            labels: &job.labels,
            wall_time: limits.wall,
            cpu_time: limits.cpu,
            compile_time: limits.compile,
            output_bytes: limits.output_bytes,
        }
    }

    /// Returns whether there is anything to run. If not, `run` says why.
    fn provide_program(
        &self,
        plan: &Plan,
        frames: &mut Vec<u8>,
        attach: &mut Attach,
        run: &mut Run,
    ) -> bool {
        let Some(compiler) = plan.compiler() else { return true };
        let key = programs::key(self.job, &run.image);
        if let Some(program) = self.shared.programs.get(&key) {
            plan::file_frames(JobFile::Program, &program, frames);
            return true;
        }
        // The compiler sees nothing that is not in the key: inputs and environment come later.
        plan::compile_frames(compiler, MAX_DIAGNOSTICS_BYTES, frames);
        let mut inbox = Inbox::new(
            |stream| Capture::new(stream, MAX_DIAGNOSTICS_BYTES, true),
            Some((JobFile::Program, MAX_PROGRAM_BYTES)),
        );
        let is_slow = self.shared.host.backend() == Backend::Software;
        if is_slow {
            self.shared.progress.step(SLOW_HOST, None);
        }
        let started = Instant::now();
        let watch = Watch::start(self.instance, self.limits.compile, None, attach.cancel.as_ref());
        let outbox = Outbox::new(std::mem::take(frames), &[], None);
        let end = converse(&self.instance.channel, &watch, outbox, &mut inbox);
        run.usage.compile_ms = milliseconds(started.elapsed());
        if is_slow {
            self.shared.progress.finish();
        }
        if matches!(end, End::Exit(Exit { ending: Ending::Code(0), .. }))
            && !inbox.collected.is_empty()
        {
            self.shared.programs.put(&key, &inbox.collected);
            return true;
        }
        let diagnostics = outcome::judge_compiler(run, end, inbox, self.instance);
        let mut stderr = self.capture(Stream::Stderr, attach);
        stderr.accept(diagnostics.as_bytes(), &mut attach.listener);
        run.set_output(stderr);
        false
    }

    fn run_program(
        &self,
        plan: Plan,
        frames: Vec<u8>,
        attach: Attach,
        run: &mut Run,
    ) -> Result<(), Error> {
        let Self { instance, job, limits, .. } = self;
        let started = Instant::now();
        let mut outbox =
            Outbox::new(frames, job.stdin.as_deref().unwrap_or_default(), attach.stdin);
        plan.start_frames(limits, outbox.has_stdin(), &mut outbox.frames);
        let is_function = job.effective_mode() == Mode::Function;
        let expected = is_function.then_some((JobFile::Result, limits.result_bytes));
        let mut inbox = Inbox::new(|stream| self.capture(stream, &attach), expected);
        inbox.listener = attach.listener;
        inbox.keeps_result_as_text = attach.keeps_result_as_text;

        let watch = Watch::start(*instance, limits.wall, limits.cpu, attach.cancel.as_ref());
        let may_block = inbox.listener.is_some() || attach.stdin.is_some();
        let talk = || converse(&instance.channel, &watch, outbox, &mut inbox);
        let end = if may_block { watch.guard(talk)? } else { talk() };
        run.usage.run_ms = milliseconds(started.elapsed());
        outcome::judge(run, end, inbox, instance);
        Ok(())
    }

    fn capture(&self, stream: Stream, attach: &Attach) -> Capture {
        Capture::new(stream, self.limits.output_bytes, !attach.discards_output)
    }
}
